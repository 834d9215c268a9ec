"""A `transformers` model's next logits for a batch of prompts, with its own key-value cache."""

import inspect
from typing import Any

import torch
from torch import Tensor

from trainer.causal import router_loss

# Releases of transformers, and its state-space models, name the cache differently.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CachedLogits:
    def __init__(self, model: Any, base: Any, device: torch.device) -> None:
        """`model` is called, and `base` is the plain one inside it."""
        self._model, self._base, self._device = model, base, device
        self._takes = inspect.signature(base.forward).parameters
        self._cache: dict[str, Any] = {}
        self._numbers: list[int] = []
        self._width = 0
        self._alone: dict[int, CachedLogits] = {}

    def __call__(self, sequences: dict[int, list[int]]) -> Tensor:
        if not self._numbers and len(sequences) > 1 and "position_ids" not in self._takes:
            # Without positions, nothing says that padding leaves the model's answers as they are.
            self._alone = self._alone or {n: CachedLogits(self._model, self._base, self._device) for n in sequences}
        if self._alone:
            return torch.cat([self._alone[number]({number: tokens}) for number, tokens in sequences.items()])
        self._keep(list(sequences))
        lengths = torch.tensor([len(tokens) for tokens in sequences.values()])
        self._width = self._width + 1 if self._cache else int(lengths.max())
        positions = torch.arange(self._width) - (self._width - lengths)[:, None]  # negative in the padding
        fed = 1 if self._cache else self._width
        tokens = torch.tensor([([0] * (fed - len(own)) + own[-fed:]) for own in sequences.values()])
        given = {"input_ids": tokens}
        if "position_ids" in self._takes:
            given |= {"position_ids": positions[:, -fed:].clamp(min=0), "attention_mask": (positions >= 0).long()}
        options = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        options |= {"output_router_logits": False} if router_loss.is_on(self._base) else {}
        on_device = {name: tensor.to(self._device) for name, tensor in given.items()}
        output = self._model(**on_device, **self._cache, **options, use_cache=True)
        self._cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        return output.logits[:, -1]

    def fan_out(self, prompts: list[list[int]], copies: int) -> Tensor:
        """In place of the first call: each prompt is read once, and becomes so many sequences, numbered in order."""
        if "position_ids" not in self._takes:
            return self({number: prompts[number // copies] for number in range(len(prompts) * copies)})
        logits, parents = self(dict(enumerate(prompts))), torch.arange(len(prompts) * copies) // copies
        for cache in self._cache.values():
            cache.reorder_cache(parents.to(self._device))
        self._numbers = list(range(len(parents)))
        return logits.repeat_interleave(copies, 0)

    def _keep(self, numbers: list[int]) -> None:
        """Answers that have ended leave the batch."""
        if self._cache and numbers != self._numbers:
            (cache,) = self._cache.values()
            cache.reorder_cache(torch.tensor([self._numbers.index(number) for number in numbers], device=self._device))
        self._numbers = numbers
