"""The GPT as a stock GPT-NeoX."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trainer.recipes.kit import (
    TRIAL_TEXTS,
    Exporter,
    lines_that_generate,
    lines_that_load,
    read_json,
    stock_logits,
    stock_model,
)
from trainer.recipes.lm import gpt_neox, stock_files
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.predictor import LMPredictor
from trainer.recipes.lm.tokenizers import Characters

_KIND = "AutoModelForCausalLM"


class LMExporter(Exporter):
    may_be_large = True

    def __init__(self, config: LMConfig) -> None:
        self._config, self.formats = config, () if config.arch == "lstm" else ("transformers",)
        self.own_format = "transformers" if config.is_stock else None

    def trial_inputs(self, predictor: LMPredictor) -> list[Any]:
        if not isinstance(predictor.tokenizer, Characters):
            return TRIAL_TEXTS[:2]
        draw = np.random.default_rng(0)
        return ["".join(draw.choice(list(predictor.tokenizer.characters), length)) for length in (40, 7)]

    def write_assets(self, predictor: LMPredictor, stored: Path, folder: Path, format: str | None) -> None:
        predictor.save(folder)
        if format and not self._config.is_stock:
            stock_files.save_as_gpt_neox(predictor.config, predictor.tokenizer, folder)

    def weights_for(self, format: str | None, weights: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        if format is None or self._config.is_stock:
            return weights, None
        return gpt_neox.their_weights(weights, self._config.heads), gpt_neox.LAYOUT

    def stock_outputs(self, predictor: LMPredictor, inputs: list[Any], folder: Path) -> Tensor:
        return stock_logits(stock_model(_KIND, folder), predictor, inputs, folder)

    def stock_usage(self, predictor: LMPredictor, folder: Path) -> str:
        prompt = "Once upon"
        if isinstance(predictor.tokenizer, Characters):
            prompt = next(filter(str.isalnum, known := predictor.tokenizer.characters), known[0])
        length = f"max_length={self._config.context}"  # it has never seen a longer text
        return lines_that_load(_KIND, lines_that_generate(False, prompt, length))


exporter = LMExporter


def own_weights(weights: dict[str, Any], folder: Any) -> dict[str, Any]:
    return gpt_neox.our_weights(weights, read_json(folder / "config.json")["num_attention_heads"])
