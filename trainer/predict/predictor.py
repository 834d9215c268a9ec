"""All that evaluation, prediction and serving ask of a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.lazy.deferred import real
from trainer.messages import quiet, say
from trainer.predict.sampling import Answer, NextLogits, Sampling, generate

Encoded = tuple[list[Any], tuple[Tensor, ...]]
"""What to call each input of a batch, and the module's arguments."""
PROMPTS_AT_ONCE = 16


class PromptTooLong(InputError):
    """It leaves the model no room for an answer."""


class Value(NamedTuple):
    name: str
    mean: float
    std: float


class Field(NamedTuple):
    """Of the served page's form."""

    name: str
    placeholder: str = ""
    choices: Sequence[str] = ()
    is_long: bool = False


class Form(NamedTuple):
    fields: list[Field]
    button: str = "Predict"
    note: str = ""


class Question(NamedTuple):
    """For exact match."""

    prompt: list[int]
    answer: str | None
    """As the data has it; None if the context cut it short."""
    start: str | None = None
    """For a line of plain text: its part before the answer, which the pattern needs to find that again."""


class Questions(NamedTuple):
    by_set: Mapping[str, Iterable[Question]]
    has_text: bool = True
    """Whether the same data also gives a loss."""


class Predictor(ABC):
    config: Any
    model: nn.Module
    """What trains. The saved weights have its names."""
    module: nn.Module
    """The model with all arithmetic around it."""
    classes: list[str] | None = None
    is_multi_label = False
    """An input may have any number of the classes."""
    value: Value | None = None
    """If it predicts a number."""
    levels: Sequence[float] | None = None
    """The values of black and white in its images of more than 8 bits."""
    generates = converses = continues = takes_images = False
    """`converses`: a prompt is a user's message or a conversation. `continues`: the output is shown behind it."""

    @abstractmethod
    def predict(self, inputs: Sequence[Any], config: Any, sampling: Sampling) -> Iterator[dict[str, Any]]:
        """The config says how to read files."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all but the weights."""

    @abstractmethod
    def raw_outputs(self, inputs: Sequence[Any]) -> Tensor:
        """Logits; for a number, its distance from the mean in standard deviations. An export must give the same."""

    @abstractmethod
    def from_a_request(self, given: Any) -> Any:
        """An input for `predict`, from a served request. It must never be taken for the name of a file."""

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

    def form(self) -> Form:
        """Its values go to `predict` as one dict. A model that takes images has none."""
        raise NotImplementedError

    def as_one_batch(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        with quiet():
            batches = [arguments for _, arguments in self.encode(inputs, self.config)]
        return tuple(map(torch.cat, zip(*batches, strict=True)))

    @torch.no_grad()
    def raw_outputs(self, inputs: Sequence[Any]) -> Tensor:
        return real(self.module(*self.as_one_batch(inputs))).float()

    def predict(self, inputs: Sequence[Any], config: Any, sampling: Sampling) -> Iterator[dict[str, Any]]:
        for names, arguments in self.encode(inputs, config):
            found = self.decode(self.module(*(argument.to(self.device) for argument in arguments)))
            yield from ({"input": name} | row for name, row in zip(names, found, strict=True))


class Generating(Predictor):
    generates = True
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

    @abstractmethod
    def questions(self, matching: Any, config: Any, is_own: bool, open_sets: Callable[[Any], Any]) -> Questions:
        """Of the run's own validation data, or of other data. `open_sets(config)` gives it as the task has it."""

    def from_a_request(self, given: Any) -> Any:
        if not self.converses and not isinstance(given, str):
            raise InputError("an input must be a text to continue")
        return given

    def remark_on(self, prompt: list[int]) -> str:
        """What its author should know of how it was read."""
        return ""

    def trial_prompts(self, inputs: Sequence[Any]) -> list[list[int]]:
        return [self.prompt(text)[: self.config.context] for text in inputs]

    def raw_outputs(self, inputs: Sequence[Any]) -> Tensor:
        return logits_of(self.module, self.trial_prompts(inputs))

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
                if remark := self.remark_on(answer.prompt):
                    say(remark)
                yield {"input": given, "output": self.text(answer.tokens)}


@torch.no_grad()
def logits_of(model: Any, prompts: list[list[int]]) -> Tensor:
    """One pass, since it reads every weight. Padding is on the right, where no real token sees it."""
    width = max(map(len, prompts))
    output = model(torch.tensor([prompt + prompt[:1] * (width - len(prompt)) for prompt in prompts]))
    logits = real(getattr(output, "logits", output)).float()
    return torch.cat([own[: len(prompt)] for own, prompt in zip(logits, prompts, strict=True)])
