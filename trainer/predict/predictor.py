"""What training, evaluation, prediction, export and serving share of a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.predict.sampling import Answer, NextLogits, Sampling, generate

Encoded = tuple[list[Any], tuple[Tensor, ...]]
"""What to call each input of a batch, and the module's arguments."""
PROMPTS_AT_ONCE = 16


class Predictor(ABC):
    config: Any
    model: nn.Module
    """What trains. The saved weights have its names."""
    module: nn.Module
    """The model with all arithmetic around it."""
    classes: list[str] | None = None

    @abstractmethod
    def predict(self, inputs: Sequence[Any], config: Any, sampling: Sampling) -> Iterator[dict[str, Any]]:
        """The config says how to read files."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all but the weights."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device


class OnePass(Predictor):
    """Encode, a plain module, decode."""

    @abstractmethod
    def encode(self, inputs: Sequence[Any], config: Any) -> Iterator[Encoded]: ...

    @abstractmethod
    def decode(self, output: Tensor) -> list[dict[str, Any]]: ...

    @abstractmethod
    def arguments(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """The module's arguments in a batch of the recipe's task."""

    def predict(self, inputs: Sequence[Any], config: Any, sampling: Sampling) -> Iterator[dict[str, Any]]:
        for names, arguments in self.encode(inputs, config):
            found = self.decode(self.module(*(argument.to(self.device) for argument in arguments)))
            yield from ({"input": name} | row for name, row in zip(names, found, strict=True))


class Generating(Predictor):
    converses = False
    """Whether a prompt is a user's message or a conversation, and not a text to continue."""
    longest = 1 << 30
    """The most tokens of a prompt and its answer."""

    @abstractmethod
    def prompt(self, given: Any) -> list[int]: ...

    @abstractmethod
    def text(self, tokens: list[int]) -> str: ...

    @abstractmethod
    def next_logits(self, model: nn.Module, device: torch.device) -> NextLogits:
        """For one batch of prompts. It keeps their keys and values."""

    @property
    @abstractmethod
    def stops(self) -> Collection[int]: ...

    def start(
        self, prompts: Sequence[list[int]], sampling: Sampling, model: Any = None, device: torch.device | None = None
    ) -> tuple[list[Answer], Iterator[None]]:
        """Empty answers, and the steps that fill them. Training passes the model as the launch has wrapped it."""
        answers = [Answer(prompt, [], min(sampling.max_tokens, self.longest - len(prompt))) for prompt in prompts]
        next_logits = self.next_logits(self.module if model is None else model, device or self.device)
        return answers, generate(next_logits, answers, self.stops, sampling)

    def answers(self, prompts: Sequence[list[int]], sampling: Sampling, *model_and_device: Any) -> list[Answer]:
        answers, steps = self.start(prompts, sampling, *model_and_device)
        for _ in steps:
            pass
        return answers

    def predict(self, inputs: Sequence[Any], config: Any, sampling: Sampling) -> Iterator[dict[str, Any]]:
        for first in range(0, len(inputs), PROMPTS_AT_ONCE):
            batch = inputs[first : first + PROMPTS_AT_ONCE]
            for given, answer in zip(batch, self.answers(list(map(self.prompt, batch)), sampling), strict=True):
                yield {"input": given, "output": self.text(answer.tokens)}
