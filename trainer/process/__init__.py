"""The process around a run: its launcher, signals, the watchdog and the allocator."""
