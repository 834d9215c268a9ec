"""Direct preference optimisation: the loss, and the model that the run started from as its reference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.finetune.examples import Pair
from trainer.recipes.finetune.experts import wrappers_of
from trainer.recipes.kit import CausalBatches, replaced


@dataclass
class AdapterReference:
    """The LoRA model itself with its adapter off, so that no second model is held."""

    model: nn.Module
    first_adapter: dict[str, Tensor] = field(default_factory=dict)
    """That of --init-from, which then stands in the place of the one that trains."""

    def __post_init__(self) -> None:
        settings = getattr(self.model, "peft_config", {}).get("default")
        if settings and (settings.use_dora or settings.modules_to_save or settings.bias != "none"):
            raise InputError(
                "the reference is the model with its adapter switched off, which DoRA and modules that are trained "
                "whole do not allow. Use plain LoRA, on top of `trainer export --merge` if they were trained earlier"
            )

    @contextmanager
    def in_place(self, device: torch.device) -> Iterator[None]:
        """Not by peft's own switch, which also freezes the adapter. DDP, FSDP and DeepSpeed would act on that."""
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled model might not notice
            first = self.first_adapter
            first.update({name: weight.to(device) for name, weight in first.items()})
            rows = {
                id(self.model.get_submodule(n.removesuffix(".default"))): first[n] for n in first if ".lora_" not in n
            }
            for name, layer in self.model.named_modules():
                for change in self._changes_to(layer, name, rows):
                    stack.enter_context(replaced(*change))
            yield

    def _changes_to(self, layer: Any, name: str, rows: dict[int, Tensor]) -> Iterator[tuple[Any, str, Any]]:
        """Each weight's own module stays as it is, since FSDP looks at it in the first forward pass."""
        if own_rows := vars(layer).get("token_indices") and layer.trainable_tokens_delta:
            first_rows = rows.get(id(own_rows), layer.trainable_tokens_original["default"])
            yield layer, "trainable_tokens_delta", _StandIn(own_rows, first_rows)
        elif hasattr(layer, "lora_A") and not self.first_adapter:
            yield layer, "scaling", {"default": 0.0}
        elif hasattr(layer, "lora_A"):
            for part in ("lora_A", "lora_B"):
                weight = self.first_adapter[f"{name}.{part}.default.weight"]
                if wrappers_of(layer):  # it reads the weight, and never calls the layer
                    yield layer, part, {"default": _StandIn(getattr(layer, part)["default"], weight)}
                else:
                    yield getattr(layer, part)["default"], "forward", partial(_product, weight)


class _StandIn:
    """For a module with one weight. That is still looked up, since ZeRO-3 expects every pass to fetch the same."""

    def __init__(self, own: Any, other: Tensor) -> None:
        self._own, self._other = own, other

    @property
    def weight(self) -> Tensor:
        assert self._own.weight is not None
        return self._other

    def __getitem__(self, name: str) -> Tensor:
        assert self._own[name] is not None
        return self._other

    def __contains__(self, name: str) -> bool:
        return name in self._own


def _product(weight: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype))


@dataclass
class PreferenceBatches:
    """The collate and the loss. A batch has all chosen sequences, and then all rejected ones."""

    causal: CausalBatches
    reference: AdapterReference | nn.Module
    beta: float

    @property
    def packed(self) -> bool:
        return self.causal.packed

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        before = of_the_reference(self.causal, self.reference, model, batch)
        # Token by token, since the sums over long answers are large and nearly equal.
        losses, router_losses = self.causal.with_router_losses(model, batch, "none")
        gains = -losses - before
        rewards = self.beta * torch.where(batch["owners"] == batch["sequences"][:, None], gains, 0).sum(1)
        chosen, rejected = rewards.chunk(2)
        margins = chosen - rejected
        sums = {"loss": -F.logsigmoid(margins).sum()}
        if router_losses is not None:  # for a pair, the mean of its two rows'
            sums = {"loss": sums["loss"] + router_losses.sum() / 2, "router_loss": router_losses.detach().sum() / 2}
        return sums | {
            "reward_accuracy": (margins > 0).sum(),
            "reward_margin": margins.sum(),
            "chosen_reward": chosen.sum(),
        }


def of_the_reference(
    causal: CausalBatches, reference: AdapterReference | nn.Module, model: nn.Module, batch: dict[str, Any]
) -> Tensor:
    """Each target's log-probability."""
    with torch.no_grad():
        if isinstance(reference, nn.Module):
            return -causal.losses(reference, batch, "none")
        with reference.in_place(batch["inputs"].device):
            return -causal.losses(model, batch, "none")


def collate_pairs(causal: CausalBatches, pairs: list[Pair]) -> dict[str, Tensor]:
    sequences = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    return causal.collate(sequences) | {"sequences": torch.arange(len(sequences))}


def without_dropout(model: nn.Module) -> None:
    """It would make the model differ from its reference before it has learnt anything. --lora-dropout stays."""
    own = [module for name, module in model.named_modules() if "lora_dropout" not in name and module is not model]
    for module in own if any(map(_drops, own)) else ():
        module.training = False


def _drops(module: nn.Module) -> bool:
    """Attention often keeps its rate as a plain number."""
    rates = (value for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
    return bool(module.p) if isinstance(module, nn.Dropout) else any(rates)
