"""The `tabular` recipe: a residual MLP for classification or regression."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config import flag, settings
from trainer.data.fingerprint import digest
from trainer.data.indexed import Rows, Selection, holdout_indices
from trainer.errors import InputError
from trainer.messages import listing, say, tallies, warn
from trainer.models.mlp import TabularMLP
from trainer.recipes.classes import class_numbers, class_predictions, classification_sums, sorted_classes
from trainer.recipes.configs import TabularConfig
from trainer.recipes.sampling import Sampling
from trainer.recipes.saved import inherited_assets, read_recipe, write_recipe
from trainer.recipes.tabular_columns import Features, Table
from trainer.run.warm_start import with_new_head
from trainer.sources.numbers import is_missing_number
from trainer.sources.rows import WHERE, choose_column, find_column
from trainer.sources.source import Source, open_sources
from trainer.task import Task

_MOST_NUMBERED_CLASSES = 20
_DOUBTFUL_LABELS = {"na", "n/a", "nan", "null", "#n/a", "?"}


@dataclass
class Target:
    """The task's loss. It has `classes` for classification, and else the label's mean and deviation."""

    classes: list[str] | None
    mean: float = 0.0
    std: float = 1.0

    def logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return model(batch["numbers"], batch["categories"])

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.classes:
            return classification_sums(self.logits(model, batch), batch["label"])
        error = self.logits(model, batch)[:, 0] - batch["label"]
        return {"loss": error.square().sum(), "mae": error.abs().sum() * self.std}

    def encode(self, table: Table, label: str) -> np.ndarray:
        if not self.classes:
            return ((table.numbers(label) - self.mean) / self.std).astype(np.float32)
        numbers, encoded = class_numbers(self.classes), []
        for text, place in zip(table.texts(label), table.places, strict=True):
            if (number := numbers.get(text, numbers.get(text.casefold()))) is None:
                raise InputError(f"{place}: the class {text!r} is not among training's: {listing(self.classes)}")
            encoded.append(number)
        return np.array(encoded, np.int64)


class Encoded(Rows):
    def __init__(self, columns: dict[str, np.ndarray], table: Table, counts: Counter[str]) -> None:
        super().__init__(columns)
        self._places, self.counts = table.places, counts
        self.fingerprint = f"{len(self)} rows, {digest([columns])}"

    def __len__(self) -> int:
        return len(self._places)

    def row(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.data.items()} | {WHERE: self._places[index]}

    def stacked(self, indices: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.from_numpy(column[indices]) for name, column in self.data.items()}

    def labels(self, key: str | int) -> Sequence[Any]:
        return list(self.data["label"].tolist())


def build(config: TabularConfig, saved: Path | None = None) -> Task:
    train_source, val_source = open_sources(config, "csv")
    if config.label is None:
        choose_column(train_source.first_row, None, (), "--label")
    table, label, counts = _labelled_table(train_source, config)
    rows, held = (np.arange(len(table.places)), None) if val_source else holdout_indices(len(table.places))
    new_classes = False
    if saved:
        features, target = _restored(saved)
    elif inherited := inherited_assets(config):
        features, target = _restored(inherited)
        _refuse_other_columns(config, read_recipe(inherited)["settings"])
        if target.classes and not set(table.texts(label)) <= set(target.classes):
            target, new_classes = _fit_target(table, rows, label, config), True
    else:
        features, target = Features.fit(table, rows, label, config), _fit_target(table, rows, label, config)
        kind = f"{len(target.classes)} classes ({listing(target.classes)})" if target.classes else "a number"
        inputs = f"{len(features.numbers)} numeric and {len(features.categories)} categorical column(s)"
        say(f"predicting {label!r}, {kind}, from {inputs}")

    def encoded(table: Table, label: str, counts: Counter[str]) -> Rows:
        numbers, categories = features.encode(table)
        return Encoded(
            {"numbers": numbers, "categories": categories, "label": target.encode(table, label)}, table, counts
        )

    model = _model(config, features, target)
    whole = encoded(table, label, counts)
    val = encoded(*_labelled_table(val_source, config)) if val_source else Selection(whole, held)  # type: ignore[arg-type]
    if val_source and val.counts:
        say(f"in {val_source.name}: {tallies(val.counts)}")
    return Task(
        model=with_new_head(model) if new_classes else model,
        train_data=Selection(whole, rows),
        val_data=val,
        loss=target,
        label="label" if target.classes else None,
        show=lambda example: _shown(example, table),
        assets=lambda folder: write_recipe(folder, config, features=asdict(features), **asdict(target)),
    )


def _table(source: Source, config: TabularConfig, counts: Counter[str]) -> Table:
    assert source.first_row  # an empty file is refused here
    semicolons = any(getattr(unit, "separator", None) == ";" for unit in source.units)
    return Table(source.rows(counts), config, plain_points=not semicolons)


def _labelled_table(source: Source, config: TabularConfig) -> tuple[Table, str, Counter[str]]:
    """The rows that have a label."""
    counts: Counter[str] = Counter()
    table = _table(source, config, counts)
    label = choose_column(dict.fromkeys(table.columns) | {WHERE: source.name}, config.label, (), "--label")
    numeric, kept = table.holds_numbers(label), []
    for row, value in enumerate(table.column(label)):
        if value is None or (numeric and is_missing_number(value)):
            counts["rows_without_a_label"] += 1
        elif not config.missing and str(value).casefold() in _DOUBTFUL_LABELS:
            raise InputError(
                f"{table.places[row]}: the label {value!r} may be a class or a missing value. "
                f"Give --missing {value!r} to drop such rows, or --missing '' to keep it as a class"
            )
        else:
            kept.append(row)
    if not kept:
        raise InputError(f"no row of {source.name} has a value in {label!r}. Give another --label")
    table.keep(kept)
    return table, label, counts


def _fit_target(table: Table, rows: np.ndarray, label: str, config: TabularConfig) -> Target:
    if config.task is None:
        config.task = "classification"
        if table.holds_numbers(label) and not any(find_column([label], name) for name in config.categorical):
            values = table.numbers(label)
            if (values != values.round()).any() or len(np.unique(values)) > _MOST_NUMBERED_CLASSES:
                config.task = "regression"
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


def _refuse_other_columns(config: TabularConfig, theirs: dict[str, Any]) -> None:
    ours = settings(config)
    for name in ("task", "ignore", "categorical"):
        if ours[name] and ours[name] != theirs[name]:
            raise InputError(f"--init-from keeps the columns of that run, so {flag(name)} cannot differ. Drop the flag")
        setattr(config, name, theirs[name])


def _restored(saved: Path) -> tuple[Features, Target]:
    recipe = read_recipe(saved)
    return Features(**recipe["features"]), Target(recipe["classes"], recipe["mean"], recipe["std"])


def _model(config: TabularConfig, features: Features, target: Target) -> nn.Module:
    outputs = len(target.classes) if target.classes else 1
    return TabularMLP(*features.widths, outputs, config.layers, config.width, config.dropout)


def make_model(config: TabularConfig, saved: Path) -> nn.Module:
    return _model(config, *_restored(saved))


def _shown(example: dict[str, Any], table: Table) -> str:
    row = table.places.index(example[WHERE])
    return f"{example[WHERE]}: " + ", ".join(f"{name}={column[row]}" for name, column in table.columns.items())


def predict(
    model: nn.Module, config: TabularConfig, saved: Path, inputs: Sequence[Any], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    (features, target), device = _restored(saved), next(model.parameters()).device
    for number, given in enumerate(inputs, 1):
        if isinstance(given, Mapping):
            table = Table([{**given, WHERE: f"input {number}"}], config)
        else:
            table = _table(
                open_sources(replace(config, data=None, val_data=os.fspath(given)), "csv")[0], config, Counter()
            )
        numbers, categories = (torch.from_numpy(array).split(1024) for array in features.encode(table))
        outputs = torch.cat([model(a.to(device), b.to(device)) for a, b in zip(numbers, categories, strict=True)])
        if target.classes:
            predictions = class_predictions(outputs, target.classes)
        else:
            predictions = [{"value": value * target.std + target.mean} for value in outputs[:, 0].tolist()]
        yield from ({"input": place} | found for place, found in zip(table.places, predictions, strict=True))
