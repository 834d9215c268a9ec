"""Nested state as JSON plus named tensors, so that nothing is ever pickled."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.devices.device import default_device
from trainer.errors import InputError
from trainer.private.tensors import sparse_parts

_UNSTORABLE = (torch.complex32, torch.complex128)


def encode(value: Any, path: str, tensors: dict[str, Tensor], holder: str = "a checkpoint") -> Any:
    """JSON for `value`. Its tensors go into `tensors`, under names that start with `path`."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", tensors, holder) for index, item in enumerate(items)]

    def stored(tensor: Tensor) -> str:
        if tensor.dtype in _UNSTORABLE:
            raise InputError(f"{path} is {tensor.dtype}, which {holder} cannot hold. Keep it as torch.view_as_real")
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
    if hasattr(value, "to_local"):
        raise InputError(
            f"{path} is a sharded tensor, which {holder} holds only as a part of a model. For a weight average, copy "
            "the model before accelerator.prepare, prepare the copy too, and name it in run.restore"
        )
    if isinstance(value, Tensor) and value.is_sparse:
        return {"$sparse": each([*sparse_parts(value), list(value.shape)])}
    if isinstance(value, Tensor) and value.layout == torch.strided:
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
    if isinstance(value, Counter):
        return {"$counter": each(map(list, value.items()))}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, f"{path}/{key}", tensors, holder) for key, item in value.items()}
        return {"$dict": each(map(list, value.items()))}
    raise InputError(
        f"{path} is a {type(value).__name__}, which {holder} cannot hold. Give only "
        "plain tensors, arrays, numbers, strings, and lists, tuples, sets and dicts of them"
    )


def decode(value: Any, tensor: Callable[[str], Tensor], on_host: bool = False) -> Any:
    inner = partial(decode, tensor=tensor, on_host=on_host)
    if isinstance(value, list):
        return [inner(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"$tensor": name}:
            return tensor(name)
        case {"$device_tensor": name} if on_host:
            return tensor(name)
        case {"$device_tensor": name}:
            return tensor(name).to(default_device())
        case {"$numpy": name}:
            return tensor(name).numpy()
        case {"$scalar": name}:
            return tensor(name).numpy()[()]
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case {"$tuple": items}:
            return tuple(inner(items))
        case {"$set": items}:
            return set(inner(items))
        case {"$deque": [items, most]}:
            return deque(inner(items), most)
        case {"$sparse": parts}:
            return torch.sparse_coo_tensor(*inner(parts), check_invariants=True)
        case {"$counter": pairs}:
            return Counter(dict(inner(pairs)))
        case {"$dict": pairs}:
            return dict(inner(pairs))
    return {key: inner(item) for key, item in value.items()}
