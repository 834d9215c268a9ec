import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.data.records import Tally
from trainer.errors import InputError
from trainer.recipes.finetune.base import adapted, load_base, load_tokenizer, pinned
from trainer.recipes.finetune.chat import ChatEncoder, Layout
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.predictor import Encoded, Predictor
from trainer.recipes.pretrained import from_pretrained, transformers
from trainer.recipes.sampling import Sampling, generate
from trainer.recipes.saved import read_recipe, write_recipe
from trainer.sources.rows import WHERE


class ChatPredictor(Predictor):
    model: Any

    def __init__(self, config: FinetuneConfig, base: Any, tokenizer: Any, converses: bool) -> None:
        self.config, self.base, self.tokenizer, self._converses = config, base, tokenizer, converses
        self.longest: int = getattr(base.config.get_text_config(), "max_position_embeddings", 1 << 30)
        self.model = self.module = adapted(base, config)

    def encode(self, inputs: Sequence[Any], config: FinetuneConfig) -> Iterator[Encoded]:
        tokenizer = self.tokenizer
        for given in inputs:
            text = given
            if self._converses:
                messages = given if isinstance(given, list) else [{"role": "user", "content": str(given)}]
                text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            prompt = tokenizer(text, add_special_tokens=not self._converses)["input_ids"] or [tokenizer.eos_token_id]
            if len(prompt) >= self.longest:
                raise InputError(f"the prompt has {len(prompt)} tokens, and the model takes {self.longest}. Shorten it")
            yield [given], (torch.tensor(prompt),)

    def compute(self, arguments: Sequence[Tensor], sampling: Sampling) -> Tensor:
        (prompt,) = arguments
        fitting = replace(sampling, max_tokens=min(sampling.max_tokens, self.longest - len(prompt)))
        return torch.tensor(self.answer(self.module, prompt, fitting))

    def answer(self, model: Any, prompt: Tensor, sampling: Sampling) -> list[int]:
        cache, fed = None, 0

        def next_logits(tokens: list[int]) -> Tensor:
            nonlocal cache, fed
            output = model(input_ids=prompt.new_tensor([tokens[fed:]]), cache=cache, use_cache=True)
            cache = getattr(output, "cache", None)
            fed = len(tokens) if cache is not None else 0
            return output.logits[0, -1]

        return generate(next_logits, prompt.tolist(), self._stop_tokens, sampling)

    @cached_property
    def _stop_tokens(self) -> set[int]:
        configured, tokenizer = self.base.generation_config.eos_token_id, self.tokenizer
        stops = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        # The token that ends a turn in training need not be among those.
        encoder = ChatEncoder(tokenizer, Layout(prompt="prompt", response="completion"), 1 << 20)
        (trial,) = encoder([{"prompt": "a", "completion": "b", WHERE: "a trial conversation"}], Tally(skip_bad=False))
        return stops | {int(trial[-1])} & tokenizer.added_tokens_decoder.keys()

    def decode(self, output: Tensor) -> list[dict[str, Any]]:
        return [{"output": self.tokenizer.decode(output.tolist())}]

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, converses=self._converses)
        self.tokenizer.save_pretrained(folder)
        if self.config.method == "lora":
            self.model.peft_config["default"].save_pretrained(folder)
        else:
            self.base.config.save_pretrained(folder)
            self.base.generation_config.save_pretrained(folder)

    def merged(self) -> "ChatPredictor":
        """With the adapter folded into the base model, which this predictor gives up."""
        config = replace(self.config, method="full")
        return ChatPredictor(config, self.model.merge_and_unload(), self.tokenizer, self._converses)


def load(config: FinetuneConfig, assets: Path) -> ChatPredictor:
    if config.method == "full":
        settings = from_pretrained("AutoConfig", assets)
        base = transformers("this model").AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
    elif os.path.isdir(config.model or ""):
        base = load_base(pinned(replace(config, revision=None), config.revision))
    else:
        base = load_base(config)
    return ChatPredictor(config, base, load_tokenizer(assets), read_recipe(assets)["converses"])
