"""The training data as one job after another. Which examples a step sees never depends on processes or workers."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.data.by_length import OrderFrom, batches_by_length, steps_for
from trainer.data.examples import Job
from trainer.data.indexed import IndexedOrder, Rows, plain_order
from trainer.data.lane_order import LaneOrder
from trainer.data.mixture import Mixture, share_out
from trainer.data.opening import Data, singles
from trainer.data.readers import Readers
from trainer.data.sampling import balancing_weights
from trainer.data.slots import Drawn, Slots
from trainer.errors import InputError
from trainer.parallel.ranks import Ranks
from trainer.rules import current_rules
from trainer.seeding import derive
from trainer.task import Task

EARLIER_STEPS = "steps on this data before --init-from"
Position = dict[str, Any]
"""Where the data stands after a batch, as a checkpoint holds it."""


def training_jobs(
    task: Task,
    data: Data,
    config: Config,
    position: Position | None,
    ranks: Ranks | None = None,
    readers: Readers | None = None,
) -> Iterator[tuple[Job, Position]]:
    """This process's share of each global batch from `position` on, with the position after that batch."""
    if config.balance and (not isinstance(data, Rows) or task.label is None):
        raise InputError("--balance needs indexed data with classes (in your own Task, its `label`). Drop the flag")
    ranks, readers, examples = ranks or Ranks(alone=True), readers or Readers(), position["examples"] if position else 0
    order: Any
    config = _with_the_orders_seed(config)
    if isinstance(data, Rows):
        order_from = _indexed_order(task, data, config)
        if data.lengths is None or not (config.group_by_length or config.batch_tokens):
            return _indexed_jobs(order_from(examples), config.batch_size, ranks)
        return _jobs_by_length(order_from, data.lengths, config, position or {"examples": 0}, ranks)
    if isinstance(data, Mixture):
        order = _MixtureOrder(data, config, position, ranks, readers)
    else:
        order = data.own_order(config, position) or LaneOrder(data, config, task.label, position, ranks, readers)
    readers.start()
    return _filled_jobs(order, examples, config, ranks)


def _with_the_orders_seed(config: Config) -> Config:
    """A run that starts from another's weights and has its data must not have its order too."""
    earlier = current_rules().decisions.get(EARLIER_STEPS)
    return replace(config, seed=derive(config.seed, "after", earlier)) if earlier else config


def _indexed_order(task: Task, rows: Rows, config: Config) -> OrderFrom:
    labels = rows.labels(task.label) if config.balance and task.label is not None else None
    weights = rows.weights if labels is None else balancing_weights(labels)
    if weights is not None and not weights.any():
        raise InputError("the task's weights are 0 for all that the holdout leaves. Give more examples a weight")
    if labels is None and weights is None:
        return partial(plain_order, rows, config.seed)
    return partial(IndexedOrder, len(rows), config.seed, labels if weights is None else None, weights=weights)


def steps_of_epochs(task: Task, rows: Rows, config: Config) -> int:
    """With --batch-tokens they follow from the order."""
    assert rows.lengths is not None and config.epochs
    config = _with_the_orders_seed(config)
    return steps_for(config.epochs or 0, _indexed_order(task, rows, config), rows.lengths, config)


def _jobs_by_length(
    order_from: OrderFrom, lengths: np.ndarray, config: Config, position: Position, ranks: Ranks
) -> Iterator[tuple[Job, Position]]:
    first, accumulation = position["examples"], config.grad_accum or 1
    for number, rows in enumerate(
        batches_by_length(order_from, lengths, config, first), position.get("batches", 0) + 1
    ):
        after = {"kind": "indexed", "examples": first + len(rows)}
        if config.batch_tokens:
            parts = accumulation * ranks.size
            edges = [-(-part * len(rows) // parts) for part in range(parts + 1)][ranks.rank * accumulation :]
            yield Job(rows, first, edges=edges[: accumulation + 1]), after | {"batches": number}
        else:
            mine = Slots(0, len(rows), ranks.rank, ranks.size).mine
            yield Job(rows[mine.start : mine.stop], first + mine.start), after
        first += len(rows)


def _indexed_jobs(order: IndexedOrder, size: int, ranks: Ranks) -> Iterator[tuple[Job, Position]]:
    mine = Slots(0, size, ranks.rank, ranks.size).mine
    while True:
        first = order.examples + mine.start
        yield Job(order.draw(size)[mine.start : mine.stop], first), order.position()


def _filled_jobs(order: Any, first: int, config: Config, ranks: Ranks) -> Iterator[tuple[Job, Position]]:
    size, planned = config.batch_size, (config.steps or 0) * config.batch_size
    while True:
        slots = Slots(first, size, ranks.rank, ranks.size)
        # A loop that draws several batches a step goes past the plan.
        order.fill(range(size), slots, planned - first if first < planned else math.inf)
        yield Job(slots.items, first + slots.mine.start, slots.spares), order.position()
        first += size


class _MixtureOrder:
    def __init__(
        self, mixture: Mixture, config: Config, state: Position | None, ranks: Ranks, readers: Readers
    ) -> None:
        self._shares, self._seed, self._examples = mixture.shares, config.seed, state["examples"] if state else 0
        # A source that is left out keeps its place, in case it comes back.
        self._places: dict[str, Position] = state["sources"] if state else {}
        self._owed = {name: self._places.get(name, {}).get("owed", 0.0) for name in mixture.shares}
        self._orders: dict[str, IndexedOrder | LaneOrder] = {}
        for name in filter(mixture.shares.get, mixture.shares):
            source, place = mixture.sources[name], self._places.get(name)
            own = replace(config, seed=derive(config.seed, "source", name))
            if isinstance(source, Rows):
                self._orders[name] = plain_order(source, own.seed, place["examples"] if place else 0)
            else:
                self._orders[name] = LaneOrder(source, own, None, place, ranks, readers)

    def position(self) -> Position:
        places = {name: order.position() | {"owed": self._owed[name]} for name, order in self._orders.items()}
        return {"kind": "mixture", "examples": self._examples, "sources": self._places | places}

    def fill(self, wanted: Sequence[int], slots: Slots, still_wanted: float) -> None:
        for name, own in share_out(self._shares, self._owed, len(wanted), self._seed, slots.first).items():
            order, mine = self._orders[name], slots.mine
            if isinstance(order, IndexedOrder):
                first = order.examples
                for place, (slot, row) in enumerate(zip(own, order.draw(len(own)).tolist(), strict=True), first):
                    if slot in mine:
                        slots.put([slot], [Drawn(name, row, place // order.size)])
            else:
                order.fill(own, slots, still_wanted * self._shares[name])
                for slot in filter(mine.__contains__, own):
                    slots.put([slot], [Drawn(name, slots.items[slot - mine.start])])
        self._examples += len(wanted)


def counts_at(position: Position | None, data: Data) -> Counter[str]:
    """Rows skipped, dropped or cut in preparing indexed data, and in reading streams up to there."""
    places = position.get("sources", {"": position}).values() if position else ()
    prepared = (single.counts for single in singles(data).values() if isinstance(single, Rows))
    return sum((Counter(counts) for counts in (*prepared, *(place.get("counts", {}) for place in places))), Counter())


def progress_at(position: Position | None, data: Data) -> dict[str, float]:
    """The examples drawn from each source of a mixture, and its epochs."""
    figures: dict[str, float] = {}
    for name, source in data.sources.items() if isinstance(data, Mixture) and position else ():
        place = (position or {})["sources"].get(name, {"examples": 0})
        drawn, epoch, began = place["examples"], place.get("epoch", 0), place.get("epoch_began", 0)
        # A stream's length is known once an epoch has ended.
        epochs = drawn / len(source) if isinstance(source, Rows) else epoch * drawn / began if began else 0.0
        figures |= {f"{name}/rows": drawn, f"{name}/epochs": epochs}
    return figures
