"""A table model as ONNX, which takes the table's columns as they are."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trainer.recipes.kit import Exporter, OnnxInputs
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.onnx_columns import ENCODED, input_name, put_in_front
from trainer.recipes.tabular.predictor import TabularPredictor


class TabularExporter(Exporter):
    formats = ("onnx",)

    def trial_inputs(self, predictor: TabularPredictor) -> list[Any]:
        features, draw, rows = predictor.features, np.random.default_rng(0), []
        for number in range(32):
            numbers = {name: float(draw.normal(fit["mean"], fit["std"])) for name, fit in features.numbers.items()}
            texts = {name: known[draw.integers(len(known))] for name, known in features.categories.items()}
            dates = {name: _date(date["parts"]["time"], draw) for name, date in features.dates.items()}
            if number == 0:
                numbers, texts = dict.fromkeys(numbers, math.nan), dict.fromkeys(texts, "not among them")
                dates = dict.fromkeys(dates, "")
            rows.append(numbers | dates | {name: text.title() if number % 2 else text for name, text in texts.items()})
        return rows

    def onnx_inputs(self, predictor: TabularPredictor) -> OnnxInputs:
        features = predictor.features
        row: dict[str, Any] = {name: float(f"{fit['mean']:.4g}") for name, fit in features.numbers.items()}
        for name, date in features.dates.items():
            row[name] = str(np.datetime64(round(date["parts"]["time"]["mean"]), "D"))
        row |= {name: known[0] for name, known in features.categories.items()}
        entries = "".join(f"    {input_name(name)!r}: np.array([{value!r}]),\n" for name, value in row.items())
        lines = f'inputs = {{  # one entry a row; a gap is NaN or ""\n{entries}}}'
        return OnnxInputs(list(ENCODED), {0: "batch"}, "", lines)

    def onnx_feed(self, predictor: TabularPredictor, inputs: list[Any], folder: Path) -> dict[str, np.ndarray]:
        return {input_name(name): np.array([row[name] for row in inputs]) for name in inputs[0]}

    def complete_onnx(self, model: Any, predictor: TabularPredictor) -> None:
        put_in_front(model, predictor)


def exporter(config: TabularConfig) -> Exporter:
    return TabularExporter()


def _date(fit: dict[str, float], draw: np.random.Generator) -> str:
    return str(np.datetime64(round(86400 * (fit["mean"] + draw.uniform(-1, 1) * fit["std"])), "s"))
