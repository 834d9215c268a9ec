import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.kit import (
    WHERE,
    Earlier,
    Hints,
    RecipeTask,
    Selection,
    classification_sums,
    current_rules,
    flag,
    holdout_indices,
    inherited,
    listing,
    quiet,
    read_recipe,
    say,
    scored_indices,
    settings,
    tallies,
)
from trainer.recipes.tabular.baseline import verdict
from trainer.recipes.tabular.columns import Features
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.data import EncodedRows, Labelled, Target, fit_target, kind_of_task, open_tables
from trainer.recipes.tabular.predictor import TabularPredictor, encodings_in
from trainer.recipes.tabular.ramps import fit_ramps
from trainer.recipes.tabular.table import Table

_EPOCHS, _LEAST_EPOCHS, _FEWEST_STEPS, _MOST_STEPS, _EVALUATIONS = 60, 5, 600, 4000, 30
_ROWS_OF_FULL_DECAY = 10_000


def build(config: TabularConfig, earlier: Earlier | None = None) -> RecipeTask:
    train, val = open_tables(config)
    table, label, new_head = train.table, train.label, False
    rows, held_out = _split(train, val, config)
    if recipe := inherited(config, earlier):
        config, (features, target) = _with_the_columns_of(recipe["settings"], config), encodings_in(recipe)
        if target.classes and not set(table.texts(label)) <= set(target.classes):
            target, new_head = fit_target(table, rows, label, config), True
    else:
        features = Features.fit(table, rows, label, config)
        config = replace(config, task=config.task or kind_of_task(table, label, config))
        target = fit_target(table, rows, label, config)
        _announce(label, features, target)
    whole = EncodedRows(train, features, target)
    if earlier:  # the weights were learnt for these
        features.ramps = encodings_in(read_recipe(earlier.assets))[0].ramps
    elif config.arch == "ensemble":
        features.ramps = fit_ramps(whole.data["numbers"][rows], whole.data["label"][rows], bool(target.classes))
    config = _with_the_defaults_for(len(rows), config)
    task = _task(TabularPredictor(config, features, target), config, whole, table, val or (rows, held_out))
    return replace(task, hints=replace(task.hints, new_head=new_head))


def task_for(predictor: TabularPredictor, config: TabularConfig) -> RecipeTask:
    train, val = open_tables(config)
    whole = EncodedRows(train, predictor.features, predictor.target)
    return _task(predictor, config, whole, train.table, val or _split(train, val, config))


def _split(train: Labelled, val: Labelled | None, config: TabularConfig) -> tuple[np.ndarray, np.ndarray]:
    """Rows count as equal by what the model is given, so neither an id nor a spelling tells them apart."""
    table, every = train.table, np.arange(len(train.table.places))
    if val or not current_rules().reads_content:
        return (every, every[:0]) if val else holdout_indices(len(every))
    with quiet():
        numbers, categories = Features.fit(table, every, train.label, config).encode(table)
    labels = table.texts(train.label)
    contents = [
        (own.tobytes(), ids.tobytes(), label) for own, ids, label in zip(numbers, categories, labels, strict=True)
    ]
    has_classes = (config.task or kind_of_task(table, train.label, config)) == "classification"
    return holdout_indices(len(every), contents, labels=labels if has_classes else None)


def _task(
    predictor: TabularPredictor, config: TabularConfig, whole: EncodedRows, table: Table, val: Labelled | Any
) -> RecipeTask:
    """`val` is a table, or the numbers of the training rows and of those held out."""
    target, labels = predictor.target, whole.data["label"]
    val_data: Any
    if not isinstance(val, Labelled):
        (train_data, val_data), (trained_on, scored_on) = (
            (Selection(whole, at) for at in val),
            (labels[at] for at in val),
        )
    else:
        train_data, val_data = Selection(whole, np.arange(len(whole))), EncodedRows(val, predictor.features, target)
        trained_on, scored_on = labels, val_data.data["label"]
        if val.counts:
            say(f"in the validation data: {tallies(val.counts)}")
    return RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        loss=partial(_loss, predictor),
        label="label" if target.classes else None,
        show=lambda example: _shown(example, table),
        assets=predictor.save,
        hints=Hints(
            ends_with_the_best=config.final == "best",
            verdict=partial(verdict, target, trained_on, scored_on[scored_indices(len(scored_on), config.val_rows)]),
        ),
    )


def _loss(predictor: TabularPredictor, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """In training an ensemble's figures are the means of its members' own."""
    if not (model.training and predictor.config.arch == "ensemble"):
        return _sums(model(*predictor.arguments(batch)), batch["label"], predictor.target)
    outputs = model(*predictor.arguments(batch), each_member=True)
    sums = _sums(outputs.flatten(0, 1), batch["label"].repeat(len(outputs)), predictor.target)
    return {name: total / len(outputs) for name, total in sums.items()}


def _sums(output: Tensor, labels: Tensor, target: Target) -> dict[str, Tensor]:
    if target.classes:
        return classification_sums(output, labels)
    error = output[:, 0] - labels
    return {"loss": error.square().sum(), "mae": error.abs().sum() * target.std}


def _announce(label: str, features: Features, target: Target) -> None:
    kind = f"{len(target.classes)} classes ({listing(target.classes)})" if target.classes else "a number"
    dates = f", {len(features.dates)} date" if features.dates else ""
    inputs = f"{len(features.numbers)} numeric{dates} and {len(features.categories)} categorical column(s)"
    say(f"predicting {label!r}, {kind}, from {inputs}")


def _with_the_defaults_for(rows: int, config: TabularConfig) -> TabularConfig:
    an_epoch = rows / config.batch_size
    steps = max(min(_EPOCHS * an_epoch, _MOST_STEPS), _LEAST_EPOCHS * an_epoch, _FEWEST_STEPS, config.warmup or 0)
    steps = 100 * math.ceil(steps / 100)
    defaults: dict[str, Any] = {
        "steps": None if config.epochs else steps,
        "eval_every": 10 * round(steps / _EVALUATIONS / 10),
        "weight_decay": round(min(1.0, math.sqrt(_ROWS_OF_FULL_DECAY / rows)), 3),
    }
    return replace(config, **{name: value for name, value in defaults.items() if getattr(config, name) is None})


def _with_the_columns_of(theirs: dict[str, Any], config: TabularConfig) -> TabularConfig:
    ours, names = settings(config), ("task", "ignore", "categorical")
    for name in names:
        if ours[name] and ours[name] != theirs[name]:
            raise InputError(f"--init-from keeps the columns of that run, so {flag(name)} cannot differ. Drop the flag")
    return replace(config, **{name: theirs[name] for name in names})


def _shown(example: dict[str, Any], table: Table) -> str:
    row = table.places.index(example[WHERE])
    return f"{example[WHERE]}: " + ", ".join(f"{name}={column[row]}" for name, column in table.columns.items())
