"""A `datasets` stream's shuffle, with a state that leads back to the very rows."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as steps

from trainer.private.streams import Step, step_over, steps_below

_DONE = -1


class ResumableShuffle(steps.BufferShuffledExamplesIterable):
    """The state of `datasets`' own leaves out the buffer, so a resume loses those rows. This gives the same order.

    Each round fills the buffer, shuffles it, and keeps half. The state is that of the oldest round which still has a
    row in the buffer, so a resume reads a few buffers' worth again, and no row of the data is stored.
    """

    _state_dict: Any

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict = {"round": None, "given": 0}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._init_state_dict().update(copy.deepcopy(state_dict))
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        def take(parts: list[Any], at: np.ndarray) -> list[Any]:
            rows = list(itertools.chain.from_iterable(parts))
            return [rows[index] for index in at.tolist()]

        for rows in self._rounds(lambda: ([row] for row in self.ex_iterable), take):
            for row in rows:
                self._state_dict["given"] += 1
                yield row

    def _iter_arrow(self) -> Iterator[Any]:
        def tables() -> Iterator[Any]:
            return (table for _, table in self.ex_iterable.iter_arrow())

        for table in self._rounds(tables, lambda parts, at: pa.concat_tables(parts).take(at)):
            self._state_dict["given"] += len(table)
            yield self._state_dict["given"], table

    def _rounds(self, read: Callable[[], Iterator[Any]], take: Callable[[list[Any], np.ndarray], Any]) -> Iterator[Any]:
        state, generator = self._state_dict or self._init_state_dict(), copy.deepcopy(self.generator)
        if first := state["round"]:
            self.ex_iterable.load_state_dict(first["below"])
            generator.bit_generator.state = first["generator"]
        # For each place in the buffer, the round in which its row came. `parts` has the rows that are not done.
        came, given = np.full(first["kept"] if first else 0, _DONE), first["given"] if first else 0
        source, parts, starts = read(), list[Any](), dict[int, Any]()
        for number in itertools.count():
            drawn, size = generator.bit_generator.state, len(came)
            starts[number] = {"below": self.ex_iterable.state_dict(), "generator": drawn, "kept": size, "given": given}
            is_last = True
            for part in source:
                parts.append(part)
                if (size := size + len(part)) >= self.buffer_size:
                    is_last = False
                    break
            came = np.concatenate([came, np.full(size - len(came), number)])
            oldest = came[came != _DONE].min(initial=number)
            starts = {at: start for at, start in starts.items() if at >= oldest}
            leaving, staying = np.split(generator.permutation(size), [size - (0 if is_last else self.buffer_size // 2)])
            in_parts = np.cumsum(came != _DONE) - 1
            if len(new := leaving[state["given"] - given :]):
                state["round"] = starts[oldest]
                yield take(parts, in_parts[new])
            if is_last:
                return
            parts = [take(parts, in_parts[staying[came[staying] != _DONE]])]
            came, given = came[staying], given + len(leaving)

    def shift_rngs(self, value: int) -> Step:
        return _resumable(super().shift_rngs(value))

    def shuffle_data_sources(self, generator: Any) -> Step:
        return _resumable(super().shuffle_data_sources(generator))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Step:
        return _resumable(super().shard_data_sources(num_shards, index, contiguous))


def _resumable(shuffle: Step) -> Step:
    return ResumableShuffle(shuffle.ex_iterable, shuffle.buffer_size, shuffle.generator)


def with_resumable_shuffles(step: Step) -> Step:
    """A copy of the tree. No public call replaces a step."""
    step = step_over(step, [with_resumable_shuffles(inner) for inner in steps_below(step)])
    return _resumable(step) if isinstance(step, steps.BufferShuffledExamplesIterable) else step
