from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer import InputError
from trainer.recipes.finetune import base
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.chat.fields import Fields
from trainer.recipes.finetune.chat.layout import Layout, conversation_of
from trainer.recipes.finetune.chat.rendering import Refused
from trainer.recipes.finetune.chat.template import ChatTemplate
from trainer.recipes.finetune.classify.predictor import KIND, TextClassifier, is_a_file_of_rows, with_a_head
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.examples import tokenised
from trainer.recipes.finetune.layers import Layers
from trainer.recipes.kit import (
    WHERE,
    Encoded,
    Field,
    Form,
    OnePass,
    Value,
    from_pretrained,
    open_sources,
    read_recipe,
    say,
    unadapted,
    write_recipe,
)

CLASSES = ["reward"]
_BATCH = 16
_LONGEST_TOKEN = 64


class RewardPredictor(OnePass):
    model: Any
    module: TextClassifier
    value = Value("reward", 0.0, 1.0)

    def __init__(self, config: FinetuneConfig, model: Any, tokenizer: Any, layers: Layers | None) -> None:
        self.config, self.model, self.tokenizer, self.layers = config, model, tokenizer, layers
        self.base, self.template = unadapted(model), ChatTemplate(tokenizer)
        positions = getattr(self.base.config.get_text_config(), "max_position_embeddings", config.context)
        self.longest = min(positions, tokenizer.model_max_length)
        self.context = min(config.context, self.longest)
        self.module = TextClassifier(model, ["input_ids", "attention_mask"])

    def padded(self, rows: Sequence[Any]) -> dict[str, Tensor]:
        real = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
        ids = np.full(real.shape, self.tokenizer.pad_token_id, np.int64)
        ids[real] = np.concatenate(rows)
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(real.astype(np.int64))}

    def encode(self, inputs: Sequence[Any], config: FinetuneConfig) -> Iterator[Encoded]:
        """Each input is a list of messages, a row with a prompt and an answer, a file of such rows, or a plain text."""
        named = [pair for given in inputs for pair in self._rows_in(given, config)]
        for start in range(0, len(named), _BATCH):
            names, rows = zip(*named[start : start + _BATCH], strict=True)
            encoded = list(map(self._tokens_of, rows))
            if cut := sum(len(ids) > self.longest for ids in encoded):
                say(f"{cut:,} input(s) are cut to their last {self.longest:,} tokens, the model's context")
            yield list(names), self.arguments(self.padded([ids[-self.longest :] for ids in encoded]))

    def _rows_in(self, given: Any, config: FinetuneConfig) -> list[tuple[Any, Any]]:
        if isinstance(given, Path) or (isinstance(given, str) and is_a_file_of_rows(given)):
            source, _ = open_sources(replace(config, data=None, val_data=str(given)), "json")
            return [(row[WHERE], row) for row in source.rows(source.tally())]
        return [(given, {"text": given} if isinstance(given, str) else given)]

    def _tokens_of(self, given: Any) -> list[int]:
        try:
            if not isinstance(given, Mapping):
                text = self.template.whole(conversation_of(given))
            elif (layout := Layout.of(row := {WHERE: "the input", **given}, FinetuneConfig())).text:
                plain = self._end_of(Fields(row).text(row[layout.text], layout.text))
                return [*tokenised(self.tokenizer, plain, row[WHERE])["input_ids"], self.tokenizer.eos_token_id]
            else:
                text = self.template.whole(layout.conversation(Fields(row)))
        except Refused as refusal:
            raise InputError(f"the input cannot be scored: {refusal}") from refusal
        return list(tokenised(self.tokenizer, self._end_of(text), "the input", add_special_tokens=False)["input_ids"])

    def _end_of(self, text: str) -> str:
        """The answer stands there."""
        return text[-self.longest * _LONGEST_TOKEN :]

    def from_a_request(self, given: Any) -> Any:
        return {"text": given} if isinstance(given, str) else given

    def form(self) -> Form:
        return Form([Field(name, is_long=True) for name in ("prompt", "completion")], "Score")

    def arguments(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return batch["input_ids"], batch["attention_mask"]

    def decode(self, output: Tensor) -> list[dict[str, Any]]:
        return [{"value": value} for value in output[:, 0].tolist()]

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, layers=self.layers and asdict(self.layers))
        self.tokenizer.save_pretrained(folder)
        base.save_settings(self.model, folder)

    def merged(self) -> "RewardPredictor":
        model, config = base.merged(self.model, self.config)
        return RewardPredictor(config, model, self.tokenizer, self.layers)


def load(config: FinetuneConfig, assets: Path) -> RewardPredictor:
    layers, tokenizer = Layers.of(read_recipe(assets)), from_pretrained("AutoTokenizer", assets)
    if config.method == "full":
        return RewardPredictor(config, base.from_settings(assets, KIND), tokenizer, layers)
    base.require_the_same_base(config)
    with base.reading(config):
        model, new_modules = with_a_head(config, CLASSES, tokenizer, "regression")
    return RewardPredictor(config, assembled(model, config, layers, new_modules, trains=False), tokenizer, layers)
