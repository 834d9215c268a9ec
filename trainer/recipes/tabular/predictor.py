import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.predict.classes import class_predictions
from trainer.predict.predictor import Encoded, OnePass
from trainer.predict.recipe_file import read_recipe, write_recipe
from trainer.recipes.tabular.columns import Features
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.data import Target, read_table
from trainer.recipes.tabular.ensemble import TabularEnsemble
from trainer.recipes.tabular.mlp import TabularMLP
from trainer.recipes.tabular.table import Table
from trainer.sources.rows import WHERE
from trainer.sources.splits import open_sources

_BATCH = 1024


class TabularPredictor(OnePass):
    def __init__(self, config: TabularConfig, features: Features, target: Target) -> None:
        self.config, self.features, self.target, self.classes = config, features, target, target.classes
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
