"""Batches of examples of similar lengths, either of a fixed size or up to a number of padded tokens."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from trainer.config import Config
from trainer.data.indexed import IndexedOrder
from trainer.seeding import permutation

# So many batches are sorted together. More would pad less, and make the batches of all epochs more alike.
_BATCHES_A_POOL = 64
OrderFrom = Callable[[int], IndexedOrder]
"""The plain order after so many examples."""


def batches_by_length(order_from: OrderFrom, lengths: np.ndarray, config: Config, done: int) -> Iterator[np.ndarray]:
    """Row numbers for each step after `done` examples. No pool reaches past the step that ends its epoch."""
    unit, size = 1 if config.batch_tokens else config.batch_size, len(lengths)
    for epoch in itertools.count(max(done - unit, 0) // size):
        first, end = (-(-edge * size // unit) * unit for edge in (epoch, epoch + 1))
        for batch in _of_an_epoch(order_from(first).draw(end - first), lengths, config, epoch) if end > done else ():
            first += len(batch)
            if first > done:
                yield batch


def steps_for(epochs: float, order_from: OrderFrom, lengths: np.ndarray, config: Config) -> int:
    drawn = itertools.accumulate(map(len, batches_by_length(order_from, lengths, config, 0)))
    return next(step for step, examples in enumerate(drawn, 1) if examples >= epochs * len(lengths))


def _of_an_epoch(rows: np.ndarray, lengths: np.ndarray, config: Config, epoch: int) -> list[np.ndarray]:
    usual = (
        max(config.batch_tokens * len(lengths) // int(lengths.sum()), 1) if config.batch_tokens else config.batch_size
    )
    batches = []
    for start in range(0, len(rows), usual * _BATCHES_A_POOL):
        pool = rows[start : start + usual * _BATCHES_A_POOL]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        while len(pool):
            size = config.batch_tokens // int(lengths[pool[0]]) if config.batch_tokens else config.batch_size
            batches.append(pool[:size])
            pool = pool[size:]
    return [batches[at] for at in permutation(len(batches), config.seed, "batches", epoch)]
