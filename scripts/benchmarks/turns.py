"""Steady-state timing. All contenders stay alive and take short turns, so a machine that drifts slows them alike."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from benchmarks.measuring import Figures, Isolated, interleaved
from benchmarks.peers import DEVICE
from trainer.devices.device import peak_memory


class _Done(BaseException):
    """The turns are over. No trainer catches it."""


class Clock:
    """A contender ticks it once in each step, so the time from tick to tick is the whole step, fetching included."""

    def __init__(self, channel: Any, warm: int, steps: int) -> None:
        self._channel, self._steps, self._left = channel, steps, warm
        self._began, self._units = time.perf_counter(), 0
        self.more: Callable[[Figures], Figures] = lambda _: {}
        """Further figures that a contender adds to those of a turn."""

    def tick(self, units: int = 0) -> None:
        if self._left == 0:
            if DEVICE.type != "cpu":
                torch.accelerator.synchronize()
            seconds = time.perf_counter() - self._began
            figures = {"ms": 1000 * seconds / self._steps, "rate": self._units / seconds}
            self._channel.send(figures | {"memory": peak_memory(DEVICE) / 2**20} | self.more(figures))
            if not self._channel.recv():
                raise _Done
            self._began, self._units, self._left = time.perf_counter(), 0, self._steps
        self._units, self._left = self._units + units, self._left - 1


Contender = Callable[[Clock], None]


def _train(contender: Contender, warm: int, steps: int, channel: Any) -> None:
    with suppress(_Done):
        contender(Clock(channel, warm, steps))


def _turn(process: Isolated) -> Figures:
    process.channel.send(True)
    return dict(process.answer())


def taking_turns(
    contenders: Mapping[str, Contender], warm: int | Mapping[str, int], steps: int, turns: int
) -> dict[str, list[Figures]]:
    """Each contender does `warm` untimed steps in a process of its own, and then `steps` in each of its turns."""
    with ExitStack() as stack:
        processes, warming = {}, []
        for name, contender in contenders.items():
            work = partial(_train, contender, warm if isinstance(warm, int) else warm[name], steps)
            processes[name] = process = stack.enter_context(Isolated(work))
            stack.callback(_dismiss, process)
            warming.append(process)
            if DEVICE.type == "cpu":  # beside a GPU there are cores for all to compile at once
                warming.pop().answer()
        for process in warming:
            process.answer()
        return interleaved({name: partial(_turn, process) for name, process in processes.items()}, turns)


def alone(contender: Contender, warm: int = 1, steps: int = 3) -> Figures:
    return taking_turns({"alone": contender}, warm, steps, 1)["alone"][0]


def _dismiss(process: Isolated) -> None:
    with suppress(OSError):
        process.channel.send(False)
