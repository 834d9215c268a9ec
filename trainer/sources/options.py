"""The settings that say where data is and how to read it. This module does not import torch."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.config import FIXED, FREE, Config
from trainer.errors import InputError

Format = Literal["text", "json", "csv", "xlsx", "parquet", "arrow", "webdataset"]


@dataclass(kw_only=True)
class DataConfig(Config):
    """Where the data lies may change on a resume. What it holds is compared by its fingerprint."""

    data: str | None = field(default=None, metadata=FREE)
    """A file, folder, glob, URL or Hub dataset."""
    val_data: str | None = field(default=None, metadata=FREE)
    """By default the source's validation or test split, else 10% held out (of a stream, up to 1,000 rows)."""
    subset: str | None = field(default=None, metadata=FREE)
    """The Hub dataset's subset (its config name)."""
    split: str | None = field(default=None, metadata=FREE)
    """The split to train on; by default train."""
    val_split: str | None = field(default=None, metadata=FREE)
    """The split to evaluate on."""
    group_column: str | None = field(default=None, metadata=FIXED)
    """Hold out whole groups of rows, such as patients, by this column. The model does not see it."""
    streaming: bool = field(default=False, metadata=FIXED)
    """Read the data as training goes, in bounded memory, with no index and no copy."""
    format: Format | None = field(default=None, metadata=FIXED)
    """By default told from the file's name and first bytes."""
    encoding: str | None = field(default=None, metadata=FIXED)
    """Such as utf-8 or cp1250; by default detected."""
    separator: str | None = field(default=None, metadata=FIXED)
    """A table's separator, one character or `tab`; by default detected."""
    header: bool = field(default=True, metadata=FIXED)
    """A table's first row names its columns. With --no-header they are named 1, 2, 3 and so on."""

    def validate(self) -> None:
        super().validate()
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
                "".encode(self.encoding)
            except LookupError:
                raise InputError(f"--encoding {self.encoding} is unknown. Give one like utf-8 or cp1252") from None
        if self.separator not in (None, "tab", "\\t") and len(self.separator or "") != 1:
            raise InputError(f"--separator must be one character or `tab`, not {self.separator!r}")
        if self.group_column and (self.streaming or self.val_split or (self.val_data and self.data)):
            raise InputError("--group-column decides a holdout of indexed data, and this run would have none. Drop it")
        if self.streaming and self.epochs is not None:
            raise InputError("--epochs needs indexed data, since a stream's length is unknown. Give --steps")

    @property
    def _ends_with_the_best(self) -> bool:
        return self.patience is not None

    def _build_with(self, build: Callable[..., Any], earlier: Any) -> Any:
        return build(self, earlier)


@dataclass(kw_only=True)
class TextDataConfig(DataConfig):
    """For the recipes that take several sources."""

    data: str | tuple[str, ...] | None = None  # type: ignore[assignment]
    """A file, folder, glob, URL or Hub dataset. Several are mixed, and each may be written as NAME=WHERE."""
    data_weights: tuple[float, ...] = field(default=(), metadata=FREE)
    """How often each --data is drawn, such as 3 1. A resume compares them as part of the data."""
    val_data: str | tuple[str, ...] | None = None  # type: ignore[assignment]
    """One or several, like --data. By default each source's validation or test split, else 10% held out (of a
    stream, up to 1,000 rows)."""

    def validate(self) -> None:
        super().validate()
        sources, weights = 1 if isinstance(self.data, str | None) else len(self.data), len(self.data_weights)
        if sources != (weights or 1):
            raise InputError(
                f"--data has {sources} source(s) and --data-weights {weights} number(s). For a mixture give one weight "
                "a source, as in `--data web.txt code.txt --data-weights 3 1`. For the shards of one source give "
                "their folder, or a glob in quotes"
            )
