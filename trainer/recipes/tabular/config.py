from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer import InputError
from trainer.recipes.kit import FIXED, SHAPE, DataConfig, Schedule


@dataclass(kw_only=True)
class TabularConfig(DataConfig):
    """Train an ensemble of MLPs to predict one column of a table."""

    out: Path = Path("runs/tabular")
    steps: int | None = None
    """Optimizer steps; by default 600 to 4,000, by the number of rows, and at least five epochs."""
    batch_size: int = 128
    """Examples in a step, over all processes and micro-batches."""
    lr: float = 1e-2
    """The peak learning rate."""
    schedule: Schedule = "linear"
    """After warm-up: cosine to 10%, linear to 0, constant, or linear over the last 20% (wsd) or 60% (trapezoid)."""
    weight_decay: float | None = None  # type: ignore[assignment]
    """The weight decay of parameters of two or more dimensions; by default 1, and less above 10,000 rows."""
    ema: float = 0.98
    """Decay of a weight average, used for evaluation and the final model; 0 is off."""
    eval_every: int | None = None  # type: ignore[assignment]
    """Steps between evaluations; by default a thirtieth of the default --steps. 0 is the last step only."""
    final: Literal["best", "last"] = "best"
    """The step whose weights become the run's model: the best by --monitor, or the last."""
    label: str | None = field(default=None, metadata=FIXED | SHAPE)
    """The column to predict."""
    task: Literal["classification", "regression"] | None = field(default=None, metadata=FIXED | SHAPE)
    """By default regression if the label has fractions or more than 20 different numbers."""
    ignore: tuple[str, ...] = field(default=(), metadata=FIXED | SHAPE)
    """Columns to leave out."""
    categorical: tuple[str, ...] = field(default=(), metadata=FIXED | SHAPE)
    """Columns to take as categories, although they hold numbers or look like ids."""
    missing: tuple[str, ...] = field(default=(), metadata=FIXED)
    """Cell texts that mean "no value". In columns of numbers the usual ones, such as NA, always do."""
    decimal: Literal["point", "comma"] | None = field(default=None, metadata=FIXED)
    """The decimal mark; by default detected."""
    arch: Literal["ensemble", "mlp"] = field(default="ensemble", metadata=FIXED | SHAPE)
    """mlp is one residual MLP, which takes dates as categories."""
    layers: int = field(default=2, metadata=FIXED | SHAPE)
    """The number of hidden layers."""
    width: int = field(default=64, metadata=FIXED | SHAPE)
    """The units in each hidden layer."""
    dropout: float = 0.0
    """The share of activations that are dropped in training."""

    _recipe = "tabular"

    @property
    def _ends_with_the_best(self) -> bool:
        return self.final == "best" or super()._ends_with_the_best

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "layers", "width")
        self._fraction("dropout")
        if self.streaming:
            raise InputError("--streaming does not apply to tabular, which needs whole columns to type them. Drop it")


CONFIG = TabularConfig
