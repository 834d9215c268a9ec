"""A fine-tuned causal model that answers or continues."""

import copy
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer import InputError
from trainer.recipes.finetune import base, reference
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.chat.layout import conversation_of
from trainer.recipes.finetune.chat.rendering import Refused
from trainer.recipes.finetune.chat.template import ChatTemplate
from trainer.recipes.finetune.classify import predictor as classifier
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.examples import Pair, refuse_unembedded, tokenised, with_one_start
from trainer.recipes.finetune.grpo.prompts import Prompt
from trainer.recipes.finetune.layers import Layers
from trainer.recipes.finetune.reward import predictor as scorer
from trainer.recipes.kit import (
    CachedLogits,
    ExactMatch,
    Generating,
    NextLogits,
    Predictor,
    PromptTooLong,
    Question,
    Questions,
    enough_of,
    entries_for,
    examples_in,
    from_pretrained,
    read_recipe,
    reader_for,
    unadapted,
    write_recipe,
)

KIND = "AutoModelForCausalLM"


@dataclass
class Facts:
    """What recipe.json holds beside the settings."""

    converses: bool
    own_reader: Any = None
    """Of a stored run that reads its rows otherwise than a new one. Its template and embedding stay as they are."""
    started_from: str | None = None
    """For DPO, the --init-from that is its reference."""
    layers: Layers | None = None

    @staticmethod
    def of(recipe: dict[str, Any]) -> "Facts":
        return Facts(recipe["converses"], reader_for(recipe), recipe.get("started_from"), Layers.of(recipe))

    def entries(self) -> dict[str, Any]:
        own = {"converses": self.converses, "started_from": self.started_from}
        return own | entries_for(self.own_reader) | {"layers": self.layers and asdict(self.layers)}


class ChatPredictor(Generating):
    model: Any

    def __init__(self, config: FinetuneConfig, model: Any, tokenizer: Any, facts: Facts) -> None:
        self.config, self.tokenizer, self.facts, self.converses = config, tokenizer, facts, facts.converses
        self.model = self.module = model
        self.base = unadapted(model)
        self.longest = getattr(self.base.config.get_text_config(), "max_position_embeddings", self.longest)
        configured = self.base.generation_config.eos_token_id
        self.template = ChatTemplate(tokenizer, [configured] if isinstance(configured, int) else configured or [])
        self.first_adapter: dict[str, Any] = {}
        """For DPO with LoRA, that of `facts.started_from`."""

    def prompt(self, given: Any) -> list[int]:
        """Of a text, a list of messages, or an object with `messages` and perhaps `tools`."""
        try:
            text = self.template.prompt(conversation_of(given)) if self.converses else str(given)
        except Refused as refusal:
            raise InputError(f"the prompt cannot be used: {refusal}") from refusal
        start = enough_of(text, self.tokenizer, self.longest)
        tokens = tokenised(self.tokenizer, start, "the prompt", add_special_tokens=not self.converses)["input_ids"]
        tokens = with_one_start(tokens, self.tokenizer) if not self.converses else tokens
        if len(tokens) >= self.longest:
            count = f"{'over ' * (start != text)}{len(tokens):,}"
            raise PromptTooLong(f"the prompt has {count} tokens, and the model takes {self.longest}. Shorten it")
        refuse_unembedded(tokens, self.tokenizer, base.vocabulary_of(self.base), "the prompt")
        return tokens or [self.tokenizer.eos_token_id]

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def next_logits(self, model: nn.Module, device: torch.device) -> NextLogits:
        return CachedLogits(model, self.base, device)

    @property
    def stops(self) -> Collection[int]:
        return self.template.stops

    def questions(self, matching: ExactMatch, config: FinetuneConfig, is_own: bool, open_sets: Any) -> Questions:
        def question(row: Any) -> Question:
            """Of a conversation, the last turn that is learnt."""
            if isinstance(row, Prompt):
                return Question(row.tokens.tolist(), row.answer)
            example = row.chosen if isinstance(row, Pair) else row
            has_a_prompt = self.converses or isinstance(row, Pair)
            first = int(np.flatnonzero(~example.learnt)[-1]) + 1 if has_a_prompt else None
            return matching.in_tokens(example.tokens.tolist(), first)

        # Other data is not cut at the run's context. The run's own must be, to hold out the same rows.
        sets = open_sets(config if is_own else replace(config, context=self.longest))
        return Questions({name: map(question, examples_in(data)) for name, data in sets.items()})

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, **self.facts.entries())
        self.tokenizer.save_pretrained(folder)
        base.save_settings(self.model, folder)
        reference.save_adapter(self.first_adapter, folder)
        generation = copy.deepcopy(self.base.generation_config)
        generation.eos_token_id = sorted(self.stops)
        # Not `save_pretrained`, which refuses settings that many published models have, such as an unused temperature.
        generation.to_json_file(folder / "generation_config.json")

    def merged(self) -> "ChatPredictor":
        """With the adapter folded into the base model, which this predictor gives up."""
        model, config = base.merged(self.model, self.config)
        return ChatPredictor(config, model, self.tokenizer, replace(self.facts, started_from=None))


def load(config: FinetuneConfig, assets: Path) -> Predictor:
    if config.scores_texts:
        return (classifier if config.objective == "classify" else scorer).load(config, assets)
    facts = Facts.of(read_recipe(assets))
    if config.method == "full":
        model = base.from_settings(assets, KIND)
    else:
        base.require_the_same_base(config)
        with base.reading(config):
            model = base.load_base(config, KIND)
        model = assembled(model, config, facts.layers)
    predictor = ChatPredictor(config, model, from_pretrained("AutoTokenizer", assets), facts)
    predictor.first_adapter = reference.saved_adapter(assets)
    return predictor
