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
    flag,
    hold_out,
    holdout_indices,
    inherited,
    listing,
    read_recipe,
    say,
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
    rows = np.arange(len(table.places)) if val else holdout_indices(len(table.places))[0]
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
    task = _task(TabularPredictor(config, features, target), config, whole, table, val)
    return replace(task, hints=replace(task.hints, new_head=new_head))


def task_for(predictor: TabularPredictor, config: TabularConfig) -> RecipeTask:
    train, val = open_tables(config)
    return _task(predictor, config, EncodedRows(train, predictor.features, predictor.target), train.table, val)


def _task(
    predictor: TabularPredictor, config: TabularConfig, whole: EncodedRows, table: Table, val: Labelled | None
) -> RecipeTask:
    target, labels = predictor.target, whole.data["label"]
    if val is None:
        (train_data, val_data), (kept, held_out) = hold_out(whole), holdout_indices(len(whole))
        trained_on, scored_on = labels[kept], labels[held_out]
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
            verdict=partial(verdict, target, trained_on, scored_on[: config.val_rows]),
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
