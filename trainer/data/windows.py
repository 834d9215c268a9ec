"""Notices examples that are overlapping windows of one series. A random holdout of those would be seen in training."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainer.data.checksums import seeded_row
from trainer.data.indexed import Rows
from trainer.seeding import borrowed_globals

_PROBES, _MOST_MISSES, _MOST_SHIFTS_TRIED = 12, 4, 512


def overlap_of(rows: Rows) -> int:
    """How many of the following rows may share a value with a row; 0 if they are no windows."""
    if len(rows) <= _PROBES:
        return 0
    found = Counter[tuple[int, int, int]]()
    with borrowed_globals():
        for probes, index in enumerate(np.linspace(0, len(rows) - 2, _PROBES).astype(int).tolist(), 1):
            pairs = zip(*(_sequences(seeded_row(rows, at)) for at in (index, index + 1)), strict=False)
            for place, (own, following) in enumerate(pairs):
                found.update((place, len(own), shift) for shift in _shifts(own, following))
            # The data may be several series, one after the other, or stand still for a while.
            if probes - max(found.values(), default=0) > _MOST_MISSES:
                return 0
    sliding = sorted(key for key, count in found.items() if count >= _PROBES - _MOST_MISSES)
    reaches = {place: -(-length // shift) for place, length, shift in reversed(sliding)}
    return 2 + sum(reaches.values())  # inputs and targets may lie end to end, and a target may be a value or two


def _sequences(value: Any) -> Iterator[np.ndarray]:
    """Those of an example, with time as their first axis. An array of several axes is tried both ways."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = (value.detach().double() if value.is_floating_point() else value).cpu().numpy()
    elif isinstance(value, str):
        value = np.frombuffer(value.encode("utf-32-le", "surrogatepass"), np.uint32)
    elif isinstance(value, list) and value and isinstance(value[0], int | float):
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "iuf":
        yield from (value, np.moveaxis(value, -1, 0)) if value.ndim > 1 else (value,)
    elif isinstance(value, Mapping):
        yield from (sequence for key, item in value.items() if key != "__where__" for sequence in _sequences(item))
    elif isinstance(value, list | tuple) or hasattr(value, "__dataclass_fields__"):
        items = value if isinstance(value, list | tuple) else (getattr(value, n) for n in value.__dataclass_fields__)
        yield from (sequence for item in items for sequence in _sequences(item))


def _shifts(own: np.ndarray, following: np.ndarray) -> Iterator[int]:
    """Those after which the one goes on as the other begins, by two places or more that are not all alike."""
    if own.shape != following.shape or len(own) < 3 or not own.size:
        return
    starts = np.flatnonzero((own[1:-1] == following[0]).reshape(len(own) - 2, -1).all(1)) + 1
    for shift in starts[:_MOST_SHIFTS_TRIED].tolist():
        if np.array_equal(shared := own[shift:], following[:-shift]) and (shared != shared[0]).any():
            yield shift
