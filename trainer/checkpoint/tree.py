"""Nested state as JSON plus named tensors, so that nothing is ever pickled."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import InputError


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its tensors go into `tensors`, under names that start with `path`."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(items)]

    def stored(tensor: Tensor) -> str:
        name = path
        while name in tensors:
            name += "'"
        tensors[name] = tensor.detach()
        return name

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "$numpy" if isinstance(value, np.ndarray) else "$scalar"
        return {kind: stored(torch.from_numpy(np.array(value)))}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, Tensor) and not hasattr(value, "to_local"):
        return {"$tensor" if value.is_cpu else "$device_tensor": stored(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"$tuple": each(value)}
    if isinstance(value, set):
        return {"$set": each(value)}
    if isinstance(value, deque):
        return {"$deque": [each(value), value.maxlen]}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
        return {"$dict": each(map(list, value.items()))}
    raise InputError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Let state_dict() return only "
        "plain tensors, arrays, numbers, strings, and lists, tuples, sets and dicts of them"
    )


def decode(value: Any, tensor: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"$tensor": name}:
            return tensor(name)
        case {"$device_tensor": name}:
            return tensor(name).to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        case {"$numpy": name}:
            return tensor(name).numpy()
        case {"$scalar": name}:
            return tensor(name).numpy()[()]
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case {"$tuple": items}:
            return tuple(decode(items, tensor))
        case {"$set": items}:
            return set(decode(items, tensor))
        case {"$deque": [items, most]}:
            return deque(decode(items, tensor), most)
        case {"$dict": pairs}:
            return dict(decode(pairs, tensor))
    return {key: decode(item, tensor) for key, item in value.items()}
