"""What training, evaluation, prediction and export share of a recipe: encode, a plain module, decode."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer.recipes.sampling import Sampling

Encoded = tuple[list[Any], tuple[Tensor, ...]]
"""What to call each input of a batch, and the module's arguments."""


class Predictor(ABC):
    model: nn.Module
    """What trains. The saved weights have its names."""
    module: nn.Module
    """The model with all arithmetic around it, from the tensors of `encode` to the one of `decode`."""
    classes: list[str] | None = None

    @abstractmethod
    def encode(self, inputs: Sequence[Any], config: Any) -> Iterator[Encoded]:
        """The config says how to read files."""

    @abstractmethod
    def decode(self, output: Tensor) -> list[dict[str, Any]]: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all but the weights."""

    def arguments(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """The module's arguments in a batch of the recipe's task."""
        return (batch["inputs"],)

    def compute(self, arguments: Sequence[Tensor], sampling: Sampling) -> Tensor:
        return self.module(*arguments)

    def predict(self, inputs: Sequence[Any], config: Any, sampling: Sampling) -> Iterator[dict[str, Any]]:
        device = next(self.model.parameters()).device
        for names, arguments in self.encode(inputs, config):
            found = self.decode(self.compute([argument.to(device) for argument in arguments], sampling))
            yield from ({"input": name} | row for name, row in zip(names, found, strict=True))
