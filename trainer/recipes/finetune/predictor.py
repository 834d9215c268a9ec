"""A fine-tuned causal model that answers or continues."""

import copy
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.errors import InputError
from trainer.predict.predictor import Generating, Predictor
from trainer.predict.recipe_file import read_recipe, write_recipe
from trainer.predict.sampling import NextLogits
from trainer.recipes.finetune import base, reference
from trainer.recipes.finetune.chat.fields import Fields
from trainer.recipes.finetune.chat.layout import with_context
from trainer.recipes.finetune.chat.messages import Conversation, Message, read_messages
from trainer.recipes.finetune.chat.rendering import Refused
from trainer.recipes.finetune.chat.template import ChatTemplate
from trainer.recipes.finetune.classify import predictor as classifier
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.examples import refuse_unembedded, tokenised
from trainer.recipes.finetune.generation import CachedLogits
from trainer.recipes.pretrained import from_pretrained
from trainer.sources.rows import WHERE

KIND = "AutoModelForCausalLM"


@dataclass
class Facts:
    """What recipe.json holds beside the settings. The defaults are those of release 1's files."""

    converses: bool
    reads_as_release_1: bool = True
    started_from: str | None = None
    """For DPO, the --init-from that is its reference."""

    @staticmethod
    def of(recipe: dict[str, Any]) -> "Facts":
        return Facts(**{fact.name: recipe[fact.name] for fact in fields(Facts) if fact.name in recipe})


class ChatPredictor(Generating):
    model: Any

    def __init__(self, config: FinetuneConfig, model: Any, tokenizer: Any, facts: Facts) -> None:
        self.config, self.tokenizer, self.facts, self.converses = config, tokenizer, facts, facts.converses
        self.model = self.module = model
        self.base = base.unadapted(model)
        self.longest = getattr(self.base.config.get_text_config(), "max_position_embeddings", self.longest)
        configured = self.base.generation_config.eos_token_id
        self.template = ChatTemplate(tokenizer, [configured] if isinstance(configured, int) else configured or [])
        self.first_adapter: dict[str, Any] = {}
        """For DPO with LoRA, that of `facts.started_from`."""

    def prompt(self, given: Any) -> list[int]:
        """Of a text, a list of messages, or an object with `messages` and perhaps `tools`."""
        try:
            text = self.template.prompt(_conversation(given)) if self.converses else str(given)
        except Refused as refusal:
            raise InputError(f"the prompt cannot be used: {refusal}") from refusal
        tokens = tokenised(self.tokenizer, text, "the prompt", add_special_tokens=not self.converses)["input_ids"]
        if len(tokens) >= self.longest:
            raise InputError(f"the prompt has {len(tokens)} tokens, and the model takes {self.longest}. Shorten it")
        refuse_unembedded(tokens, self.tokenizer, base.vocabulary_of(self.base), "the prompt")
        return tokens or [self.tokenizer.eos_token_id]

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def next_logits(self, model: nn.Module, device: torch.device) -> NextLogits:
        return CachedLogits(model, self.base, device)

    @property
    def stops(self) -> Collection[int]:
        return self.template.stops

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, **asdict(self.facts))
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


def _conversation(given: Any) -> Conversation:
    if not isinstance(given, list | dict):
        return Conversation([Message("user", str(given))])
    if isinstance(given, list) and given and all(isinstance(part, str) for part in given):
        raise InputError(
            "a list is one conversation, of messages with a role and a content. "
            "Give several prompts one by one, as in predict(*prompts)"
        )
    row = Fields((given if isinstance(given, dict) else {"messages": given}) | {WHERE: "the prompt"})
    return with_context(read_messages(row.required("messages"), row, "messages"), row)


def load(config: FinetuneConfig, assets: Path) -> Predictor:
    if config.objective == "classify":
        return classifier.load(config, assets)
    if config.method == "full":
        model = base.from_settings(assets, KIND)
    else:
        base.require_the_same_base(config)
        model = base.assembled(config, lambda: base.adapted(base.load_base(config, KIND), config))
    predictor = ChatPredictor(config, model, from_pretrained("AutoTokenizer", assets), Facts.of(read_recipe(assets)))
    predictor.first_adapter = reference.saved_adapter(assets)
    return predictor
