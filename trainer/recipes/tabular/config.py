from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer.config import FIXED, SHAPE
from trainer.errors import InputError
from trainer.sources.options import DataConfig


@dataclass(kw_only=True)
class TabularConfig(DataConfig):
    """Train a residual MLP to predict one column of a table."""

    out: Path = Path("runs/tabular")
    eval_every: int = 100
    """Steps between evaluations; 0 is the last step only."""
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
    layers: int = field(default=2, metadata=FIXED | SHAPE)
    width: int = field(default=64, metadata=FIXED | SHAPE)
    dropout: float = 0.1

    _recipe = "tabular"

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "layers", "width")
        self._fraction("dropout")
        if self.streaming:
            raise InputError("--streaming does not apply to tabular, which needs whole columns to type them. Drop it")
