import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import InputError
from trainer.recipes.kit import (
    WHERE,
    Encoded,
    Field,
    Form,
    OnePass,
    Value,
    class_predictions,
    open_sources,
    read_recipe,
    write_recipe,
)
from trainer.recipes.tabular.columns import Features
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.data import Target, read_table
from trainer.recipes.tabular.ensemble import TabularEnsemble
from trainer.recipes.tabular.mlp import TabularMLP
from trainer.recipes.tabular.table import Table

_BATCH = 1024


class TabularPredictor(OnePass):
    def __init__(self, config: TabularConfig, features: Features, target: Target) -> None:
        self.config, self.features, self.target, self.classes = config, features, target, target.classes
        self.value = None if target.classes else Value(config.label or "", target.mean, target.std)
        outputs = len(target.classes) if target.classes else 1
        sizes = (*features.widths, outputs, config.layers, config.width, config.dropout)
        self.model = self.module = (
            TabularMLP(*sizes) if config.arch == "mlp" else TabularEnsemble(*sizes, features.ramps)
        )

    def encode(self, inputs: Sequence[Any], config: TabularConfig) -> Iterator[Encoded]:
        for number, given in enumerate(inputs, 1):
            if isinstance(given, Mapping):
                table = Table([{**given, WHERE: f"input {number}"}], config)
            else:
                source, _ = open_sources(replace(config, data=None, val_data=os.fspath(given)), "csv")
                table = read_table(source, config, source.tally())
                if not config.header and len(table.columns) == self.features.columns_in_file - 1:
                    _number_around_the_label(table, config)
            arrays = self.features.encode(table)
            for start in range(0, len(table.places), _BATCH):
                rows = slice(start, start + _BATCH)
                yield table.places[rows], tuple(torch.from_numpy(array[rows]) for array in arrays)

    def from_a_request(self, given: Any) -> Any:
        if not isinstance(given, dict) or any(isinstance(value, list | dict) for value in given.values()):
            raise InputError("an input must be a row: an object with a number, a text or null for each column")
        return given

    def form(self) -> Form:
        features = self.features
        hints = {name: f"about {Decimal(format(fit['mean'], '.4g')):f}" for name, fit in features.numbers.items()}
        hints |= {name: "2021-03-24" + " 15:30" * ("hour" in date["parts"]) for name, date in features.dates.items()}
        names = features.file_order or features.names
        fields = [Field(name, hints.get(name, ""), features.common_values.get(name, ())) for name in names]
        return Form(fields, note="An empty field is a gap.")

    def arguments(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return batch["numbers"], batch["categories"]

    def decode(self, output: Tensor) -> list[dict[str, Any]]:
        if self.classes:
            return class_predictions(output, self.classes)
        return [{"value": value * self.target.std + self.target.mean} for value in output[:, 0].tolist()]

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, features=asdict(self.features), **asdict(self.target))


def _number_around_the_label(table: Table, config: TabularConfig) -> None:
    """Where the label's column is left out of a file without a header, those after it keep training's numbers."""
    if list(table.columns) == [str(number) for number in range(1, len(table.columns) + 1)]:
        names = [str(number) for number in range(1, len(table.columns) + 2) if str(number) != config.label]
        table.become(table.places, dict(zip(names, table.columns.values(), strict=False)))


def encodings_in(recipe: dict[str, Any]) -> tuple[Features, Target]:
    return Features(**recipe["features"]), Target(recipe["classes"], recipe["mean"], recipe["std"])


def load(config: TabularConfig, assets: Path) -> TabularPredictor:
    return TabularPredictor(config, *encodings_in(read_recipe(assets)))
