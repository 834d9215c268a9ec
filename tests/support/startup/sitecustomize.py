"""Shortens each process that a test starts: a short one spends a fifth of its time in the garbage collector."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
