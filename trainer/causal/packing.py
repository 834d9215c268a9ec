"""A causal model's loss with no work spent on padding, and no logits but a chunk of those of the targets.

A micro-batch's examples are laid end to end, and attention keeps them from seeing each other. `model_trial.py` finds
out how much of this a model allows.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.causal.router_loss import RouterLoss, taking_router_logits
from trainer.devices.device import default_device
from trainer.scoped import replaced, setting
from trainer.speed.attention import PackedRows, has_varlen
from trainer.speed.head import linear_cross_entropy
from trainer.training.wrappers import plain_layer, unadapted


class Example(NamedTuple):
    tokens: np.ndarray
    learnt: np.ndarray
    """Whether each token is a target. The first never is, since nothing comes before it."""


@dataclass
class CausalBatches:
    """The collate and the loss, which must agree on the layout."""

    packed: bool
    context: int
    after_the_head: dict[str, Any] | None = None
    """The `scale` and `cap` of the logits. None if the model does more to them, or its head is no plain layer."""
    uses_varlen: bool = False
    router: RouterLoss | None = None

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        # The last token is only ever a target, but a router's loss counts it.
        fed = slice(None if self.router else -1)
        lengths = np.array([len(example.tokens[fed]) for example in examples])
        real = np.arange(lengths.max()) < lengths[:, None]
        inputs = np.concatenate([example.tokens[fed] for example in examples]).astype(np.int64)
        targets = np.concatenate([example.tokens[1:][example.learnt[1:]] for example in examples]).astype(np.int64)
        learnt = np.concatenate([np.append(example.learnt[1:], False)[fed] for example in examples])
        grid, cells = np.zeros(real.shape, np.int64), np.flatnonzero(real)
        grid[real] = np.arange(len(inputs))
        batch = {"targets": targets, "owners": np.nonzero(real)[0][learnt]}
        if self.packed:
            positions = np.ascontiguousarray(np.nonzero(real)[1])
            batch |= {"inputs": inputs[None], "positions": positions[None], "grid": grid, "cells": cells}
            batch |= {"at": np.flatnonzero(learnt), "bounds": np.cumsum([0, *lengths], dtype=np.int32)}
        else:
            batch |= {"inputs": inputs[grid], "real": real.astype(np.int64), "at": cells[learnt]}
        if self.router:
            starts = grid[:, 0] if self.packed else np.arange(len(real)) * real.shape[1]
            batch["spans"] = np.stack([starts, starts + lengths], 1)
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        loss, by_row = self.with_router_losses(model, batch, "sum")
        if by_row is None:
            return {"loss": loss}
        router_loss = by_row.index_select(0, batch["owners"]).sum()  # a row weighs as much as it has targets
        return {"loss": loss + router_loss, "router_loss": router_loss.detach()}

    def with_router_losses(
        self, model: nn.Module, batch: dict[str, Tensor], reduction: Literal["sum", "none"]
    ) -> tuple[Tensor, Tensor | None]:
        """The cross-entropy, and each row's router loss if the model has one."""
        if self.router is None:
            return self.losses(model, batch, reduction), None
        with taking_router_logits(unadapted(_inside_wrappers(model)), logits := list[Tensor]()):
            losses = self.losses(model, batch, reduction)
        return losses, self.router.by_row(logits, batch["spans"])

    def losses(self, model: nn.Module, batch: dict[str, Tensor], reduction: Literal["sum", "none"]) -> Tensor:
        """The cross-entropy of the targets."""
        if self.after_the_head is None:
            return F.cross_entropy(self.logits(model, batch).float(), batch["targets"], reduction=reduction)
        with _loss_in_place_of_logits(_inside_wrappers(model), batch, {"reduction": reduction, **self.after_the_head}):
            losses = self._forward(model, batch).flatten()
        return losses.sum() if reduction == "sum" else losses

    def logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        """One row for each target."""
        logits = self._forward(model, batch).flatten(0, 1)
        return logits if len(logits) == len(batch["at"]) else logits.index_select(0, batch["at"])

    def _forward(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        options: dict[str, Any] = {"input_ids": batch["inputs"], "use_cache": False}
        if self.router:
            options["output_router_logits"] = False
        if self.packed:
            # A mask of four dimensions is passed through as it is, so none is built for the whole length.
            unused = batch["inputs"].new_ones((1, 1, 1, 1), dtype=torch.bool)
            rows = PackedRows(
                batch["grid"], batch["cells"], batch["bounds"] if self.uses_varlen else None, self.context
            )
            options |= {"position_ids": batch["positions"], "attention_mask": unused, "packing": rows}
        else:
            options["attention_mask"] = batch["real"]

        def of_the_targets(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, batch["at"])[None]

        with ExitStack() as stack:
            if (head := _inside_wrappers(model).get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(of_the_targets))
            return model(**options).logits

    def suits_varlen(self, precision: str | None) -> bool:
        return (
            self.packed
            and precision in ("bf16", "fp16")
            and default_device().type not in ("cpu", "mps")
            and has_varlen()
        )

    def with_varlen(self) -> Any:
        return setting(self, "uses_varlen", True)


def _inside_wrappers(model: nn.Module) -> Any:
    """Those of DDP and DeepSpeed."""
    return dict(model.named_children()).get("module", model)


@contextmanager
def _loss_in_place_of_logits(model: Any, batch: dict[str, Tensor], options: dict[str, Any]) -> Iterator[None]:
    """A sharded head is whole only inside its own forward, and every strategy follows the outputs to its backward.

    So the head returns the loss, and so does the model. What lies between, such as a cap, gets a copy to work on.
    """
    head, kept = model.get_output_embeddings(), []

    def forward(hidden: Tensor) -> Tensor:
        bias = plain_layer(head).bias
        return linear_cross_entropy(hidden[0], head.weight, batch["targets"], bias, **options).view(1, -1, 1)

    def keep(_head: nn.Module, _inputs: Any, losses: Tensor) -> Tensor:
        kept.append(losses)
        return losses.detach().clone()

    def give_back(_model: nn.Module, _inputs: Any, output: Any) -> None:
        output.logits = kept.pop()

    with (
        replaced(head, "forward", forward),
        head.register_forward_hook(keep),
        model.register_forward_hook(give_back, prepend=True),
    ):
        yield


def count_targets(batch: dict[str, Tensor]) -> int:
    return len(batch["targets"])
