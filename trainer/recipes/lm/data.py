"""Text as token sequences: packed or one a line, indexed or streamed. A sequence holds inputs and targets in one."""

import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer import InputError
from trainer.recipes.kit import (
    CONTINUES,
    HOLDOUT_SHARE,
    IGNORED,
    WHERE,
    BadRecord,
    Prepared,
    PreparedRows,
    Row,
    Rows,
    SeededTransform,
    Source,
    Splits,
    Tally,
    cached,
    cached_json,
    choose_column,
    columns_of,
    current_rules,
    derive,
    find_column,
    hold_out,
    in_groups,
    prepared,
    text_cell,
)
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.shards import unknown_id
from trainer.recipes.lm.tokenizers import Tokenizer

IDS = "input_ids"


def standard_library() -> str:
    """A text file of Python's own top-level modules, which every machine has."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(root.glob("[a-z]*.py")) if path.name != "sitecustomize.py"]

    def fill(folder: Path) -> None:
        text = "\n".join(path.read_text(encoding="utf-8", errors="ignore") for path in paths)
        (folder / "python.txt").write_bytes(text.encode("ascii", "ignore").replace(b"\f", b""))

    return str(cached("stdlib", [(str(path), path.stat().st_size) for path in paths], fill) / "python.txt")


@dataclass(frozen=True)
class Documents:
    """Finds the text in a source's rows, or the ids that were made of it."""

    column: str

    @staticmethod
    def of(source: Source, config: LMConfig) -> "Documents":
        row = source.first_row
        texts = [name for name in columns_of(row) if isinstance(row[name], str)]
        has_text = config.text_column or any(find_column(texts, name) for name in ("text", "content"))
        if IDS in row and not has_text and current_rules().matches_libraries:
            return Documents(IDS)
        named = None if columns_of(row) == ["text"] else config.text_column  # a text file has no columns
        column = choose_column(row, named, ("text", "content"), "--text-column", texts)
        return Documents(column)

    def texts(self, rows: Iterable[Row], tally: Tally) -> Iterator[tuple[str, bool]]:
        """Each text, and whether it continues the one before."""
        for text, row in tally.converted(lambda row: (text_cell(row, self.column), row), rows):
            if text:
                yield text, row.get(CONTINUES, False)
            else:
                tally.counts["empty_rows"] += 1


def characters_in(source: Source, config: LMConfig) -> set[str]:
    documents = Documents.of(source, config)

    def scan() -> str:
        found: set[str] = set()
        for text, _ in documents.texts(source.rows(), source.tally(quiet=True)):
            found.update(text)
        return "".join(sorted(found))

    return set(cached_json("characters", [source.cache_key, documents.column], scan))


@dataclass(frozen=True)
class Encoder:
    documents: Documents
    tokenizer: Tokenizer
    context: int
    lines: bool
    joins: bool = field(default_factory=lambda: current_rules().matches_libraries)

    def tokens(self, rows: Iterable[Row], tally: Tally) -> Iterator[np.ndarray]:
        """A separator stands before each document, and also after a line, so that its end is learnt."""
        if self.documents.column == IDS:
            yield from filter(len, tally.converted(partial(self._ids_in, tally=tally), rows))
            return
        dtype: Any = self.tokenizer.dtype
        separator, texts = np.array([self.tokenizer.separator], dtype), self.documents.texts(rows, tally)
        if self.lines:
            texts = ((self.tokenizer.enough_of(text, self.context), False) for text, _ in texts)
        for ids, continues in self.tokenizer.encode_all(texts, self.joins and not self.lines):
            parts = [separator, ids, separator] if self.lines else [ids] if continues else [separator, ids]
            tokens = np.concatenate(parts, dtype=dtype, casting="unsafe")
            if self.lines and len(tokens) > self.context + 1:
                tally.counts["truncated_rows"] += 1
                tokens = tokens[: self.context + 1]
            yield tokens

    def _ids_in(self, row: Row, tally: Tally) -> np.ndarray:
        """As they are: whoever made them has put in the separators."""
        ids = np.array(given if isinstance(given := row.get(IDS), list) else None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise BadRecord(f"{row[WHERE]}: {IDS!r} is not a list of whole numbers")
        if np.shape(mask := row.get("attention_mask") or ()) == ids.shape:
            ids = ids[np.array(mask, bool)]  # without the padding
        if ids.size and not 0 <= ids.min() <= ids.max() < self.tokenizer.size:
            raise unknown_id(ids, self.tokenizer.size, self.tokenizer.name, row[WHERE])
        if self.lines and len(ids) > self.context + 1:
            tally.counts["truncated_rows"] += 1
        return ids[: self.context + 1 if self.lines else None].astype(self.tokenizer.dtype)

    def for_training(self, rows: list[Row], tally: Tally) -> Sequence[np.ndarray]:
        """A window's text as full sequences. The last is filled up from the window's start, so nothing is lost."""
        pieces = list(self.tokens(rows, tally))
        if self.lines or not pieces:
            return pieces
        joined = np.concatenate(pieces)
        padded = np.resize(joined, -(-len(joined) // self.context) * self.context + 1)
        return _Sequences(np.lib.stride_tricks.sliding_window_view(padded, self.context + 1)[:: self.context])

    def for_validation(self, rows: list[Row], tally: Tally) -> Sequence[np.ndarray]:
        pieces = list(self.tokens(rows, tally))
        if self.lines or not pieces:
            return pieces
        joined = np.concatenate(pieces)
        return [joined[start : start + self.context + 1] for start in range(0, len(joined) - 1, self.context)]


class _Sequences(Sequence[np.ndarray]):
    def __init__(self, windows: np.ndarray) -> None:
        self._windows = windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: Any) -> Any:
        return self._windows[index].copy()  # a view would keep the whole window alive


class Lines(PreparedRows):
    """An example a row."""

    @staticmethod
    def of(key: Any, dtype: Any, make: Callable[[Tally], Iterable[np.ndarray]], skip_bad: bool) -> "Lines":
        def batches(tally: Tally) -> Iterator[dict[str, Any]]:
            for group in in_groups(make(tally)):
                yield {"tokens": pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, group)]), np.concatenate(group))}

        schema = pa.schema({"tokens": pa.large_list(pa.from_numpy_dtype(dtype))})
        return Lines(prepared("lines", key, schema, batches, skip_bad))

    def row(self, index: int) -> np.ndarray:
        return self.columns["tokens"][index].values.to_numpy()


class Packed(PreparedRows):
    """A stretch of the tokens, cut into sequences that overlap by one. Validation keeps the last, short one."""

    def __init__(self, tokens: Prepared, context: int, stretch: range, training: bool) -> None:
        super().__init__(tokens)
        self._context, self._stretch, self._training = context, stretch, training

    def __len__(self) -> int:
        return -(-(len(self._stretch) - 1) // self._context)

    def row(self, index: int) -> np.ndarray:
        # For training, twice the length, so that Shifted can move the cut; the end wraps round to the start.
        length = self._context * (1 + self._training) + 1
        tokens = self._tokens(index * self._context, length)
        while self._training and len(tokens) < length:
            tokens = np.concatenate([tokens, self._tokens(0, length - len(tokens))])
        return tokens

    def _tokens(self, start: int, most: int) -> np.ndarray:
        part = self._stretch[start : start + most]
        return self.columns["token"].slice(part.start, len(part)).to_numpy()


@dataclass
class Shifted(SeededTransform):
    """Cuts the text at other places in each epoch, so that no token always comes first."""

    context: int
    seed: int

    def __call__(self, row: np.ndarray, seed: int = 0, epoch: int = 0) -> np.ndarray:
        shift = derive(self.seed, "shift", epoch) % self.context if epoch and len(row) > self.context + 1 else 0
        return row[shift : shift + self.context + 1]


class Unchanged(SeededTransform):
    def __call__(self, row: Any, seed: int = 0, epoch: int = 0) -> Any:
        return row


def load_data(splits: Splits, tokenizer: Tokenizer, config: LMConfig) -> tuple[Any, Any]:
    def encoder(source: Source) -> Encoder:
        return Encoder(Documents.of(source, config), tokenizer, config.context, config.lines)

    def is_streamed(source: Source) -> bool:
        """Ids are never copied into the cache."""
        return config.streaming or Documents.of(source, config).column == IDS

    def load(source: Source, training: bool) -> Any:
        if is_streamed(source):
            return source.stream(encoder(source).for_training if training else encoder(source).for_validation)
        return _indexed(source, encoder(source), config, (0, 1), training)

    def split(source: Source) -> tuple[Any, Any]:
        if is_streamed(source):
            return load(source, True).split()[0], load(source, False).split()[1]
        if config.lines:
            return hold_out(load(source, False))
        made, cut = encoder(source), 1 - HOLDOUT_SHARE
        return _indexed(source, made, config, (0, cut), True), _indexed(source, made, config, (cut, 1), False)

    return splits.task_data(load, split)


def _indexed(source: Source, encoder: Encoder, config: LMConfig, share: tuple[float, float], training: bool) -> Rows:
    tokenizer = encoder.tokenizer
    key = [source.cache_key, encoder.documents.column, tokenizer.key, config.lines and config.context, encoder.joins]

    def texts(tally: Tally) -> Iterator[np.ndarray]:
        return encoder.tokens(source.rows(tally), tally)

    def joined(tally: Tally) -> Iterator[dict[str, Any]]:
        return ({"token": np.concatenate(group)} for group in in_groups(texts(tally)))

    rows: PreparedRows
    if config.lines:
        rows = Lines.of(key, tokenizer.dtype, texts, config.skip_bad_rows)
        total = sum(len(chunk.values) for chunk in rows.columns["tokens"].chunks)
        stretch = range(total)
    else:
        schema = pa.schema({"token": pa.from_numpy_dtype(tokenizer.dtype)})
        tokens = prepared("tokens", key, schema, joined, config.skip_bad_rows)
        total = len(tokens.dataset)
        stretch = range(int(total * share[0]), int(total * share[1]))
        rows = Packed(tokens, config.context, stretch, training)
    if len(stretch) < 2 or (training and not config.lines and len(stretch) <= config.context):
        raise InputError(
            f"{source.name} has {max(total - 1, 0)} token(s), too few for --context {config.context} and "
            "validation. Give more text, or a shorter --context"
        )
    rows.fingerprint = f"{source.fingerprint}, {len(stretch):,} tokens, {tokenizer.key[:8]}"
    return rows


@dataclass
class Collate:
    """Sequences to inputs and targets, padded on the right to a multiple of `multiple`."""

    multiple: int

    def __call__(self, sequences: list[np.ndarray]) -> dict[str, Tensor]:
        length = -(-(max(map(len, sequences)) - 1) // self.multiple) * self.multiple
        tokens = np.full((len(sequences), length + 1), IGNORED, np.int64)
        for row, sequence in zip(tokens, sequences, strict=True):
            row[: len(sequence)] = sequence
        return {"inputs": torch.from_numpy(tokens[:, :-1].clip(0)), "targets": torch.from_numpy(tokens[:, 1:].copy())}


def count_targets(batch: dict[str, Tensor]) -> int:
    return int(np.count_nonzero(batch["targets"].numpy() != IGNORED))
