"""Finds the weights that a DPO run started from, also when it is resumed or evaluated."""

import re
from pathlib import Path
from typing import Any

from torch import nn

from trainer import InputError
from trainer.recipes.kit import (
    Ranks,
    Stored,
    TensorFile,
    deferred,
    in_memory,
    location,
    refuse_other_names,
    weights_at,
    write_tensors,
)

_FIRST_ADAPTER = Path("reference", "adapter.safetensors")


def origin_of(init_from: Path | None) -> str | None:
    """--init-from, as it can be found from any directory."""
    if init_from is None:
        return None
    return str(found.resolve() if isinstance(found := location(init_from), Path) else found)


def adapter_at(origin: str) -> dict[str, Any]:
    weights = weights_at(location(origin), Ranks(alone=True))
    return in_memory(
        {name: value for name, value in weights.items() if re.search(r"\.(lora_|trainable_tokens_delta)", name)}
    )


def save_adapter(adapter: dict[str, Any], assets: Path) -> None:
    """It is small, and with it the run no longer needs the one that it started from."""
    if adapter:
        (assets / _FIRST_ADAPTER).parent.mkdir()
        write_tensors(adapter, assets / _FIRST_ADAPTER, {})


def saved_adapter(assets: Path) -> dict[str, Any]:
    return in_memory(TensorFile(path).tensors()) if (path := assets / _FIRST_ADAPTER).exists() else {}


def load_into(reference: nn.Module, origin: str) -> None:
    try:
        weights = weights_at(location(origin), Ranks(alone=True))
    except InputError as error:
        raise InputError(f"this run's reference is the model that it started from, and {error}") from error
    ours = reference.state_dict()
    refuse_other_names(ours, weights, origin)
    for name, value in weights.items():
        if value.shape != ours[name].shape:
            raise InputError(f"{origin} is of another model: {name} has another shape. Give the --model that it had")
        deferred.assign(ours[name], Stored.of(value))
