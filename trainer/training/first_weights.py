"""The frozen weights as `build` made them. A resume would overwrite another backbone with the stored one, unseen."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer.parallel.strategy import Strategy
from trainer.training.witness import Edit

Figures = dict[str, list[float]]
"""The sum and the norm of each tensor, which do not depend on how it is sharded."""
_MARGIN, _TRAINED_SAMPLE = 5, 4


class FirstWeights:
    def __init__(self, strategy: Strategy, is_seeded: bool) -> None:
        """`is_seeded`: `build` has drawn weights, so that every start draws the same."""
        self._strategy, self._is_seeded = strategy, is_seeded
        frozen = strategy.frozen - strategy.trained
        self.figures = self._figures_of([*frozen, *sorted(strategy.trained)[:_TRAINED_SAMPLE]] if frozen else [])

    def _figures_of(self, names: Iterable[str]) -> Figures:
        weights = self._strategy.weights()
        pieces = {name: weights[name] for name in sorted(names) if weights[name].data.is_floating_point()}
        own = [number for piece in pieces.values() for number in _moments(piece.data)]
        totals, figures = iter(self._strategy.ranks.sum(*own) if own else ()), {}
        for (name, piece), (total, squares, size) in zip(
            pieces.items(), zip(totals, totals, totals, strict=True), strict=True
        ):
            if size and math.isfinite(total + squares):
                copies = size / math.prod(piece.shape)
                figures[name] = [total / copies, math.sqrt(squares / copies)]
        return figures

    @contextmanager
    def compared(self, stored: Figures, rounding: float) -> Iterator[list[Edit]]:
        """Around the loading of a checkpoint. Those that `build` now makes otherwise stay as it made them."""
        strategy, edits = self._strategy, list[Edit]()
        names = self._differing(stored, self.figures, rounding)
        if not self._is_seeded and not strategy.trained.isdisjoint(names):
            # The model was drawn outside `build`, so it is drawn anew at each start. Only the spread tells.
            sizes = {name: math.prod(strategy.shapes[name]) for name in names}
            names = [
                n for n in names if abs(stored[n][1] - self.figures[n][1]) * sizes[n] ** 0.5 > _MARGIN * stored[n][1]
            ]
        names = [name for name in names if name not in strategy.trained]
        owners = {name.rpartition(".")[0] for name in names}
        built = {
            name: piece.data.to("cpu", copy=True)
            for name, piece in strategy.weights().items()
            if name in names or (name not in strategy.parameters and name.rpartition(".")[0] in owners)
        }
        yield edits
        # One that the run has changed, such as a teacher that follows the model, is the checkpoint's to set.
        loaded = self._figures_of(names)
        moved = set(self._differing(stored, loaded, rounding)) & set(self._differing(self.figures, loaded, rounding))
        if names := [name for name in names if name not in moved and name not in strategy.trained]:
            owners, weights = {name.rpartition(".")[0] for name in names}, strategy.weights()
            for name, data in built.items():
                if name in names or (name not in strategy.parameters and name.rpartition(".")[0] in owners):
                    weights[name].data.copy_(data)
            strategy.weights_changed()
            edits.append((f"the frozen {names[0]}", stored[names[0]][0], self.figures[names[0]][0]))

    @staticmethod
    def _differing(one: Figures, other: Figures, rounding: float) -> list[str]:
        return [n for n in one if n in other and math.dist(one[n], other[n]) > _MARGIN * rounding * one[n][1]]


def _moments(tensor: Tensor) -> list[float]:
    """Each block is added up in fp32, and the blocks in fp64."""
    blocks = (block.float() for block in tensor.reshape(-1).split(2**20))
    sums = torch.stack([torch.stack([block.sum(), block.square().sum()]) for block in blocks]).cpu().double().sum(0)
    return [*sums.tolist(), tensor.numel()]
