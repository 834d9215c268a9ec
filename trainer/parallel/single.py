"""One process, which holds the whole model."""

from typing import Any

from torch import nn

from trainer.parallel.strategy import Strategy


class Single(Strategy):
    def prepare(self, given: nn.Module, optimizers: list[Any]) -> list[Any]:
        self.attach(self.accelerator.prepare_model(given))
        return []

    def describe(self) -> str:
        return "single"
