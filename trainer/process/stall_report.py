"""What a stalled process waits for, and its stacks."""

import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from trainer.errors import listing
from trainer.process import progress

STACK_SIGNAL = getattr(signal, "SIGUSR2", None)
"""A loader worker answers it with its stacks."""
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent.parent), "<")
_COMMAND_LINE = str(Path(__file__).parent.parent / "cli")
_DEBUGGERS = ("bdb.py", "pdb.py", "pydevd.py")
_MOST_STACKS = 4


class Status(NamedTuple):
    """One process's answer."""

    state: str
    """It follows the process's name, as in "waits for the next batch"."""
    stacks: str
    waits_for_the_others: bool = False


def own_status(run_thread: int, usual_wait: str | None) -> Status:
    """`usual_wait` is what the run's phase waits for, if anything."""
    frames, waits = sys._current_frames(), progress.waits()
    stack = traceback.extract_stack(frames[run_thread])
    first = waits.get(run_thread, usual_wait)
    causes = dict.fromkeys(what for what in (first, *waits.values(), *_suspended_workers()) if what)
    state = f"waits for {', and for '.join(causes)}" if causes else "makes no progress"
    # The line that calls `trainer.main` says nothing of where the run is.
    start = max((at for at, frame in enumerate(stack) if frame.filename.startswith(_COMMAND_LINE)), default=0)
    if own := [frame for frame in stack[start + 1 :] if not frame.filename.startswith(_LIBRARIES)]:
        state += f" at {own[-1].filename}:{own[-1].lineno} in {own[-1].name}"
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = (
        f"thread {names.get(thread, thread)}:\n{''.join(traceback.format_stack(frames[thread]))}"
        for thread in dict.fromkeys((run_thread, *waits))
        if thread in frames
    )
    return Status(state, "".join(stacks), first == progress.THE_OTHERS)


def is_in_a_debugger(run_thread: int) -> bool:
    stack = traceback.walk_stack(sys._current_frames()[run_thread])
    return any(os.path.basename(frame.f_code.co_filename) in _DEBUGGERS for frame, _ in stack)


def is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
    return False


def _workers() -> list[int]:
    children = {child.pid for child in psutil.Process().children(recursive=True)}
    return sorted(worker.pid for worker in list(progress.workers) if worker.pid in children)


def _suspended_workers() -> list[str]:
    return [f"the loader worker with pid {pid}, which is suspended" for pid in _workers() if is_suspended(pid)]


def print_the_workers_stacks() -> None:
    """Each writes its own to the standard error that it shares with this process."""
    for pid in _workers():
        if STACK_SIGNAL and not is_suspended(pid):
            with suppress(OSError):
                os.write(2, f"the loader worker with pid {pid}:\n".encode())
                os.kill(pid, STACK_SIGNAL)
            time.sleep(0.1)


def kill_the_workers() -> None:
    """A suspended one would not notice that its parent has gone."""
    for pid in _workers():
        with suppress(psutil.Error):
            psutil.Process(pid).kill()


def summary_of(statuses: dict[int, Status]) -> tuple[str, str]:
    """A sentence and the stacks, with the ranks that hold up the others first."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(statuses, key=lambda rank: (bool(statuses[rank].stacks), statuses[rank].waits_for_the_others)):
        alike[statuses[rank].state].append(rank)
    sentences, stacks = [], []
    for state, ranks in alike.items():
        others = f" (so does rank {listing(list(map(str, ranks[1:])), 4)})" if ranks[1:] else ""
        sentences.append(f"rank {ranks[0]} {state}{others}")
        if own := statuses[ranks[0]].stacks:
            stacks.append(f"rank {ranks[0]}, {own}")
    more = [f"{len(sentences) - _MOST_STACKS} more"] if len(sentences) > _MOST_STACKS else []
    return "; ".join(sentences[:_MOST_STACKS] + more), "".join(stacks[:_MOST_STACKS])
