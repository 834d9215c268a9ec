"""The checksums of indexed data's rows, by which a resume tells changed data from moved data."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from trainer.data.fingerprint import digest, size_of
from trainer.data.indexed import Rows
from trainer.messages import warn
from trainer.process import progress
from trainer.rules import current_rules
from trainer.seeding import borrowed_globals, seed_globals

_SECONDS_FOR_ALL, _SECONDS_FOR_AN_ESTIMATE = 5.0, 0.05
_MOST_ROWS, _MOST_BYTES, _MOST_COMPUTED_ROWS = 20_000, 32 << 20, 32
_ROWS_AT_ONCE = 1000


def rows_fingerprint(rows: Rows) -> str:
    """The length and the content: all of it if that takes seconds, and else evenly spaced rows."""
    if rows.fingerprint is not None:
        return rows.fingerprint
    if (checksums := checksums_of(rows)) is not None:
        return f"{len(rows)} rows, {digest([checksums])}"
    with borrowed_globals():
        if not _is_repeatable(rows):
            warn(
                "the dataset gives another example each time it is read, even with torch, NumPy and `random` seeded, "
                "so this run cannot be repeated or resumed exactly. Draw from those global generators"
            )
            return f"{len(rows)} rows"
        stored = getattr(rows.data, "tensors", None)
        if stored and sum(tensor.nbytes for tensor in stored) <= 8 * _MOST_BYTES:
            return f"{len(rows)} rows, {digest(stored)}"
        fitting = 1 + _MOST_BYTES // max(size_of(seeded_row(rows, 0)), 1)
        indices = _spaced(rows, _MOST_COMPUTED_ROWS if rows.may_draw else min(_MOST_ROWS, fitting))
        return f"{len(rows)} rows, {digest(_sample(rows, indices), current_rules().reads_content)}"


def checksums_of(rows: Rows) -> np.ndarray | None:
    """None if they would take too long. A clock decides that at the first start only."""
    if rows.checksums is None and (rules := current_rules()).reads_content:
        with borrowed_globals():
            if rules.decide(f"hashes all of {len(rows)} rows", lambda: _is_repeatable(rows) and _is_quick(rows)):
                rows.checksums = _checksums(rows, np.arange(len(rows)))
    return rows.checksums


def _is_repeatable(rows: Rows) -> bool:
    return digest([seeded_row(rows, 0)]) == digest([seeded_row(rows, 0)])


def _is_quick(rows: Rows) -> bool:
    count = 4
    while count < len(rows):
        began = time.perf_counter()
        _checksums(rows, _spaced(rows, count))
        if (seconds := time.perf_counter() - began) > _SECONDS_FOR_AN_ESTIMATE:
            # The faster of two, so that a pause of the machine does not decide.
            _checksums(rows, _spaced(rows, count))
            return min(seconds, time.perf_counter() - began - seconds) * len(rows) / count <= _SECONDS_FOR_ALL
        count *= 8
    return True


def _spaced(rows: Rows, most: int) -> np.ndarray:
    return np.linspace(0, len(rows) - 1, min(len(rows), most)).round().astype(np.int64)


def _parts(indices: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(indices), _ROWS_AT_ONCE):
        progress.made()
        yield indices[start : start + _ROWS_AT_ONCE]


def _checksums(rows: Rows, indices: np.ndarray) -> np.ndarray:
    found: list[int] = []
    for part in _parts(indices):
        if (lines := _bytes_by_row(rows, part)) is None:  # then no row goes that way, or equal ones would differ
            digests = (digest([row], with_objects=True) for part in _parts(indices) for row in _fetched(rows, part))
            return np.array([int(text, 16) for text in digests], np.uint64)
        found += map(xxhash.xxh3_64_intdigest, lines)
    return np.array(found, np.uint64)


def _bytes_by_row(rows: Rows, indices: np.ndarray) -> Any:
    if not isinstance(batch := _or_broken(lambda: rows.stacked(indices)), dict | tuple):
        return None
    columns = (column.detach().to_dense().cpu() for column in (batch.values() if isinstance(batch, dict) else batch))
    return torch.cat([own.flatten().view(torch.uint8).view(len(own), -1) for own in columns if own.numel()], 1).numpy()


def _fetched(rows: Rows, indices: np.ndarray) -> Iterable[Any]:
    """With one seed for all, so that equal rows are augmented alike."""
    together = None if rows.may_draw else _or_broken(lambda: rows.rows(indices))
    return together if isinstance(together, list) else (seeded_row(rows, index, 0) for index in indices.tolist())


def _sample(rows: Rows, indices: np.ndarray) -> Iterable[Any]:
    for part in _parts(indices):
        if rows.may_draw:
            yield from (seeded_row(rows, index, index) for index in part.tolist())
        else:
            yield _or_broken(lambda part=part: rows.stacked(part) or rows.rows(part))


def seeded_row(rows: Rows, index: int, seed: int = 0) -> Any:
    seed_globals(seed)
    return _or_broken(lambda: rows.row(index))


def _or_broken(fetch: Callable[..., Any]) -> Any:
    try:
        return fetch()
    except Exception as error:
        return type(error).__name__  # the loader reports it, with the row's number, when training gets there
