"""Text as token sequences: packed or one a line, indexed or streamed. A sequence holds inputs and targets in one."""

import itertools
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.examples import SeededTransform
from trainer.data.indexed import HOLDOUT_SHARE, Rows, hold_out
from trainer.data.stream import note_skipped
from trainer.errors import BadRecord, InputError
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.tokenizers import Tokenizer
from trainer.recipes.sampling import IGNORED
from trainer.seeding import derive
from trainer.sources.blobs import Blobs, cached_blobs
from trainer.sources.cache import cached, cached_json
from trainer.sources.rows import CONTINUES, Row, choose_column, columns_of, text_cell
from trainer.sources.source import Source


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
    """Finds the text in a source's rows."""

    column: str
    skip_bad: bool

    @staticmethod
    def of(source: Source, config: LMConfig) -> "Documents":
        row = source.first_row
        texts = [name for name in columns_of(row) if isinstance(row[name], str)]
        named = None if columns_of(row) == ["text"] else config.text_column  # a text file has no columns
        column = choose_column(row, named, ("text", "content"), "--text-column", texts)
        return Documents(column, config.skip_bad_rows)

    def texts(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[tuple[str, bool]]:
        """Each text, and whether it continues the one before."""
        for row in rows:
            try:
                text = text_cell(row, self.column)
            except BadRecord as bad:
                if not self.skip_bad:
                    raise bad.refusal() from None
                note_skipped(str(bad), counts)
                continue
            if text:
                yield text, row.get(CONTINUES, False)
            else:
                counts["empty_rows"] += 1


def characters_in(source: Source, config: LMConfig) -> set[str]:
    documents = Documents.of(source, config)

    def scan() -> str:
        found: set[str] = set()
        for text, _ in documents.texts(source.rows(Counter()), Counter()):
            found.update(text)
        return "".join(sorted(found))

    return set(cached_json("characters", [source.cache_key, documents.column], scan))


@dataclass(frozen=True)
class Encoder:
    documents: Documents
    tokenizer: Tokenizer
    context: int
    lines: bool

    def tokens(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[np.ndarray]:
        """A separator stands before each document, and also after a line, so that its end is learnt."""
        dtype: Any = self.tokenizer.dtype
        separator, texts = np.array([self.tokenizer.separator], dtype), self.documents.texts(rows, counts)
        while chunk := list(itertools.islice(texts, 512)):
            for ids, (_, continues) in zip(self.tokenizer.encode([text for text, _ in chunk]), chunk, strict=True):
                parts = [separator, ids, separator] if self.lines else [ids] if continues else [separator, ids]
                tokens = np.concatenate(parts, dtype=dtype, casting="unsafe")
                if self.lines and len(tokens) > self.context + 1:
                    counts["truncated_rows"] += 1
                    tokens = tokens[: self.context + 1]
                yield tokens

    def for_training(self, rows: list[Row], counts: Counter[str]) -> Sequence[np.ndarray]:
        """A window's text as full sequences. The last is filled up from the window's start, so nothing is lost."""
        pieces = list(self.tokens(rows, counts))
        if self.lines or not pieces:
            return pieces
        joined = np.concatenate(pieces)
        padded = np.resize(joined, -(-len(joined) // self.context) * self.context + 1)
        return _Sequences(np.lib.stride_tricks.sliding_window_view(padded, self.context + 1)[:: self.context])

    def for_validation(self, rows: list[Row], counts: Counter[str]) -> Sequence[np.ndarray]:
        pieces = list(self.tokens(rows, counts))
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


class Lines(Rows):
    def __init__(self, blobs: Blobs, dtype: type) -> None:
        super().__init__(blobs)
        self._dtype, self.counts = dtype, blobs.counts

    def row(self, index: int) -> np.ndarray:
        return np.frombuffer(self.data[index], self._dtype)


class Packed(Rows):
    """A stretch of the tokens, cut into sequences that overlap by one. Validation keeps the last, short one."""

    def __init__(self, blobs: Blobs, dtype: type, context: int, stretch: range, training: bool) -> None:
        super().__init__(blobs)
        self._dtype, self._context, self._stretch, self._training = dtype, context, stretch, training
        self.counts = blobs.counts

    def __len__(self) -> int:
        return -(-(len(self._stretch) - 1) // self._context)

    def row(self, index: int) -> np.ndarray:
        tokens: np.ndarray = np.frombuffer(self.data.joined, self._dtype)[self._stretch.start : self._stretch.stop]
        # For training, twice the length, so that Shifted can move the cut; the end wraps round to the start.
        start, length = index * self._context, self._context * (1 + self._training) + 1
        if self._training and start + length > len(tokens):
            return tokens.take(np.arange(start, start + length), mode="wrap")
        return tokens[start : start + length]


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


def load_data(train: Source, val: Source | None, tokenizer: Tokenizer, config: LMConfig) -> tuple[Any, Any]:
    def encoder(source: Source) -> Encoder:
        return Encoder(Documents.of(source, config), tokenizer, config.context, config.lines)

    if config.streaming:
        stream = train.stream(encoder(train).for_training)
        held = (val or train).stream(encoder(val or train).for_validation)
        return (stream, held) if val else (stream.split()[0], held.split()[1])

    def indexed(source: Source, share: tuple[float, float] = (0, 1), training: bool = False) -> Rows:
        made = encoder(source)
        key = [source.cache_key, made.documents.column, tokenizer.key, config.lines and config.context]
        blobs = cached_blobs("tokens", key, lambda n: (ids.tobytes() for ids in made.tokens(source.rows(n), n)))
        total = len(blobs.joined) // np.dtype(tokenizer.dtype).itemsize
        stretch = range(int(total * share[0]), int(total * share[1]))
        if len(stretch) < 2 or (training and not config.lines and len(stretch) <= config.context):
            raise InputError(
                f"{source.name} has {max(total - 1, 0)} token(s), too few for --context {config.context} and "
                "validation. Give more text, or a shorter --context"
            )
        dtype = tokenizer.dtype
        rows = Lines(blobs, dtype) if config.lines else Packed(blobs, dtype, config.context, stretch, training)
        rows.fingerprint = f"{source.fingerprint}, {len(stretch):,} tokens, {tokenizer.key[:8]}"
        return rows

    if val is not None:
        return indexed(train, training=train is not val), indexed(val)
    if config.lines:
        return hold_out(indexed(train))
    return indexed(train, (0, 1 - HOLDOUT_SHARE), training=True), indexed(train, (1 - HOLDOUT_SHARE, 1))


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
