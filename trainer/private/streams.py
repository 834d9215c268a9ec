"""The tree of steps inside a `datasets.IterableDataset`, which is private. data/pipeline.py says why it is read."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import datasets
from datasets import iterable_dataset as steps

from trainer.errors import BadRecord

Step = Any


class Insides(NamedTuple):
    """What a dataset is made of."""

    tree: Step
    formatting: Any
    split_by_node: Any


def insides_of(dataset: Any) -> Insides:
    """None of these has a public getter."""
    return Insides(dataset._ex_iterable, dataset._formatting, dataset._distributed)


def dataset_like(given: Any, tree: Step, split_by_node: Any) -> datasets.IterableDataset:
    """With the given one's format and access tokens."""
    return datasets.IterableDataset(
        tree, given.info, given.split, given._formatting, split_by_node, given._token_per_repo_id
    )


def skip_the_final_sleep(reader: Step) -> None:
    """It sleeps five seconds at every end, for the sake of a process that exits then."""
    reader._sleep_on_threads_shutdown = False


class SourceRows(steps._BaseExamplesIterable):
    """A Source's units as shards. Unlike a generator's, its state leads to a row without making those before it."""

    _sleep_on_threads_shutdown = False

    def __init__(self, source: Any, units: list[int], finish: Callable[[Any], Any] | None, tally: Any = None) -> None:
        super().__init__()
        self.source, self.units, self.finish, self.tally = source, units, finish, tally

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        state: Any = self._state_dict or {"unit": 0, "row": 0}
        tally, finish = self.tally or self.source.tally(), self.finish
        for unit in self.units[state["unit"] :]:
            for number, row in enumerate(self.source.units[unit].rows(state["row"]), state["row"] + 1):
                state["row"] = number
                try:
                    if type(row) is BadRecord:
                        raise row
                    row = finish(row) if finish else row
                except BadRecord as bad:
                    tally.corrupt(bad)
                else:
                    yield number, row
            state["unit"], state["row"] = state["unit"] + 1, 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "SourceRows":
        return self.over(self.units)

    def over(self, units: list[int]) -> "SourceRows":
        return SourceRows(self.source, units, self.finish, self.tally)

    def _init_state_dict(self) -> dict[str, int]:
        self._state_dict = {"unit": 0, "row": 0}
        return self._state_dict

    @property
    def num_shards(self) -> int:
        return len(self.units)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "SourceRows":
        return self.over([self.units[at] for at in self.split_shard_indices_by_worker(num_shards, index, contiguous)])

    def shuffle_data_sources(self, generator: Any) -> "SourceRows":
        copy.deepcopy(generator).shuffle(units := list(self.units))
        return self.over(units)

    def reshard_data_sources(self) -> "SourceRows":
        return self


def steps_below(step: Step) -> list[Step]:
    """A step holds one or several, under different names."""
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def walk_steps(step: Step) -> Iterator[Step]:
    """The step, and all below it."""
    yield step
    for inner in steps_below(step):
        yield from walk_steps(inner)


def step_over(step: Step, below: list[Step]) -> Step:
    """A copy of the step with other steps below it. Steps hold their own state, so two readers must share none."""
    step = copy.copy(step)
    step._state_dict = None
    if hasattr(step, "ex_iterable"):
        (step.ex_iterable,) = below
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = below
    return step
