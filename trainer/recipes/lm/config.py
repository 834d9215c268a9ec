from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer import InputError
from trainer.recipes.kit import FIXED, SHAPE, OptimizerName, Schedule, TextDataConfig


@dataclass(kw_only=True)
class LMConfig(TextDataConfig):
    """Train a language model from scratch on text."""

    out: Path = Path("runs/lm")
    data: str | tuple[str, ...] | None = None
    """A file, folder, glob, URL or Hub dataset, or several to mix, each as NAME=WHERE or alone. By default Python's
    standard library."""
    optimizer: OptimizerName | None = None  # type: ignore[assignment]
    """By default fast-muon for the GPT, and adamw for the LSTM."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate; by default 3e-3, or with fast-muon 1e-2 up to a width of 128 and less above."""
    schedule: Schedule | None = None  # type: ignore[assignment]
    """By default trapezoid with fast-muon, and else cosine."""
    arch: Literal["gpt", "lstm"] = field(default="gpt", metadata=FIXED | SHAPE)
    """The kind of model."""
    layers: int = field(default=4, metadata=FIXED | SHAPE)
    """The number of blocks."""
    heads: int = field(default=4, metadata=FIXED | SHAPE)
    """The GPT's attention heads."""
    width: int = field(default=128, metadata=FIXED | SHAPE)
    """The size of each token's vector."""
    context: int = field(default=128, metadata=FIXED | SHAPE)
    """Tokens in a sequence."""
    dropout: float = 0.0
    """The share of activations that are dropped in training."""
    tokenizer: str | None = field(default=None, metadata=FIXED | SHAPE)
    """char (the default), byte (the default for streams), or a Hugging Face tokenizer's name or folder."""
    lines: bool = field(default=False, metadata=FIXED | SHAPE)
    """Each line (or row) is one example, padded, instead of being packed with the others."""
    text_column: str | None = field(default=None, metadata=FIXED)
    """By default `text`, or the only column of text."""

    _recipe = "lm"

    @property
    def _half_precisions(self) -> tuple[str, ...]:
        return "bf16", "fp16"

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "layers", "heads", "width", "context")
        self._fraction("dropout")
        if self.arch == "gpt" and self.width % (2 * self.heads):
            raise InputError(
                f"--width {self.width} does not divide into --heads {self.heads} of an even size. "
                f"Make it a multiple of {2 * self.heads}"
            )


CONFIG = LMConfig
