"""Tokens that are already made, in .bin and .npy files. They are mapped where they lie, and never copied."""

import bisect
import glob
import mmap
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from trainer import InputError, mix
from trainer.recipes.kit import (
    HOLDOUT_SHARE,
    DataChanged,
    File,
    Rows,
    current_rules,
    files_fingerprint,
    say,
    sources_by_name,
)
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.tokenizers import Tokenizer

_SUFFIXES = (".bin", ".npy")
# llm.c's header is 256 int32: one of these numbers, a version, and the count of tokens.
_HEADER_BYTES, _MAGIC = 1024, {20240520: "<u2", 20240801: "<u4"}
_SPLIT = "(train|val|valid|validation|eval|dev|test)(?:set)?"
_SIDE_FILE = re.compile(r"(readme|licen[sc]e|meta|tokenizer|config).*|.*\.(py|pkl)", re.IGNORECASE)
_SAMPLED_TOKENS, _MOST_HELD_OUT, _MOST_OPEN_FILES = 4096, 1 << 22, 512


@dataclass(frozen=True)
class Shard:
    path: str
    dtype: np.dtype[Any]
    offset: int
    """In bytes, of the first token."""
    count: int
    opening: object = field(default_factory=object)
    """So that a later run maps the file anew."""

    def read(self, start: int, stop: int) -> np.ndarray:
        mapped, size = _mapped(self.path, self.opening), self.dtype.itemsize
        if mapped.size() != len(mapped):  # reading past its new end would kill the process
            raise DataChanged(self.path, "changed its size")
        return np.frombuffer(mapped[self.offset + start * size : self.offset + stop * size], self.dtype)

    def prefetch(self, start: int, stop: int) -> None:
        if hasattr(mmap, "MADV_WILLNEED"):
            first, skipped = divmod(self.offset + start * self.dtype.itemsize, mmap.PAGESIZE)
            length = skipped + (stop - start) * self.dtype.itemsize
            _mapped(self.path, self.opening).madvise(mmap.MADV_WILLNEED, first * mmap.PAGESIZE, length)

    def part(self, start: int, stop: int) -> "Shard":
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)


@lru_cache(maxsize=_MOST_OPEN_FILES)
def _mapped(path: str, _opening: object) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class ShardRows(Rows):
    """Each shard is cut into sequences that overlap by one. Validation keeps a shard's last, short one."""

    is_vast = True

    def __init__(self, shards: list[Shard], config: LMConfig, vocabulary: int, training: bool) -> None:
        super().__init__(shards)
        self._context, self._name = config.context, config.tokenizer
        self._vocabulary, self._training = vocabulary, training
        rows = [max(shard.count - 1, 0) / config.context for shard in shards]
        self._firsts = [0, *np.cumsum(np.floor(rows) if training else np.ceil(rows), dtype=np.int64).tolist()]
        tokens = sum(shard.count for shard in shards)
        if not len(self):
            raise InputError(
                f"{shards[0].path} has {tokens} token(s), too few for --context {config.context}. Give more"
            )
        self.fingerprint = f"{files_fingerprint([File(shard.path) for shard in shards])}, {tokens:,} tokens"

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def row(self, index: int) -> np.ndarray:
        return self._read(*self._span(index))

    def rows(self, indices: np.ndarray) -> list[np.ndarray]:
        """The disk is asked for all at once. Left to page faults, it would read one at a time, and far around each."""
        spans = list(map(self._span, indices.tolist()))
        for shard, start, stop in spans:
            shard.prefetch(start, stop)
        return [self._read(*span) for span in spans]

    def _span(self, index: int) -> tuple[Shard, int, int]:
        shard = self.data[number := bisect.bisect_right(self._firsts, index) - 1]
        start = (index - self._firsts[number]) * self._context
        # For training twice the length where there is room, so that Shifted can move the cut.
        length = self._context * (2 if self._training and start + 2 * self._context < shard.count else 1) + 1
        return shard, start, min(start + length, shard.count)

    def _read(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        _require_known(tokens := shard.read(start, stop), self._vocabulary, self._name, shard.path)
        return tokens


def _require_known(tokens: np.ndarray, vocabulary: int, tokenizer: Any, where: str) -> None:
    if len(tokens) and (tokens.max() >= vocabulary or (tokens.dtype.kind == "i" and tokens.min() < 0)):
        raise unknown_id(tokens, vocabulary, tokenizer, where)


def unknown_id(tokens: np.ndarray, vocabulary: int, tokenizer: Any, where: str) -> InputError:
    first = int(tokens[(tokens >= vocabulary) | (tokens < 0)][0])
    return InputError(
        f"{where} has the id {first:,}, and --tokenizer {tokenizer} has {vocabulary:,} tokens. Give the tokenizer that "
        "made these ids"
    )


def _files_at(where: str, config: LMConfig) -> list[Path]:
    """Empty if the place holds no tokens. Beside the text that they were made from, they count given a tokenizer."""
    if "://" in where:
        if where.partition("?")[0].endswith(_SUFFIXES):
            raise InputError(f"{where} is read in a random order, which needs a disk. Download it, and give the files")
        return []
    is_a_folder = os.path.isdir(where)
    names = glob.glob(os.path.join(glob.escape(where), "*") if is_a_folder else where, recursive=True)
    files = [Path(where)] if os.path.isfile(where) else sorted(Path(name) for name in names if os.path.isfile(name))
    shards = [file for file in files if file.suffix in _SUFFIXES]
    if all(file.suffix in _SUFFIXES or _SIDE_FILE.fullmatch(file.name) for file in files):
        return shards
    is_named = is_a_folder and any(_split_of(file) and "args" not in file.stem for file in shards)
    has_a_tokenizer = config.is_stock or config.tokenizer not in (None, "char")
    return shards if is_named and has_a_tokenizer and current_rules().matches_libraries else []


def _split_of(file: Path) -> str | None:
    found = re.search(rf"(?<![a-z]){_SPLIT}(?![a-z])", file.stem.lower()) or re.fullmatch(_SPLIT, file.parent.name)
    return found and (found[1] if found[1] in ("train", "test") else "val")


def are_tokens(config: LMConfig) -> bool:
    places = [*sources_by_name(config.data).values(), *sources_by_name(config.val_data).values()]
    found = [bool(_files_at(place, config)) for place in places]
    if any(found) and not all(found):
        raise InputError(
            f"{places[found.index(True)]} holds tokens, and {places[found.index(False)]} does not. Give all the data "
            "as tokens, or all as text"
        )
    return any(found)


def load_shards(config: LMConfig, tokenizer: Tokenizer) -> tuple[Any, Any]:
    """A task's train_data and val_data."""
    for name in filter(lambda name: getattr(config, name), ("lines", "group_column", "split", "val_split")):
        raise InputError(f"--{name.replace('_', '-')} does not apply to files of tokens. Drop the flag")

    def opened(files: Sequence[Path]) -> list[Shard]:
        return [_opened(file, config, tokenizer.size) for file in files]

    given = {name: _by_split(where, config, "val")[1] for name, where in sources_by_name(config.val_data).items()}
    val, set_aside = (
        {name: opened(own) for name, own in given.items()},
        {f.resolve() for own in given.values() for f in own},
    )
    train, sources = {}, sources_by_name(config.data)
    for name, where in sources.items():
        files, others = _by_split(where, config, "train")
        # Unless that leaves none: then the user asks for the loss on the training data.
        trained, held = opened([file for file in files if file.resolve() not in set_aside] or files), opened(others)
        if not config.val_data:
            trained, val[name if len(sources) > 1 else ""] = (trained, held) if held else _held_out(trained)
        train[name] = ShardRows(trained, config, tokenizer.size, training=True)
        say(f"reading {where} as {sum(shard.count for shard in trained):,} tokens in {len(trained):,} file(s)")
    sets = {name: ShardRows(shards, config, tokenizer.size, training=False) for name, shards in val.items()}
    if len(train) > 1:
        return mix(train, dict(zip(train, config.data_weights, strict=True))), sets.get("", sets)
    return next(iter((train or sets).values())), sets.get("", sets)


def _by_split(where: str, config: LMConfig, usual: str) -> tuple[list[Path], list[Path]]:
    """Files to train and to validate on. Their names tell, unless all are of one kind: then they are the `usual`."""
    files = _files_at(where, config)
    splits = {
        name: [file for file in files if (_split_of(file) or "train") == name] for name in ("train", "val", "test")
    }
    if sum(map(bool, splits.values())) == 1:
        return (files, []) if usual == "train" else ([], files)
    if usual == "train" and not splits["train"]:
        raise InputError(f"{where} has validation and test files only. Give those to train on")
    return splits["train"], splits["val"] or splits["test"]


def _held_out(shards: list[Shard]) -> tuple[list[Shard], list[Shard]]:
    """The end of the data."""
    wanted = min(int(sum(shard.count for shard in shards) * HOLDOUT_SHARE), _MOST_HELD_OUT)
    trained, held = list(shards), list[Shard]()
    while wanted or not held:
        last = trained.pop()
        cut = max(last.count - wanted, 0)
        trained, held = trained + [last.part(0, cut)] * (cut > 0), [last.part(cut, last.count), *held]
        wanted -= last.count - cut
    return trained, held


def _opened(file: Path, config: LMConfig, vocabulary: int) -> Shard:
    if not file.stat().st_size:
        raise InputError(f"{file} is empty. Write it again, or take it out")
    shard = _of_numpy(file) if file.suffix == ".npy" else _of_llm_c(file) or _bare(file, config, vocabulary)
    _require_known(shard.read(0, min(shard.count, _SAMPLED_TOKENS)), vocabulary, config.tokenizer, shard.path)
    return shard


def _of_numpy(file: Path) -> Shard:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{file} is not a plain array: {error}. Save the ids with numpy.save") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(
            f"{file} holds {array.dtype}{list(array.shape)}, and not ids row by row. Save them as integers"
        )
    return Shard(str(file.absolute()), array.dtype, array.offset, array.size)


def _of_llm_c(file: Path) -> Shard | None:
    header, size = np.fromfile(file, "<i4", 3).tolist(), file.stat().st_size
    if len(header) < 3 or header[0] not in _MAGIC:
        return None
    shard = Shard(str(file.absolute()), np.dtype(_MAGIC[header[0]]), _HEADER_BYTES, header[2])
    if size != shard.offset + shard.count * shard.dtype.itemsize:
        raise InputError(
            f"the header of {file} promises {shard.count:,} tokens, and it has {size:,} bytes. Fetch it again"
        )
    return shard


def _bare(file: Path, config: LMConfig, vocabulary: int) -> Shard:
    bits, size = config.token_bits or (16 if vocabulary <= 1 << 16 else 32), file.stat().st_size
    halves = np.fromfile(file, "<u2", 4 * _SAMPLED_TOKENS)
    # The upper half of a wide id is 0, or little more.
    looks_wide = size % 4 == 0 and halves[1::2].max() <= (vocabulary - 1) >> 16 < halves[::2].max()
    if size % (bits // 8) or (bits == 32) != looks_wide:
        remedy = f"Add --token-bits {48 - bits}" if size % 2 == 0 else "Write them as uint16 or uint32"
        raise InputError(f"{file} does not hold ids of {bits} bits. {remedy}, and check --tokenizer {config.tokenizer}")
    if bits == 32 and not halves.view("<u4")[1::2].any():
        raise InputError(f"{file} holds ids of 64 bits. Save them with numpy.save, or write them as uint16 or uint32")
    return Shard(str(file.absolute()), np.dtype(f"<u{bits // 8}"), 0, size * 8 // bits)
