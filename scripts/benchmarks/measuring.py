"""Running a measurement in a process of its own, taking turns, and printing the figures."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Figures = dict[str, float]


def _serve(work: Callable[[], Any], answer: Any) -> None:
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            os.chdir(scratch)
            answer.send(work())
    except Exception:
        answer.send(RuntimeError(traceback.format_exc()))


def isolated(work: Callable[[], Any]) -> Any:
    """So that no contender inherits another's allocator settings or peak memory. None if the process was killed."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    (child := context.Process(target=_serve, args=(work, theirs))).start()
    while child.is_alive() and not ours.poll(0.1):
        pass
    result = ours.recv() if ours.poll() else None
    child.join()
    if isinstance(result, Exception):
        raise result
    return result


def interleaved(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, list[Figures]]:
    """Each round starts with another contender, so that a machine that drifts favours none."""
    names = list(contenders)
    results: dict[str, list[Figures]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contenders[name]())
    return results


def median(results: Sequence[Figures], key: str) -> float:
    return statistics.median(result[key] for result in results)


def spread(results: Sequence[Figures], key: str, digits: int = 0) -> str:
    values = [result[key] for result in results]
    return f"{median(results, key):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), flush=True)


def print_ratios(results: dict[str, list[Figures]], key: str, title: str, digits: int, *more: tuple[str, str]) -> None:
    """The first contender against each of the others."""
    first = next(iter(results))
    rows = [
        [name, spread(own, key, digits), f"{median(results[first], key) / median(own, key):.2f}"]
        + [spread(own, other, 1) if other in own[0] else "" for other, _ in more]
        for name, own in results.items()
    ]
    print_table(["", title, f"{first} ÷ this", *(heading for _, heading in more)], rows)


class Done(BaseException):
    """The timed steps are over. No trainer catches it."""


class Clock:
    """Ticks at each step's forward pass, so a tick-to-tick time is the whole step, fetching included."""

    def __init__(self, warm: int, steps: int) -> None:
        self.warm, self.steps, self.ticks = warm, steps, 0
        self.seconds, self.units = 0.0, 0

    def tick(self, units: int = 0) -> None:
        if self.ticks in (self.warm, self.warm + self.steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.seconds = time.perf_counter() - self.seconds
            if self.ticks > self.warm:
                raise Done
        self.units += units * (self.ticks >= self.warm)
        self.ticks += 1
