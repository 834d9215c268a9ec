"""Running a measurement in a process of its own, interleaving several, and printing the figures."""

import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from trainer.process.host import owning_the_process

Figures = dict[str, float]


def _serve(work: Callable[[Any], Any], channel: Any) -> None:
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        # Our runs are measured as `trainer.main` has them.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, owning_the_process():
            os.chdir(scratch)
            channel.send(work(channel))
    except Exception:
        channel.send(RuntimeError(traceback.format_exc()))


class Isolated:
    """Runs `work(channel)` in a new process, so that it inherits no allocator setting or peak memory of another."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("forkserver")
        self.channel, self._theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(work, self._theirs))

    def __enter__(self) -> Self:
        self._child.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._child.join()

    def answer(self) -> Any:
        """The next thing that it sends, or its result. None if it was killed."""
        while self._child.is_alive() and not self.channel.poll(0.5):
            pass
        result = self.channel.recv() if self.channel.poll() else None
        if isinstance(result, Exception):
            raise result
        return result


def _unheard(work: Callable[[], Any], _channel: Any) -> Any:
    return work()


def isolated(work: Callable[[], Any]) -> Any:
    with Isolated(partial(_unheard, work)) as process:
        return process.answer()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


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


def ratio(these: Sequence[Figures], those: Sequence[Figures], key: str) -> float:
    """The median of the rounds' ratios, each of which compares neighbours in time."""
    return statistics.median(this[key] / that[key] for this, that in zip(these, those, strict=True))


def spread(results: Sequence[Figures], key: str, digits: int = 0) -> str:
    values = [result[key] for result in results]
    return f"{median(results, key):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), flush=True)


def print_ratios(results: dict[str, list[Figures]], key: str, title: str, digits: int, *more: tuple[str, str]) -> None:
    """The first contender against each of the others."""
    first = next(iter(results))
    rows = [
        [name, spread(own, key, digits), f"{ratio(results[first], own, key):.2f}"]
        + [spread(own, other, 1) if other in own[0] else "" for other, _ in more]
        for name, own in results.items()
    ]
    print_table(["", title, f"{first} ÷ this", *(heading for _, heading in more)], rows)
