"""A source as a table with a label, and that as rows of tensors."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer import InputError
from trainer.recipes.kit import (
    WHERE,
    Located,
    Rows,
    Source,
    Tally,
    choose_column,
    class_numbers,
    digest,
    find_column,
    folded,
    is_missing_number,
    listing,
    open_sources,
    say,
    sorted_classes,
    warn,
)
from trainer.recipes.tabular.columns import Features
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.joining import NAMED_FOR_LABELS, join_labels
from trainer.recipes.tabular.table import Table

_MOST_NUMBERED_CLASSES = 20
_FOR_TESTING = re.compile(r"(?<![a-z])(test|val)[^/\\]*$", re.IGNORECASE)
_DOUBTFUL_LABELS = {"na", "n/a", "nan", "null", "#n/a", "?"}


class _NoLabels(InputError):
    """As in a competition's test file."""


@dataclass
class Labelled:
    """The rows of a table that have a label, and the count of those that do not."""

    table: Table
    label: str
    counts: Counter[str]


@dataclass
class Target:
    """The label's encoding. It has `classes` for classification, and else the label's mean and deviation."""

    classes: list[str] | None
    mean: float = 0.0
    std: float = 1.0

    def encode(self, table: Table, label: str) -> np.ndarray:
        if not self.classes:
            return ((table.numbers(label) - self.mean) / self.std).astype(np.float32)
        numbers, encoded = class_numbers(self.classes), []
        for text, place in zip(table.texts(label), table.places, strict=True):
            if (number := numbers.get(text, numbers.get(folded(text)))) is None:
                raise InputError(f"{place}: the class {text!r} is not among training's: {listing(self.classes)}")
            encoded.append(number)
        return np.array(encoded, np.int64)


class EncodedRows(Rows):
    def __init__(self, labelled: Labelled, features: Features, target: Target) -> None:
        numbers, categories = features.encode(labelled.table)
        labels = target.encode(labelled.table, labelled.label)
        super().__init__({"numbers": numbers, "categories": categories, "label": labels})
        self._places, self.counts = labelled.table.places, labelled.counts
        self.fingerprint = f"{len(self)} rows, {digest([self.data])}"

    def __len__(self) -> int:
        return len(self._places)

    def row(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.data.items()} | {WHERE: self._places[index]}

    def stacked(self, indices: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.from_numpy(column[indices]) for name, column in self.data.items()}

    def labels(self, key: str | int) -> Sequence[Any]:
        return list(self.data["label"].tolist())


def open_tables(config: TabularConfig) -> tuple[Labelled, Labelled | None]:
    train, val = open_sources(config, "csv")
    if config.label is None:
        choose_column(train.first_row, None, (), "--label")
    is_for_training = train is not val
    labelled = _labelled(_with_its_labels(train, config) if is_for_training else train, config, is_for_training)
    try:
        return labelled, _labelled(val, config, is_for_training=False) if val else None
    except _NoLabels:
        if val is None or config.val_data or config.val_split or config.group_column:
            raise
        say(f"{val.name} has no labels, so 10% of the training rows are held out. `trainer predict` can label it")
        return labelled, None


def _with_its_labels(train: Source, config: TabularConfig) -> Source:
    """Beside train.csv, the name train_labels.csv is not taken for a part of the split."""
    named = [file for file in train.beside if NAMED_FOR_LABELS.search(str(file)) and not _FOR_TESTING.search(str(file))]
    if not named or find_column(train.first_row, config.label or ""):
        return train
    return Source([*train.files, *named], Located({}), config, "csv", by_line=False)


def read_table(source: Source, config: TabularConfig, tally: Tally) -> Table:
    assert source.first_row  # an empty file is refused here
    semicolons = any(getattr(unit, "separator", None) == ";" for unit in source.units)
    return Table(source.rows(tally), config, plain_points=not semicolons)


def _labelled(source: Source, config: TabularConfig, is_for_training: bool) -> Labelled:
    table = read_table(source, config, tally := source.tally())
    try:
        label = choose_column(dict.fromkeys(table.columns) | {WHERE: source.name}, config.label, (), "--label")
    except InputError as error:
        if not is_for_training:
            raise _NoLabels(
                f"{source.name} has no column {config.label!r} to score against. Give a table with labels; "
                "`trainer predict` takes one without"
            ) from error
        raise
    if len(source.files) > 1:
        join_labels(table, label, source.name)
    numeric, kept = table.holds_numbers(label), []
    for row, value in enumerate(table.column(label)):
        if value is None or (numeric and is_missing_number(value)):
            tally.counts["rows_without_a_label"] += 1
        elif not config.missing and str(value).casefold() in _DOUBTFUL_LABELS:
            raise InputError(
                f"{table.places[row]}: the label {value!r} may be a class or a missing value. "
                f"Give --missing {value!r} to drop such rows, or --missing '' to keep it as a class"
            )
        else:
            kept.append(row)
    if not kept:
        raise _NoLabels(f"no row of {source.name} has a value in {label!r}. Give another --label")
    table.keep(kept)
    return Labelled(table, label, tally.counts)


def kind_of_task(table: Table, label: str, config: TabularConfig) -> Any:
    is_forced = any(find_column([label], name) for name in config.categorical)
    if is_forced or not table.holds_numbers(label) or table.first_code(label):
        return "classification"
    values = table.numbers(label)
    continuous = (values != values.round()).any() or len(np.unique(values)) > _MOST_NUMBERED_CLASSES
    return "regression" if continuous else "classification"


def fit_target(table: Table, rows: np.ndarray, label: str, config: TabularConfig) -> Target:
    if config.task == "regression":
        values = table.numbers(label)[rows]
        return Target(None, float(values.mean()), float(values.std()) or 1.0)
    classes = sorted_classes(table.texts(label))
    if len(classes) < 2:
        raise InputError(
            f"{label!r} is {classes[0]!r} in every row, so there is nothing to learn. Give another --label"
        )
    if variant := table.first_variant(label):
        warn(f"{variant}. They are kept apart as two classes; spell them alike if they are one")
    return Target(classes)
