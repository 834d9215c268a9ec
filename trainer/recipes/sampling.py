"""Generating text, one token at a time."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.errors import InputError

IGNORED = -100
"""The target of a position that is not learnt."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.8
    top_k: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or not self.temperature >= 0 or (self.top_k is not None and self.top_k < 1):
            raise InputError("--max-tokens and --top-k must be at least 1, and --temperature at least 0")


def generate(
    next_logits: Callable[[list[int]], Tensor], prompt: list[int], stops: Collection[int], sampling: Sampling
) -> list[int]:
    """The tokens that follow the prompt, up to a stop token. Sampling is on the CPU, the same on any device."""
    generator, tokens = torch.Generator().manual_seed(sampling.seed), list(prompt)
    for _ in range(sampling.max_tokens):
        logits = next_logits(tokens).float().cpu().nan_to_num()
        if sampling.temperature == 0:
            token = int(logits.argmax())
        else:
            top = logits.topk(min(sampling.top_k or len(logits), len(logits)))
            weights = ((top.values - top.values[0]) / sampling.temperature).softmax(0)
            token = int(top.indices[torch.multinomial(weights, 1, generator=generator)])
        if token in stops:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
