"""Which rows of indexed data are kept for validation. The seed plays no part, so that runs can be compared."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from trainer.data.checksums import checksums_of
from trainer.data.indexed import Rows, Selection, plain_label
from trainer.data.windows import overlap_of
from trainer.errors import InputError
from trainer.messages import say
from trainer.rules import current_rules
from trainer.seeding import borrowed_globals, permutation, seed_globals

D = TypeVar("D")
HOLDOUT_SHARE = 0.1
SAME_DATA = "the validation data is the training data, so its figures say nothing of unseen data"
# With fewer different rows, such as those of a truth table, each is a case that the model must see.
_FEWEST_DIFFERENT_ROWS = 10


def hold_out(rows: Rows, groups: Sequence[Any] | None = None, label: str | int | None = None) -> tuple[Rows, Rows]:
    """Training and validation rows. `label` is where a row has its class."""
    checksums = checksums_of(rows)
    if current_rules().reads_content and groups is None and (reach := overlap_of(rows)):
        train, val = _last_block(len(rows), reach)
    else:
        labels = _classes_of(rows, label) if checksums is not None or rows.fingerprint else None
        train, val = holdout_indices(len(rows), checksums, groups, labels)
    return Selection(rows, train), Selection(rows, val)


def _classes_of(rows: Rows, label: str | int | None) -> np.ndarray | None:
    if label is not None and current_rules().reads_content:
        with borrowed_globals(), suppress(Exception):  # the label may come from the transform, or be several
            seed_globals(0)
            return _numbered(rows.labels(label))
    return None


def _last_block(size: int, gap: int) -> tuple[np.ndarray, np.ndarray]:
    first = size - max(1, round(size * HOLDOUT_SHARE))
    if first <= gap:
        raise InputError(f"the {size} examples are windows that nearly all overlap. Give a longer series, or val_data")
    say(f"the examples are overlapping windows, so the last tenth is held out, and the {gap} before it are left out")
    return np.arange(first - gap), np.arange(first, size)


def holdout_indices(size: int, contents: Any = None, groups: Any = None, labels: Any = None) -> tuple[Any, Any]:
    """Rows with equal `contents` or `groups` stay on one side, and every one of the `labels` keeps a training row."""
    if size < 2:
        raise InputError(f"{size} row(s) are too few to hold some out for validation. Give more data, or --val-data")
    partitions = [] if groups is None else [_numbered(groups)]
    if contents is not None and (different := (equal := _numbered(contents)).max() + 1) < size:
        if different >= _FEWEST_DIFFERENT_ROWS:
            partitions.append(equal)
        else:
            say(f"the data has only {different} different row(s), so validation repeats rows of training")
    blocks = _joined(size, partitions)
    if not blocks.any():
        raise InputError("all rows are in one group, or tied to it by equal rows. Give other groups, or --val-data")
    is_held = _held_blocks(blocks, None if labels is None else _numbered(labels))[blocks]
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _numbered(values: Iterable[Any]) -> np.ndarray:
    """In the order in which they first appear."""
    numbers: dict[Any, int] = {}
    plain = values.tolist() if hasattr(values, "tolist") else map(plain_label, values)
    return np.array([numbers.setdefault(value, len(numbers)) for value in plain], np.int64)


def _joined(size: int, partitions: list[np.ndarray]) -> np.ndarray:
    """The finest partition that splits no part of any of these."""
    if len(partitions) < 2:
        return partitions[0] if partitions else np.arange(size)
    firsts, before = np.arange(size), None
    while before is None or (firsts != before).any():
        before = firsts
        for parts in partitions:
            np.minimum.at(lowest := np.full(size, size), parts, firsts)
            firsts = lowest[parts]
        firsts = firsts[firsts]
    return _numbered(firsts)


def _held_blocks(blocks: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    sizes = np.bincount(blocks)
    order, wanted = permutation(len(sizes), "holdout"), max(1, round(len(sizes) * HOLDOUT_SHARE))
    may_be_held = np.ones(len(sizes), bool)
    if current_rules().reads_content:  # one large block must not take much of the training data with it
        may_be_held = sizes <= max(2 * HOLDOUT_SHARE * len(blocks), np.median(sizes))
    while True:
        is_held = np.zeros(len(sizes), bool)
        is_held[(order[may_be_held[order]] if may_be_held.any() else order)[:wanted]] = True
        if classes is None or not may_be_held.any():
            return is_held
        first_rows = np.unique(classes, return_index=True)[1]
        if not len(lost := first_rows[np.bincount(classes, ~is_held[blocks]) == 0]):
            return is_held
        may_be_held[blocks[lost]] = False


def scored_indices(size: int, most: int | None) -> np.ndarray:
    """Those that --val-rows leaves: a sample, since data is often sorted."""
    if most is None or most >= size or not current_rules().reads_content:
        return np.arange(min(size, most or size))
    return np.sort(permutation(size, "val-rows")[:most])


def scored_part(data: D, most: int | None) -> D | Rows:
    return Selection(data, scored_indices(len(data), most)) if isinstance(data, Rows) and most else data
