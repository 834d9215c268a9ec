"""A task's `weights` and `lengths` as arrays on its rows, and the weights that balance several labels a row."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.data.indexed import Rows, plain_label
from trainer.errors import InputError
from trainer.task import Task


def for_each_example(rows: Rows, given: Any, name: str) -> Any:
    """A task's field that has an entry for each example, or names a column."""
    if isinstance(given, str):
        try:
            return rows.labels(given)
        except (LookupError, TypeError) as error:
            raise InputError(f"the rows have no {given!r}, which the task's {name} names. Name a column") from error
    if given is not None and len(given) != len(rows):
        raise InputError(f"the task has {len(given):,} {name} for {len(rows):,} examples. Give one for each example")
    return given


def attach_to(train: Any, task: Task, config: Config | None) -> None:
    """Before a holdout is taken, which then takes its share of them."""
    flag = config and ("--batch-tokens" if config.batch_tokens else "--group-by-length" * config.group_by_length)
    if not isinstance(train, Rows):
        if flag or task.weights is not None:
            needs = f"{flag} needs" if flag else "the task's weights need"
            raise InputError(f"{needs} indexed data, and this is a stream or a mixture. Give a dataset with a length")
        return
    if task.weights is not None:
        train.weights = _weights(for_each_example(train, task.weights, "weights"))
        if config and config.balance:
            raise InputError("--balance and the task's weights both say how often a row is drawn. Drop one of them")
    if config and flag:
        if train.lengths is None or task.lengths is not None:
            train.lengths = _lengths(train, task, flag)
        if config.batch_tokens and (longest := int(train.lengths.max())) > config.batch_tokens:
            raise InputError(f"an example has {longest:,} tokens. Raise --batch-tokens to that, or cut it shorter")


def _weights(given: Any) -> np.ndarray:
    try:
        weights = np.array(given.tolist() if hasattr(given, "tolist") else list(given), np.float64)
    except (TypeError, ValueError):
        weights = np.array(np.nan)
    if weights.ndim != 1 or not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise InputError("the task's weights must be one finite number of at least 0 for each example, and not all 0")
    return weights


def _lengths(rows: Rows, task: Task, flag: str) -> np.ndarray:
    given = "input_ids" if task.lengths is None else task.lengths
    try:
        found = rows.lengths_of(given) if isinstance(given, str) else for_each_example(rows, given, "lengths")
        return np.maximum(np.array(found.tolist() if hasattr(found, "tolist") else list(found), np.int64), 1)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{flag} needs each example's length, and {given if isinstance(given, str) else 'the task'!s} does not "
            "give it. Give the task `lengths`: a number for each example, or the name of a column of numbers or of "
            "tokens"
        ) from error


def balancing_weights(labels: Sequence[Any]) -> np.ndarray | None:
    """For rows with several labels, multi-hot or listed: each label gives its rows one share. Else None."""
    if all(np.ndim(label) == 0 for label in labels) or all(np.size(label) == 1 for label in labels):
        return None
    if any(np.ndim(label) != 1 for label in labels):
        raise InputError("--balance needs a class, or a flat list of labels, for each row. Give the task `weights`")
    listed = [[plain_label(item) for item in label] for label in labels]
    is_hot = len(set(map(len, listed))) == 1 and all(
        isinstance(item, int | float) and 0 <= item <= 1 for label in listed for item in label
    )
    named = [[at for at, item in enumerate(label) if item >= 0.5] if is_hot else label for label in listed]
    sets = [list(dict.fromkeys(names)) or [None] for names in named]
    rows = Counter(name for names in sets for name in names)
    return np.array([sum(1 / rows[name] for name in names) for names in sets])
