from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.finetune import base, foreign
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.chat.additions import PLAIN_TEMPLATE
from trainer.recipes.finetune.chat.fields import Fields
from trainer.recipes.finetune.chat.layout import Layout
from trainer.recipes.finetune.chat.messages import Conversation
from trainer.recipes.finetune.chat.rendering import Refused
from trainer.recipes.finetune.classify.predictor import with_a_head
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.data import load_data
from trainer.recipes.finetune.examples import Pair, PairEncoder, tokenised
from trainer.recipes.finetune.layers import Layers, unused_layers
from trainer.recipes.finetune.preference import without_dropout
from trainer.recipes.finetune.reward.predictor import CLASSES, RewardPredictor
from trainer.recipes.finetune.step import hints_for
from trainer.recipes.kit import (
    Earlier,
    Example,
    RecipeTask,
    Source,
    Splits,
    Tally,
    enough_of,
    from_pretrained,
    read_recipe,
)


def build(config: FinetuneConfig, splits: Splits, earlier: Earlier | None) -> RecipeTask:
    tokenizer = from_pretrained("AutoTokenizer", config.model or "", revision=base.hub_revision(config))
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    if tokenizer.eos_token is None:
        raise InputError(f"the tokenizer of {config.model} has no token to end a text with. Choose another model")
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    with base.reading(config, for_training=True):
        model, new_modules = with_a_head(config, CLASSES, tokenizer, "regression")
    if earlier:
        layers = Layers.of(read_recipe(earlier.assets))
    else:
        layers = Layers(unused_layers(model, tokenizer), adapter=foreign.settings_of(config))
    without_dropout(model := assembled(model, config, layers, new_modules, trains=True))
    return task_for(RewardPredictor(config, model, tokenizer, layers), config, splits)


def task_for(predictor: RewardPredictor, config: FinetuneConfig, splits: Splits) -> RecipeTask:
    def encoder(source: Source) -> WholePairs:
        layout, vocabulary = Layout.of_source(source, config), base.vocabulary_of(predictor.base)
        return WholePairs(predictor.template, layout, predictor.context, vocabulary)

    def collate(pairs: list[Pair]) -> dict[str, Tensor]:
        return predictor.padded([pair[side].tokens for side in (0, 1) for pair in pairs])

    def show(pair: Pair) -> str:
        return "\n".join(
            f"{name}: {predictor.tokenizer.decode(side.tokens.tolist())}" for name, side in pair._asdict().items()
        )

    train_data, val_data = load_data(splits, encoder, config)
    return RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        loss=partial(_loss, predictor),
        collate=collate,
        show=show,
        assets=predictor.save,
        save_frozen=config.method != "lora",
        hints=hints_for(config, predictor.model),
    )


def _loss(predictor: RewardPredictor, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    chosen, rejected = predictor.module.through(model, *predictor.arguments(batch))[:, 0].chunk(2)
    margins = chosen - rejected
    return {"loss": -F.logsigmoid(margins).sum(), "accuracy": (margins > 0).sum(), "margin": margins.detach().sum()}


@dataclass(frozen=True)
class WholePairs(PairEncoder):
    """Each side is its whole conversation, as it is when it is scored. The score is read at its end."""

    def _of_conversation(self, conversation: Conversation, fields: Fields) -> list[Example]:
        try:
            text = enough_of(self.template.whole(conversation), self.tokenizer, self.context)
        except Refused as refusal:
            raise fields.bad(str(refusal)) from refusal
        ids = tokenised(self.tokenizer, text, fields.where, add_special_tokens=False)["input_ids"]
        return [Example(self._known(ids, fields.where), np.ones(len(ids), bool))]

    def _cut(self, whole: list[Example], tally: Tally, least: int = 1) -> list[Any]:
        if any(len(side.tokens) > self.context for side in whole):
            tally.counts["dropped_rows"] += 1
            return []
        return whole
