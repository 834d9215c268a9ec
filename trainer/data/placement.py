"""A batch of any form, to the device. It arrives as the same kind of object that it is on a CPU."""

import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainer.devices.device import pins_memory

Change = Callable[[Any], Any]


def map_tensors(batch: Any, change: Change, move_whole: Change | None = None, above: tuple[int, ...] = ()) -> Any:
    """A copy with each tensor changed. `move_whole` is for the objects in it that have a `to` of their own."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, str | bytes | int | float | type) or id(batch) in above:
        return batch
    if move_whole and _moves_itself(batch):
        return move_whole(batch)
    inner = partial(map_tensors, change=change, move_whole=move_whole, above=(*above, id(batch)))
    if isinstance(batch, PackedSequence):  # its batch sizes belong on the CPU
        return PackedSequence(inner(batch.data), batch.batch_sizes, *map(inner, batch[2:]))
    if isinstance(batch, Mapping):
        return _with_items(batch, {key: inner(value) for key, value in batch.items()})
    if isinstance(batch, tuple | list):
        items = [inner(item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if not (attributes := _attributes(batch)):
        return batch
    changed = copy.copy(batch)
    for name, value in attributes.items():
        object.__setattr__(changed, name, inner(value))  # a dataclass may be frozen
    return changed


def _moves_itself(batch: Any) -> bool:
    """torch's and transformers' own containers are known, and taking them apart needs no wait for the device."""
    is_known = isinstance(batch, PackedSequence) or (
        isinstance(batch, UserDict) and type(batch).__module__.startswith("transformers.")
    )
    return callable(getattr(type(batch), "to", None)) and not is_known


def _with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return items
    if not isinstance(mapping, dict | UserDict):  # a shallow copy would share its store with the original
        mapping = copy.deepcopy(mapping)
    changed = copy.copy(mapping)
    for key, value in items.items():
        changed[key] = value
    return changed


def _attributes(batch: Any) -> dict[str, Any]:
    """Of a dataclass, or of any object that holds tensors. A tokenizer or a file in a batch is not looked into."""
    if is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in fields(batch) if hasattr(batch, field.name)}
    slots = {name: getattr(batch, name) for name in getattr(type(batch), "__slots__", ()) if hasattr(batch, name)}
    found = slots | dict(getattr(batch, "__dict__", {}))
    return found if not isinstance(batch, torch.nn.Module) and any(map(_holds_tensors, found.values())) else {}


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, dict | tuple | list):
        return any(isinstance(item, Tensor) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def pinned(batch: Any) -> Any:
    return map_tensors(batch, _pinned, lambda whole: _result(whole, getattr(whole, "pin_memory", lambda: None)()))


def _pinned(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    # Pinning copies the strides, and cannot write into those of an expanded tensor.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    pins = pins_memory(device)

    def move_whole(whole: Any) -> Any:
        options = {"non_blocking": True} if pins and _takes_non_blocking(type(whole).to) else {}
        return _result(whole, whole.to(device, **options))

    return map_tensors(batch, lambda t: (_pinned(t) if pins else t).to(device, non_blocking=pins), move_whole)


def _result(whole: Any, returned: Any) -> Any:
    """A method may also work in place."""
    return whole if returned is None else returned


@cache
def _takes_non_blocking(method: Any) -> bool:
    return inspect.isfunction(method) and "non_blocking" in inspect.signature(method).parameters
