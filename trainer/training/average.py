"""An exponential moving average of the weights. Each process averages only the part that it holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from trainer.backends.replicated import Backend, Piece
from trainer.checkpoint.reader import Checkpoint


class WeightAverage:
    def __init__(self, backend: Backend, weights: Callable[[], dict[str, Piece]], decay: float) -> None:
        self._backend, self._weights, self._decay = backend, weights, decay
        # A mask of infinities cannot be averaged, nor can a counter; frozen weights need not be.
        self._averaged = {
            name: replace(piece, data=piece.data.to(torch.promote_types(piece.data.dtype, torch.float32), copy=True))
            for name, piece in weights().items()
            if name not in backend.frozen and piece.data.is_floating_point() and bool(piece.data.isfinite().all())
        }

    def update(self, step: int) -> None:
        # Early on the decay is lower, so that the random first weights are soon forgotten.
        decay = min(self._decay, (1 + step) / (10 + step))
        weights, averages = self._weights(), [piece.data for piece in self._averaged.values()]
        live = [weights[name].data.to(piece.data.dtype) for name, piece in self._averaged.items()]
        torch._foreach_lerp_(averages, live, 1 - decay)

    def pieces(self) -> dict[str, Piece]:
        return {f"ema/{name}": piece for name, piece in self._averaged.items()}

    def load(self, checkpoint: Checkpoint) -> None:
        for name, piece in self.pieces().items():
            if name in checkpoint.shapes:  # not when --ema is new, and the average starts from here
                checkpoint.read_into(name, piece)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model has the average for the length of the block."""
        weights = self._weights()
        kept = {name: weights[name].data.clone() for name in self._averaged}
        for name, piece in self._averaged.items():
            weights[name].data.copy_(piece.data)
        self._backend.weights_changed()
        yield
        for name, data in kept.items():
            weights[name].data.copy_(data)
        self._backend.weights_changed()
