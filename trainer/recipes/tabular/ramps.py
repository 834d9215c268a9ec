"""Where a number's ramps lie: between its quantiles, and at the values where the label jumps."""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from trainer.recipes.tabular.ensemble import Ramp

_MOST_ROWS, _MOST_CLASSES, _MOST_RAMPS = 50_000, 16, 4096
_MOST_QUANTILES, _ROWS_A_QUANTILE = 16, 200
_MOST_JUMPS, _LEAST_ROWS_BESIDE_A_JUMP = 24, 5
_LEAST_GAIN = 10.0
"""In variances of the label. Noise seldom explains that much, so a column without meaning gets no jump to overfit."""


def fit_ramps(numbers: np.ndarray, labels: np.ndarray, has_classes: bool) -> list[Ramp]:
    """From the training rows."""
    sample = slice(None, None, -(-len(labels) // _MOST_ROWS))
    numbers, labels = numbers[sample].astype(np.float64), labels[sample]
    targets = labels[:, None]
    if has_classes:
        targets = targets == np.argsort(-np.bincount(labels), kind="stable")[:_MOST_CLASSES]
    targets = targets.astype(np.float64)
    room = _MOST_RAMPS // max(numbers.shape[1], 1) // 2
    quantiles = min(max(len(labels) // _ROWS_A_QUANTILE, 2), _MOST_QUANTILES, room)
    ramps = []
    for place, column in enumerate(numbers.T if room else ()):
        for start, end in (*_between_quantiles(column, quantiles), *_jumps(column, targets, min(_MOST_JUMPS, room))):
            ramps.append((place, float(start), float(end), float(((column - start) / (end - start)).clip(0, 1).mean())))
    return ramps


def _between_quantiles(column: np.ndarray, count: int) -> Iterator[tuple[float, float]]:
    edges = np.unique(column)
    if len(edges) > count + 1:
        edges = np.unique(np.quantile(column, np.linspace(0, 1, count + 1)))
    if len(edges) > 2:  # one ramp would be the number itself
        yield from itertools.pairwise(edges)


def _jumps(column: np.ndarray, targets: np.ndarray, most: int) -> Iterator[tuple[float, float]]:
    """The splits of a regression tree on this column alone, the best first. Each is between neighbouring values."""
    order = np.argsort(column, kind="stable")
    values, firsts = np.unique(column[order], return_index=True)
    if len(values) < 3 or not (variance := targets.var(0).sum()):
        return
    rows = np.append(firsts, len(column))
    sums = np.concatenate([np.zeros_like(targets[:1]), targets[order].cumsum(0)])[rows]
    splits: list[tuple[float, int, int, int]] = []

    def offer(low: int, high: int) -> None:
        inner = slice(low + 1, high)
        left, right = rows[inner] - rows[low], rows[high] - rows[inner]
        apart = (sums[inner] - sums[low]) / left[:, None] - (sums[high] - sums[inner]) / right[:, None]
        gains = np.square(apart).sum(1) * left * right / (left + right) / variance
        gains[np.minimum(left, right) < _LEAST_ROWS_BESIDE_A_JUMP] = 0
        if len(gains) and gains.max() >= _LEAST_GAIN:
            heapq.heappush(splits, (-gains.max(), low, low + 1 + int(gains.argmax()), high))

    offer(0, len(values))
    for _ in range(most):
        if not splits:
            return
        _, low, cut, high = heapq.heappop(splits)
        yield values[cut - 1], values[cut]
        offer(low, cut)
        offer(cut, high)
