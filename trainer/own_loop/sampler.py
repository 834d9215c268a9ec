"""A script's own sampler. It is put back to where an epoch began and run again, which reads no example."""

import itertools
import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler

from trainer import tree
from trainer.data.fingerprint import digest
from trainer.errors import InputError
from trainer.own_loop.generators import Generators, States
from trainer.seeding import derive, seed_globals

_PLAIN = (int, float, list, dict, deque, np.ndarray, Tensor)
_BATCHES_A_DRAW = 32


class SamplerState:
    """Its generators, and the attributes that have changed, such as a count of epochs or a list shuffled in place."""

    def __init__(self, sampler: Any, loader: Any) -> None:
        self._holders, self._dataset = (sampler, loader.generator), loader.dataset
        self._parts = _nested(sampler)
        self._first = [{name: digest([value]) for name, value in self._plain(part)} for part in self._parts]

    def _plain(self, part: Any) -> list[tuple[str, Any]]:
        attributes = getattr(part, "__dict__", {}).items()
        return [(name, value) for name, value in attributes if isinstance(value, _PLAIN) and value is not self._dataset]

    def get(self) -> dict[str, Any]:
        """As arrays, since it is encoded again for every checkpoint of the epoch."""
        changed, tensors = [dict[str, Any]() for _ in self._parts], dict[str, Tensor]()
        for part, first, own in zip(self._parts, self._first, changed, strict=True):
            for name, value in self._plain(part):
                with suppress(InputError):  # if the order depends on it, a resume finds that out
                    if digest([value]) != first.get(name):
                        own[name] = tree.encode(value, name, tensors)
        return {
            "generators": Generators(*self._holders).get(),
            "attributes": np.frombuffer(json.dumps(changed).encode(), np.uint8),
            "tensors": {name: tensor.clone() for name, tensor in tensors.items()},
        }

    def set(self, state: dict[str, Any]) -> None:
        Generators(*self._holders).set(state["generators"])
        changed = tree.decode(json.loads(state["attributes"].tobytes()), lambda name: state["tensors"][name].clone())
        for part, own in zip(self._parts, changed, strict=False):
            for name, value in own.items():
                setattr(part, name, value)


def _nested(sampler: Any) -> list[Any]:
    """The innermost first, since Accelerate wraps it once more for several processes."""
    attributes = getattr(sampler, "__dict__", {}).items()
    inner = (value for name, value in attributes if isinstance(value, Sampler) or name.endswith("sampler"))
    return [*(part for value in inner for part in _nested(value)), sampler]


def drawn_apart(sampler: Any) -> Iterator[Any]:
    """Its batches. What it draws after the first comes from generators of its own, and so not between the loop's."""
    source, generators = iter(sampler), Generators()
    batches = list(itertools.islice(source, 1))
    with generators.at(generators.get()):
        seed_globals(derive(digest(generators.get()), "sampler"))
        states: States = generators.get()
    while batches:
        yield from batches
        with generators.at(states):
            # A sampler may fill one list again and again.
            batches = [_copy_of(batch) for batch in itertools.islice(source, _BATCHES_A_DRAW)]
            states = generators.get()


def _copy_of(batch: Any) -> Any:
    return batch.copy() if isinstance(batch, list) else batch
