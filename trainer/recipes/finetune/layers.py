"""Finds what of a pretrained model text never reaches, and which tokens' rows its pretraining never trained."""

import re
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer.recipes.kit import REFUSALS, evaluation_mode, real, shortened

# Of a row's length. SmolLM2's end of a turn lies 1% of it from another row, and 14% once it was taught to chat.
_ALIKE, _VANISHED = 0.06, 0.01
_ROWS_AT_ONCE = 8192


@dataclass
class Layers:
    """recipe.json keeps it. A stored run that has none puts LoRA on every linear layer, as peft understands that."""

    unused: list[str]
    """Names, with * for a number, of the linear layers and the whole parts that a pass over text does not call."""
    untrained_tokens: list[int] = field(default_factory=list)
    adapter: dict[str, Any] | None = None
    """peft's settings, of an adapter that was begun elsewhere."""

    @staticmethod
    def of(recipe: dict[str, Any]) -> "Layers | None":
        return Layers(**recipe["layers"]) if recipe.get("layers") else None

    def leaves_out(self, name: str) -> bool:
        return any(f"{_kind_of(name)}.".startswith(f"{unused}.") for unused in self.unused)


def _kind_of(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's, whose weight is transposed


def unused_layers(model: Any, tokenizer: Any) -> list[str]:
    """Such as a vision tower, or Mamba's dt_proj, whose weight is used without a call that an adapter could join."""
    called: set[str] = set()

    def note(name: str, *_: Any) -> None:
        if torch.is_grad_enabled():
            called.add(_kind_of(name))

    tokens = torch.tensor([[*range(3, 9), tokenizer.eos_token_id or 9]]) % model.get_input_embeddings().num_embeddings
    with ExitStack() as stack, suppress(*REFUSALS):
        for context in (evaluation_mode([model], model.device), torch.enable_grad(), shortened(model)):
            stack.enter_context(context)
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(note, name)))
        model(input_ids=tokens)
        tops = {*model.children(), *model.base_model.children()}
        parts = [
            name
            for name, module in model.named_modules()
            if (is_linear(module) or (module in tops and any(module.children())))
            and not any(f"{own}.".startswith(f"{_kind_of(name)}.") for own in called)
        ]
        return sorted({_kind_of(name) for name in parts if not name.startswith(tuple(f"{own}." for own in parts))})
    return []  # it takes no such input, so nothing is known


@torch.no_grad()
def untrained_among(tokens: Collection[int], model: Any) -> list[int]:
    """Those whose row in the embedding or the head is as good as zero or another's. No adapter tells them apart."""
    ids, found = torch.tensor(sorted(tokens), dtype=torch.int64), set[int]()
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    for weight in {id(layer.weight): layer.weight for layer in layers}.values() if len(ids) else ():
        table = real(weight)
        if not table.is_floating_point():
            continue
        rows, parts = table[ids].float(), table.split(_ROWS_AT_ONCE)
        distances = torch.cat([torch.cdist(rows, part.float()) for part in parts], 1)
        distances[torch.arange(len(ids)), ids] = torch.inf
        lengths, usual = rows.norm(dim=1), parts[0].float().norm(dim=1).median()
        found.update(ids[(distances.amin(1) < _ALIKE * lengths) | (lengths < _VANISHED * usual)].tolist())
    return sorted(found)
