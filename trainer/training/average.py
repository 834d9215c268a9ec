"""An exponential moving average of the weights. Each process averages only the part that it holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Strategy
from trainer.private.tensors import foreach_lerp_


class WeightAverage:
    def __init__(self, strategy: Strategy, decay: float) -> None:
        self._strategy, self._decay = strategy, decay
        self.pieces: dict[str, Piece] = {}

    def include(self, names: Iterable[str]) -> None:
        """Their average starts from what they are now. A counter has none."""
        weights = self._strategy.weights()
        for name in sorted(names):
            if (data := weights[name].data).is_floating_point() or data.is_complex():
                precise = data.to(torch.promote_types(data.dtype, torch.float32), copy=True)
                self.pieces[name] = replace(weights[name], data=precise)

    def update(self, step: int) -> None:
        # Early on the decay is lower, so that the random first weights are soon forgotten.
        decay, weights = min(self._decay, (1 + step) / (10 + step)), self._strategy.weights()
        # A buffer that changes its shape has no average.
        self.pieces = {n: piece for n, piece in self.pieces.items() if n in weights and piece.shape == weights[n].shape}
        for device in {piece.data.device for piece in self.pieces.values()}:  # two, with offloading
            averages = {name: piece.data for name, piece in self.pieces.items() if piece.data.device == device}
            live = [weights[name].data.to(average.dtype) for name, average in averages.items()]
            foreach_lerp_(list(averages.values()), live, 1 - decay)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model has the average for the length of the block."""
        weights = self._strategy.weights()
        kept = {name: weights[name].data.clone() for name in self.pieces}
        for name, piece in self.pieces.items():
            weights[name].data.copy_(piece.data)
        self._strategy.weights_changed()
        yield
        weights = self._strategy.weights()
        for name, data in kept.items():
            weights[name].data.copy_(data)
        self._strategy.weights_changed()
