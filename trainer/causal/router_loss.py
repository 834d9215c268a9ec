"""The loss that keeps a mixture's experts evenly used, where the model's config turns it on.

The model would take it over a whole micro-batch, padding and packing included, so the split of a batch would change
the run. Here each row has its own, as if it had gone through the model alone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import InputError


def is_on(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


@dataclass
class RouterLoss:
    balance: Callable[..., Tensor]
    """The model's own function."""
    experts: int
    chosen: int
    coefficient: float

    @staticmethod
    def of(model: Any) -> "RouterLoss | None":
        """None if the model's own loss has no such term. `model_trial` holds the result against that loss."""
        settings = model.config.get_text_config()
        if getattr(settings, "z_loss_coefficient", 0):
            raise unknown_term(model, "z_loss_coefficient to 0")

        def named(*names: str) -> Any:
            return next((getattr(own, name) for own in (model, settings) for name in names if hasattr(own, name)), None)

        balance = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        if not is_on(model) or balance is None:
            return None
        coefficient = named("router_aux_loss_coef", "aux_loss_coef") or 0.0
        return RouterLoss(balance, named("num_experts", "num_local_experts"), named("num_experts_per_tok"), coefficient)

    def by_row(self, logits: list[Tensor], spans: Tensor) -> Tensor:
        """`logits` has each layer's, for all tokens; `spans` has where each row starts and stops among those."""
        rows = (tuple(layer.flatten(0, -2)[start:stop] for layer in logits) for start, stop in spans.tolist())
        return self.coefficient * torch.stack([self.balance(row, self.experts, self.chosen).float() for row in rows])


def unknown_term(model: Any, setting: str) -> InputError:
    return InputError(
        f"the own loss of {model.name_or_path} has an auxiliary term that cannot be taken row by row. To train without "
        f"it, set {setting} in its config.json"
    )


@contextmanager
def taking_router_logits(model: Any, taken: list[Tensor]) -> Iterator[None]:
    """On their way out of the decoder, so that the model has none to make its own term from."""

    def ask(_: nn.Module, args: Any, options: dict[str, Any]) -> Any:
        return args, options | {"output_router_logits": True}

    def take(_: nn.Module, _inputs: Any, output: Any) -> None:
        taken[:], output.router_logits = output.router_logits, None

    with (
        model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
        model.base_model.register_forward_hook(take),
    ):
        yield
