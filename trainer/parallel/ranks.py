"""Processes agree on counts and errors over a CPU channel, so a step never waits for the GPU."""

import json
import textwrap
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from trainer.errors import InputError, Stopped, TrainerError
from trainer.process.progress import THE_OTHERS, waiting_for
from trainer.process.signals import Interrupted

T = TypeVar("T")
_ERRORS = {error.exit_code: error for error in (TrainerError, InputError, Stopped)}
# The others may wait while one process prepares a dataset. A dead process is noticed at once by its closed socket, and
# a stalled one by the watchdog.
_PATIENCE = timedelta(days=7)


class Ranks:
    """One channel to the other processes. A thread that communicates needs its own."""

    def __init__(self, alone: bool = False) -> None:
        joined = dist.is_initialized() and not alone
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.is_main = self.rank == 0
        with waiting_for(THE_OTHERS):
            self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """This ends the channel's threads, which abort the process if they are still at work when Python exits."""
        if self._group is not None and error is None:
            dist.destroy_process_group(self._group)
            self._group = None

    def sum(self, *values: float) -> list[float]:
        return self._reduced(values, dist.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._reduced(values, dist.ReduceOp.MAX)

    def _reduced(self, values: tuple[float, ...], operation: Any) -> list[float]:
        if self.size == 1:
            return list(values)
        results = torch.tensor(values, dtype=torch.float64)
        with waiting_for(THE_OTHERS):
            dist.all_reduce(results, operation, group=self._group)
        return results.tolist()

    def everywhere(self, condition: bool) -> bool:
        return not self.sum(not condition)[0]

    def gather(self, value: T) -> list[T]:
        """Every process's value. They travel as JSON, since torch's own object collectives unpickle."""
        if self.size == 1:
            return [value]
        mine = json.dumps(value).encode()
        longest = int(self.max(len(mine))[0])
        parts = [torch.empty(longest, dtype=torch.uint8) for _ in range(self.size)]
        dist.all_gather(parts, torch.frombuffer(bytearray(mine.ljust(longest)), dtype=torch.uint8), group=self._group)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def to_main(self, message: bytes) -> Iterator[bytes]:
        """The main process gets every process's message in turn, and holds one at a time. The others get none."""
        if not self.is_main:
            dist.send(torch.tensor([len(message)]), 0, self._group)
            dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), 0, self._group)
            return
        yield message
        for rank in range(1, self.size):
            dist.recv(length := torch.tensor([0]), rank, self._group)
            dist.recv(received := torch.empty(int(length), dtype=torch.uint8), rank, self._group)
            yield received.numpy().tobytes()

    def _from_main(self, value: Any) -> Any:
        """Unlike a gather, it takes no more memory with more processes. The main process also waits for the others."""
        if self.size == 1:
            return value
        text = json.dumps(value).encode() if self.is_main else b""
        message = bytearray(text.ljust(int(self.max(len(text))[0])))
        dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0, self._group)
        return json.loads(message)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere and gather the results. If it fails anywhere, all raise with that cause."""
        return [_value_of(outcome) for outcome in self._shared_outcome(work, self.gather)]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main process while the others wait, and give all its result or its error."""
        result: T = _value_of(self._shared_outcome(work if self.is_main else lambda: None, self._from_main))
        return result

    def _shared_outcome(self, work: Callable[[], Any], share: Callable[[Any], Any]) -> Any:
        try:
            outcome = {"value": work()}
        except (Exception, Interrupted) as raised:
            error = raised.reason if isinstance(raised, Interrupted) else raised
            in_short = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
            cause = str(error) if isinstance(error, TrainerError) else f"rank {self.rank} failed: {in_short}"
            share({"error": cause, "code": getattr(error, "exit_code", 1)})
            raise
        return share(outcome)

    def main_first(self, work: Callable[[], T], decisions: dict[str, Any]) -> T:
        """Run `work` everywhere, but on the main process first, so that it alone downloads, caches and decides."""
        results: list[T] = []
        self.on_main(lambda: results.append(work()))
        decisions.update(self.on_main(lambda: decisions))
        self.each(lambda: None if self.is_main else results.append(work()))
        return results[0]


def _value_of(outcome: dict[str, Any]) -> Any:
    if "error" in outcome:
        raise _ERRORS.get(outcome["code"], TrainerError)(outcome["error"])
    return outcome["value"]
