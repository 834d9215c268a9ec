"""A short digest of any value's content, and its size."""

import os
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from PIL.Image import Image

_DEEPEST_OBJECT, _SAMPLED_BYTES = 3, 1 << 20


def digest(values: Iterable[Any], with_objects: bool = False) -> str:
    """Of numbers, texts, arrays, images and their containers; `with_objects`, also of files and any object."""
    hasher = xxhash.xxh3_64()
    for value in values:
        _feed(hasher, value, _DEEPEST_OBJECT * with_objects)
    return hasher.hexdigest()


def _feed(hasher: Any, value: Any, depth: int) -> None:
    if type(value) in (str, int):  # the usual cells, which the tests below are slow for
        hasher.update(f"{value}\0".encode(errors="surrogatepass"))
        return
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, Image) or (isinstance(value, np.ndarray) and value.dtype != object):
        hasher.update(np.asarray(value).tobytes())
    elif isinstance(value, bytes):
        hasher.update(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            if key != "__where__" and not (key == "path" and "bytes" in value):  # these tell where, not what
                _feed(hasher, (key, value[key]), depth)
    elif isinstance(value, list | tuple | np.ndarray):
        if isinstance(value, list) and all(type(item) in (int, float) for item in value):
            hasher.update(repr(value).encode())
        else:
            for item in value:
                _feed(hasher, item, depth)
    elif value is None or isinstance(value, str | int | float | np.generic):
        hasher.update(str(value).encode(errors="surrogatepass"))
    elif depth:
        _feed(hasher, _content_of(value), depth - 1)
    hasher.update(b"\0")


def _content_of(value: Any) -> Any:
    if isinstance(value, os.PathLike):  # which may have moved
        try:
            with open(value, "rb") as file:
                return os.path.getsize(value), file.read(_SAMPLED_BYTES)
        except OSError:
            return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(digest([item], with_objects=True) for item in value)
    if isinstance(value, Enum | type | ModuleType | FunctionType):
        return getattr(value, "__name__", None) or str(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    attributes = getattr(value, "__dict__", {}) | {
        name: getattr(value, name, None) for name in slots if name[:2] != "__"
    }
    return attributes or re.sub(r" at 0x\w+", "", repr(value))


def size_of(value: Any) -> int:
    """Roughly the bytes that a row holds. It depends on the content alone, since windows are cut by it."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if isinstance(value, dict):
        total = 0
        for key, item in value.items():  # a stream does this for every row, so the usual cells take no call
            if key != "__where__":
                total += len(item) if (kind := type(item)) is str else 8 if kind is int else size_of(item)
        return total
    if kind is list and value and type(value[0]) in (int, float) and type(value[-1]) in (int, float):
        return 32 * len(value)
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if isinstance(value, Image):
        return value.width * value.height * 4
    return getattr(value, "nbytes", 8)
