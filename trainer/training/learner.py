"""One model with its optimizers and its weight average."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from trainer.checkpoint.model_state import ModelState
from trainer.checkpoint.reader import Checkpoint
from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Strategy
from trainer.training.average import WeightAverage


class Learner(ModelState):
    def __init__(self, name: str, strategy: Strategy, save_frozen: bool = True, is_exported: bool = True) -> None:
        """`name` is the one in `run.restore`, and empty for the task's model."""
        super().__init__(name, strategy, save_frozen)
        self.is_exported = is_exported
        self.optimizers: list[Any] = []
        self.average: WeightAverage | None = None

    def averaged_weights(self) -> dict[str, Piece]:
        return self.average.pieces if self.average else {}

    def start_average(self, decay: float, checkpoint: Checkpoint | None) -> None:
        self.average, strategy = WeightAverage(self.strategy, decay), self.strategy
        if checkpoint is not None and (stored := checkpoint.names(f"{self.prefix}ema/")):
            self.average.include(stored)
            for name, piece in self.average.pieces.items():
                checkpoint.read_into(f"{self.prefix}ema/{name}", piece)
            return
        # Frozen weights need no average, and a mask of infinities has none.
        buffers = {name: piece for name, piece in strategy.weights().items() if name not in strategy.parameters}
        self.average.include(
            strategy.trained | {name for name, piece in buffers.items() if piece.data.isfinite().all()}
        )

    def take_up_unfrozen(self) -> set[str]:
        """The parameters that have become trainable since the last call. From now on they are trained and saved."""
        names = {name for name, parameter in self._resting.items() if parameter.requires_grad}
        if names:
            self._train_also(names)
        return names

    def _train_also(self, names: set[str]) -> None:
        super()._train_also(names)
        if self.average:
            self.average.include(names)

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        with self.average.in_place() if self.average else nullcontext(), self.strategy.evaluating(alone) as model:
            yield model
