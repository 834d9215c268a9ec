import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from trainer import InputError
from trainer.recipes.kit import FIXED, FREE, SHAPE, OptimizerName, Schedule, TextDataConfig, flag


@dataclass(kw_only=True)
class LMConfig(TextDataConfig):
    """Train a language model from scratch, on text or on tokens."""

    out: Path = Path("runs/lm")
    data: str | tuple[str, ...] | None = None
    """A file, folder, glob, URL or Hub dataset, or several to mix, each as NAME=WHERE or alone. By default Python's
    standard library."""
    optimizer: OptimizerName | None = None  # type: ignore[assignment]
    """By default fast-muon for the GPT, and else adamw."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate; by default 3e-3, 6e-4 for a stock --arch, or with fast-muon 1e-2 up to a width of 128
    and less above."""
    schedule: Schedule | None = None  # type: ignore[assignment]
    """By default trapezoid with fast-muon, and else cosine."""
    tokens: str | None = field(default=None, metadata=FREE)
    """The run's length in tokens, such as 300M or 2B, in place of --steps."""
    arch: str = field(default="gpt", metadata=FIXED | SHAPE)
    """gpt, lstm, or the Hub name, folder or config.json of a `transformers` architecture, which gets new weights."""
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
    within_documents: bool = False
    """A token attends to those of its own document only."""
    token_bits: Literal[16, 32] | None = field(default=None, metadata=FREE)
    """The width of the ids in a bare .bin file; by default the least that the tokenizer's vocabulary needs."""
    text_column: str | None = field(default=None, metadata=FIXED)
    """By default `text`, or the only column of text."""

    _recipe = "lm"

    @property
    def _half_precisions(self) -> tuple[str, ...]:
        return "bf16", "fp16"

    @property
    def _has_a_length(self) -> bool:
        return super()._has_a_length or self.tokens is not None

    def _kept_in(self, folder: Path) -> Self:
        return replace(super()._kept_in(folder), tokens=None)

    @property
    def is_stock(self) -> bool:
        return self.arch not in ("gpt", "lstm")

    def steps_for_the_tokens(self) -> int:
        found = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?)([kmbgt]?)", re.sub(r"[_,\s]", "", str(self.tokens)).lower())
        if not found or not float(found[1]):
            raise InputError(f"--tokens {self.tokens} is not a number of tokens. Write it as 500k, 300M or 2B")
        unit = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}[found[2]]
        return math.ceil(round(float(found[1]) * unit) / (self.batch_size * self.context))

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "layers", "heads", "width", "context")
        self._fraction("dropout")
        if self.tokens is not None and self.steps_for_the_tokens() and (super()._has_a_length or self.lines):
            other = "--lines has rows of any length" if self.lines else "--steps or --epochs does too"
            raise InputError(f"--tokens sets the run's length, and {other}. Give one of them")
        if self.within_documents and self.arch == "lstm":
            raise InputError("--within-documents applies to attention, and an LSTM has none. Drop the flag")
        for name in ("layers", "heads", "width", "dropout"):
            if self.is_stock and getattr(self, name) != getattr(LMConfig, name):
                raise InputError(f"{flag(name)} cannot apply, since the config of {self.arch} has its own. Edit that")
        if self.arch == "gpt" and self.width % (2 * self.heads):
            raise InputError(
                f"--width {self.width} does not divide into --heads {self.heads} of an even size. "
                f"Make it a multiple of {2 * self.heads}"
            )


CONFIG = LMConfig
