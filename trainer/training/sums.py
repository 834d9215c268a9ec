"""What a loss returns: sums over a batch by name, each alone or as (sum, count) with a divisor of its own."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from trainer.errors import InputError

_MOST_UNREAD = 1000
Terms = dict[str, dict[str, list[float]]]
"""One process's "sums" and "counts" by name, each as terms that add up without rounding."""


def require_a_number(name: str, value: Any) -> None:
    if not isinstance(value, Tensor | int | float | np.number) or getattr(value, "shape", ()) != ():
        shape = f"has the shape {list(value.shape)}" if hasattr(value, "shape") else "is no number"
        raise InputError(f"the task's {name!r} {shape}. Return one number, summed over the batch, or (sum, count)")


@dataclass
class Totals:
    """Sums on the host. `counts` has the divisors of those that brought their own."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(parts: Iterable[Mapping[str, Any]]) -> "Totals":
        """The parts are `vars` of Totals."""
        whole = Totals()
        for part in parts:
            for kind, totals in vars(whole).items():
                for name, value in part[kind].items():
                    totals[name] = totals.get(name, 0.0) + value
        return whole

    @staticmethod
    def of_processes(parts: Iterable[Terms]) -> "Totals":
        """Rounded once, so it does not matter which process had which batch."""
        terms: Terms = {"sums": {}, "counts": {}}
        for part in parts:
            for kind, own in part.items():
                for name, values in own.items():
                    terms[kind].setdefault(name, []).extend(values)
        sums, counts = ({name: _exact_terms(values)[0] for name, values in own.items()} for own in terms.values())
        return Totals(sums, counts)

    def counted(self, count: float) -> "Totals":
        return Totals(self.sums, dict.fromkeys(self.sums, count) | self.counts)

    def means(self) -> dict[str, float]:
        """A mean of nothing is left out."""
        return {name: total / self.counts[name] for name, total in self.sums.items() if self.counts[name]}


class Sums:
    """The sums of several batches. They stay on the device until they are read, so adding never waits for it."""

    def __init__(self) -> None:
        self.values: dict[str, list[Any]] = defaultdict(list)
        self._counts: dict[str, list[Any]] = defaultdict(list)

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            is_pair = isinstance(value, tuple | list) and len(value) == 2
            if name in self.values and is_pair != (name in self._counts):
                raise InputError(f"the task's {name!r} is (sum, count) for one batch and a sum for another. Choose one")
            if is_pair:
                _append(self._counts[name], name, value[1])
            _append(self.values[name], name, value[0] if is_pair else value)

    def to_host(self) -> None:
        for values in (*self.values.values(), *self._counts.values()):
            values[:] = _exact_terms(values)

    def read(self) -> Terms:
        kinds = {"sums": self.values, "counts": self._counts}
        return {kind: {name: _exact_terms(values) for name, values in own.items()} for kind, own in kinds.items()}


def _exact_terms(values: Iterable[Any]) -> list[float]:
    """The rounded sum, and then what the rounding left out. That is mostly nothing."""
    numbers = list(map(float, values))
    if not math.isfinite(sum(map(abs, numbers))):
        return [sum(numbers)]
    terms = [math.fsum(numbers)]
    while rest := math.fsum([*numbers, *(-term for term in terms)]):
        terms.append(rest)
    return terms


def _append(values: list[Any], name: str, value: Any) -> None:
    require_a_number(name, value)
    if len(values) == _MOST_UNREAD:
        values[:] = _exact_terms(values)
    values.append(value.detach().clone() if isinstance(value, Tensor) else value)
