"""What a user's functions keep in ordinary Python, such as a count of their calls. No checkpoint holds it."""

import ast
import copy
import itertools
import random
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from trainer.training.reach import cells_of, globals_of, is_own, referents, within_reach

# Anything larger is taken for data.
_MOST_ITEMS, _MOST_BYTES = 10_000, 2**20
_SCALARS = (bool, int, float, str, type(None))
_ITERATORS: tuple[type, ...] = (type(iter(range(0))), type(iter([])), type(iter(())))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class _Place(Protocol):
    def read(self) -> Any: ...

    def holds(self, value: Any) -> bool: ...

    def write(self, value: Any) -> None: ...

    def detached(self, value: Any) -> Any:
        return _detached(value)


def _detached(value: Any) -> Any:
    """An iterator or a generator of random numbers cannot be wound back, so a pass gets a copy."""
    if isinstance(value, itertools.count):
        return itertools.count(*ast.literal_eval(f"[{repr(value)[6:-1]}]"))  # Python 3.14 cannot copy one
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if type(value) in _GENERATORS:
        return copy.deepcopy(value)
    return copy.copy(value) if type(value) in _ITERATORS else value


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _SCALARS and one == other)


@dataclass
class _Attribute(_Place):
    """Of a closure's cell or of a class."""

    owner: Any
    name: str

    def read(self) -> Any:
        return getattr(self.owner, self.name, None)

    def holds(self, value: Any) -> bool:
        return _is_same(self.read(), value)

    def write(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


class _Entry(_Attribute):
    """Of a dict that also holds what is not ours to put back: a function's globals, or a module's attributes."""

    def read(self) -> Any:
        return self.owner.get(self.name)

    def write(self, value: Any) -> None:
        self.owner[self.name] = value


@dataclass
class _Container(_Place):
    items: Any

    def read(self) -> Any:
        return list(self.items.items() if isinstance(self.items, dict) else zip(self.items))

    def holds(self, value: Any) -> bool:
        now, flat = self.read(), itertools.chain.from_iterable
        return len(now) == len(value) and all(map(_is_same, flat(now), flat(value)))

    def detached(self, value: Any) -> Any:
        return [tuple(map(_detached, entry)) for entry in value]

    def write(self, value: Any) -> None:
        self.items.clear()
        if isinstance(self.items, dict):
            for key, item in value:
                self.items[key] = item
        else:
            (self.items.update if isinstance(self.items, set) else self.items.extend)(item for (item,) in value)


@dataclass
class _Array(_Place):
    array: Any

    def read(self) -> Any:
        return self.array.clone() if isinstance(self.array, Tensor) else self.array.copy()

    def holds(self, value: Any) -> bool:
        if value.shape != self.array.shape or getattr(value, "device", 0) != getattr(self.array, "device", 0):
            return True  # it has been made anew, and cannot be put back
        return bool(((self.array == value) | (value != value)).all())

    def write(self, value: Any) -> None:
        (self.array.data if isinstance(self.array, Tensor) else self.array)[...] = value


class PlainState:
    """It knows the values that it has found at first."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self._places = [place for thing in within_reach(roots, _own_referents) for place in _places_in(thing)]
        self._found = [place.read() for place in self._places]
        self._first = self._detached(self._found)

    def has_changed(self) -> bool:
        return not all(place.holds(value) for place, value in zip(self._places, self._first, strict=True))

    @contextmanager
    def put_back(self, as_at_first: bool = False) -> Iterator[None]:
        before = [place.read() for place in self._places]
        grown = PlainState(self._roots if self.has_changed() else [])  # it may hold new lists by now
        try:
            self._write(self._detached(self._first if as_at_first else before))
            yield
        finally:
            self._write(before)
            grown._write(grown._found)

    def _detached(self, values: list[Any]) -> list[Any]:
        return [place.detached(value) for place, value in zip(self._places, values, strict=True)]

    def _write(self, values: list[Any]) -> None:
        for place, value in zip(self._places, values, strict=True):
            if not place.holds(value):
                place.write(value)


def _is_own_object(thing: Any) -> bool:
    return isinstance(thing, SimpleNamespace | Namespace) or (is_own(type(thing)) and hasattr(thing, "__dict__"))


def _public(attributes: Any) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("__")}


def _module_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


def _own_referents(thing: Any) -> Iterable[Any]:
    """A library's objects are not looked into, since its threads may be at work in them."""
    if isinstance(thing, nn.Module):
        own = [type(thing), *_module_attributes(thing).values()] if is_own(type(thing)) else []
        return [*own, *thing.children()]
    if isinstance(thing, type):
        return [*_public(vars(thing)).values(), vars(thing).get("__call__")] if is_own(thing) else ()
    if isinstance(thing, FunctionType):
        return [*referents(thing), vars(thing)] if is_own(thing) else [vars(thing).get("__wrapped__")]
    if isinstance(thing, partial | MethodType | dict | list | tuple):
        return referents(thing)
    return [vars(thing), type(thing)] if _is_own_object(thing) else ()


def _places_in(thing: Any) -> Iterator[_Place]:
    if isinstance(thing, nn.Module):
        scalars = (name for name, value in _module_attributes(thing).items() if type(value) in _SCALARS[:-1])
        yield from (_Entry(vars(thing), name) for name in scalars if is_own(type(thing)) or name[0] != "_")
    elif isinstance(thing, type) and is_own(thing):
        yield from (_Attribute(thing, name) for name, value in _public(vars(thing)).items() if type(value) in _SCALARS)
    elif isinstance(thing, FunctionType) and is_own(thing):
        yield from (_Attribute(cell, "cell_contents") for cell in cells_of(thing))
        yield from (_Entry(namespace, name) for namespace, name in globals_of(thing))
    elif isinstance(thing, dict | list | set | deque) and len(thing) <= _MOST_ITEMS:
        yield _Container(thing)
    elif _is_small_array(thing):
        yield _Array(thing)


def _is_small_array(thing: Any) -> bool:
    if type(thing) is np.ndarray:
        return thing.dtype.kind in "biuf" and thing.nbytes <= _MOST_BYTES
    is_plain = type(thing) is Tensor and thing.layout == torch.strided and not (thing.is_meta or thing.is_nested)
    return is_plain and not thing.requires_grad and thing.nbytes <= _MOST_BYTES
