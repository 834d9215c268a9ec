"""A stop that comes outside a run: during the imports, while the processes meet, or in --check."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer.errors import Stopped
from trainer.messages import write_line
from trainer.process.signals import Interrupted, Listener, name_of

_EXIT_SECONDS = 2


@contextmanager
def answering_stops() -> Iterator[None]:
    """A run listens for itself while it lasts."""
    over = threading.Event()

    def interrupt(number: int, frame: Any) -> None:
        if handler := listener.programs_handler(number):
            handler(number, frame)
        raise Interrupted(_stop(number))

    def exit_if_swallowed() -> None:
        while not (number := listener.first(wait=0.2)):
            if over.is_set():
                return
        if not over.wait(_EXIT_SECONDS):
            write_line(str(_stop(number)), sys.stderr)
            os._exit(Stopped.exit_code)

    listener = Listener(interrupt)
    try:
        with listener:
            threading.Thread(target=exit_if_swallowed, name="early stop", daemon=True).start()
            yield
    except Interrupted as interruption:
        raise interruption.reason from None
    except Exception:  # an import that was interrupted raises what it likes
        if not listener.first():
            raise
    finally:
        over.set()
    if number := listener.first():
        raise _stop(number)


def _stop(number: int) -> Stopped:
    return Stopped(f"stopped by {name_of(number)} while no run was under way. Give the same command to go on")
