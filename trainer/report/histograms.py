"""Histograms of tensors, whole or sharded. Only counts cross between the processes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks

BINS = 30


@dataclass
class Histogram:
    """Of the finite values, in bins of equal width from `low` to `high`."""

    low: float
    high: float
    total: float
    squares: float
    counts: list[float]


def histograms_of(pieces: Mapping[str, Piece], ranks: Ranks) -> dict[str, Histogram]:
    """Every process calls this. A tensor that is not sharded is the main process's."""
    own = {
        tag: piece.data
        for tag, piece in pieces.items()
        if ranks.is_main or (piece.start is not None and piece.mesh.replica == 0)
    }
    histograms = {}
    for tag in ranks.on_main(lambda: list(pieces)):
        values = _finite(own.get(tag, torch.empty(0)))
        ends = [-values.min().item(), values.max().item()] if len(values) else [-math.inf, -math.inf]
        below_zero, high = ranks.max(*ends)
        if (low := -below_zero) > high:  # no finite value
            continue
        bins = ((values - low) * (BINS / ((high - low) or math.inf))).long().clamp(0, BINS - 1)
        figures = [values.sum().item(), values.square().sum().item(), *bins.cpu().bincount(minlength=BINS).tolist()]
        total, squares, *counts = ranks.sum(*figures)
        histograms[tag] = Histogram(low, high, total, squares, counts if high > low else counts[:1])
    return histograms


def _finite(tensor: Tensor) -> Tensor:
    values = (tensor.abs() if tensor.is_complex() else tensor).reshape(-1)
    return values[values.isfinite()].to(torch.promote_types(values.dtype, torch.float32))
