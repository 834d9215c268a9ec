"""Generating text for a batch of prompts, one token at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.errors import InputError


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.8
    top_k: int | None = None
    seed: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        rules = {
            "--max-tokens must be at least 1": self.max_tokens >= 1,
            "--temperature must be at least 0": self.temperature >= 0,
            "--top-k must be at least 1": self.top_k is None or self.top_k >= 1,
            "--top-p must be between 0 and 1": 0 <= self.top_p <= 1,
            "--seed must fit into 64 bits": -(1 << 63) <= self.seed < 1 << 64,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError(", and ".join(broken))


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    room: int
    """The most tokens that it may have."""
    has_stopped: bool = False
    """At a stop token, which is not among its tokens."""

    @property
    def is_open(self) -> bool:
        return not self.has_stopped and len(self.tokens) < self.room


NextLogits = Callable[[dict[int, list[int]]], Tensor]
"""From the open sequences by their numbers to a row of logits each. Each is one token longer at every call."""


def generate(
    next_logits: NextLogits, answers: Sequence[Answer], stops: Collection[int], sampling: Sampling
) -> Iterator[None]:
    """Add a token to each open answer, and yield, until none is open.

    Each draws from a generator of its own on the CPU, so neither the device nor the batch changes the draws.
    """
    generators = [torch.Generator().manual_seed(sampling.seed) for _ in answers]
    while sequences := {at: answer.prompt + answer.tokens for at, answer in enumerate(answers) if answer.is_open}:
        with torch.no_grad():
            logits = next_logits(sequences).float().cpu().nan_to_num()
        for at, own in zip(sequences, logits, strict=True):
            if (token := _drawn(own, sampling, generators[at])) in stops:
                answers[at].has_stopped = True
            else:
                answers[at].tokens.append(token)
        yield


def _drawn(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature < 1e-30:  # 0, or too small to divide by
        return int(logits.argmax())
    top = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    weights = ((top.values - top.values[0]) / sampling.temperature).softmax(0)
    if sampling.top_p < 1:
        weights[1:] *= weights.cumsum(0)[:-1] < sampling.top_p
    return int(top.indices[torch.multinomial(weights, 1, generator=generator)])
