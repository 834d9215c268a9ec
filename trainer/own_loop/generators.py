"""The random generators that a loader's code may draw from."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from trainer.training.reach import is_own, referents, within_reach

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GLOBAL = (random, np.random, torch.default_generator)
States = list[Any]


class Generators:
    """Python's, NumPy's and torch's global ones on the CPU, and those that these objects hold or their code names."""

    def __init__(self, *holders: Any) -> None:
        self._all = [
            *_GLOBAL,
            *(thing for thing in within_reach(holders, _referents) if type(thing) in GENERATOR_TYPES),
        ]

    def get(self) -> States:
        return [state_of(generator) for generator in self._all]

    def set(self, states: States) -> None:
        """Another launch may have other generators, since Accelerate adds one for several processes."""
        for generator, state in zip(self._all if len(states) == len(self._all) else _GLOBAL, states, strict=False):
            set_state(generator, state)

    @contextmanager
    def at(self, states: States) -> Iterator[None]:
        before = self.get()
        self.set(states)
        try:
            yield
        finally:
            self.set(before)


def _referents(thing: Any) -> Iterable[Any]:
    methods = vars(type(thing)).values() if is_own(type(thing)) else ()
    return [*referents(thing), *(method for method in methods if isinstance(method, FunctionType))]


def state_of(generator: Any) -> Any:
    """Without a tensor, which a worker would send through shared memory."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def is_same(one: Any, other: Any) -> bool:
    """Of two states, or lists of them."""
    if isinstance(one, list | dict):
        return all(is_same(one[key], other[key]) for key in (one if isinstance(one, dict) else range(len(one))))
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)
