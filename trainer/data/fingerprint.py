"""A short digest of data's content, by which a resume tells changed data from moved data."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from PIL.Image import Image

from trainer.data.indexed import Rows
from trainer.messages import warn
from trainer.seeding import borrowed_globals, seed_globals

_MOST_ROWS = 20_000
_MOST_BYTES = 32 << 20
_MOST_COMPUTED_ROWS = 32


def digest(values: Iterable[Any]) -> str:
    hasher = xxhash.xxh3_64()
    for value in values:
        _feed(hasher, value)
    return hasher.hexdigest()


def _feed(hasher: Any, value: Any) -> None:
    if type(value) in (str, int):  # the usual cells, which the tests below are slow for
        hasher.update(f"{value}\0".encode(errors="surrogatepass"))
        return
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, Image) or (isinstance(value, np.ndarray) and value.dtype != object):
        hasher.update(np.asarray(value).tobytes())
    elif isinstance(value, bytes):
        hasher.update(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            if key != "__where__" and not (key == "path" and "bytes" in value):  # these tell where, not what
                _feed(hasher, (key, value[key]))
    elif isinstance(value, list | tuple | np.ndarray):
        if isinstance(value, list) and all(type(item) in (int, float) for item in value):
            hasher.update(repr(value).encode())
        else:
            for item in value:
                _feed(hasher, item)
    elif value is None or isinstance(value, str | int | float | np.generic):
        hasher.update(str(value).encode(errors="surrogatepass"))
    hasher.update(b"\0")


def size_of(value: Any) -> int:
    """Roughly the bytes that a row holds. It depends on the content alone, since windows are cut by it."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if isinstance(value, dict):
        total = 0
        for key, item in value.items():  # a stream does this for every row, so the usual cells take no call
            if key != "__where__":
                total += len(item) if (kind := type(item)) is str else 8 if kind is int else size_of(item)
        return total
    if kind is list and value and type(value[0]) in (int, float) and type(value[-1]) in (int, float):
        return 32 * len(value)
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if isinstance(value, Image):
        return value.width * value.height * 4
    return getattr(value, "nbytes", 8)


def rows_fingerprint(rows: Rows) -> str:
    """The length and the content: all of small data, evenly spaced rows of large or computed data."""
    if rows.fingerprint is not None:
        return rows.fingerprint
    with borrowed_globals():
        first = _seeded_row(rows, 0)
        if digest([first]) != digest([_seeded_row(rows, 0)]):
            warn(
                "the dataset gives another example each time it is read, even with torch, NumPy and `random` seeded, "
                "so this run cannot be repeated or resumed exactly. Draw from those global generators"
            )
            return f"{len(rows)} rows"
        stored = getattr(rows.data, "tensors", None)
        if stored and sum(tensor.nbytes for tensor in stored) <= 8 * _MOST_BYTES:
            return f"{len(rows)} rows, {digest(stored)}"
        most = _MOST_COMPUTED_ROWS if rows.may_draw else min(_MOST_ROWS, 1 + _MOST_BYTES // max(size_of(first), 1))
        indices = np.linspace(0, len(rows) - 1, min(len(rows), most)).round().astype(np.int64)
        return f"{len(rows)} rows, {digest(_sample(rows, indices))}"


def _sample(rows: Rows, indices: np.ndarray) -> Iterable[Any]:
    for start in range(0, len(indices), 1000):
        part = indices[start : start + 1000]
        if rows.may_draw:
            yield from (_seeded_row(rows, index) for index in part.tolist())
        else:
            yield _or_broken(lambda part=part: rows.stacked(part) or rows.rows(part))


def _seeded_row(rows: Rows, index: int) -> Any:
    seed_globals(index)
    return _or_broken(lambda: rows.row(index))


def _or_broken(fetch: Any) -> Any:
    try:
        return fetch()
    except Exception:
        # The loader reports it, with the row's number, when training gets there.
        return type(sys.exception()).__name__
