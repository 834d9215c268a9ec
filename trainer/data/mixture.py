"""Several sources drawn at their weights, with shares that hold in every batch and not only on average."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from trainer.errors import InputError, suggestion
from trainer.seeding import derive


@dataclass(frozen=True)
class Mixture:
    sources: dict[str, Any]
    shares: dict[str, float]
    """They add up to 1."""


def mix(sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> Mixture:
    """A task's `train_data` that draws examples from named streams or indexed data; by default from each as often.

    A source that runs out begins its next epoch. A weight of 0 leaves a source where it is.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise InputError('trainer.mix takes sources by name, as in mix({"web": a, "code": b}, {"web": 3, "code": 1})')
    weights = dict.fromkeys(sources, 1) if weights is None else weights
    if not isinstance(weights, Mapping):
        raise InputError(f"a mixture's weights go by name, as in {dict.fromkeys(sources, 1)}")
    for name in weights:
        if name not in sources:
            raise InputError(f"the weight {name!r} has no source.{suggestion(str(name), map(str, sources))} Drop it")
    for name, source in sources.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^/:]+", name):
            raise InputError(f"the source {name!r} needs another name: a text without / or :")
        if isinstance(source, Mixture):
            raise InputError(f"the source {name!r} is a mixture itself. Give all sources to one trainer.mix")
        if not isinstance(weight := weights.get(name), Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"the source {name!r} needs a weight of 0 or more, not {weight}")
    if not (total := math.fsum(weights.values())):
        raise InputError("every weight of the mixture is 0. Give one source more")
    # Rounded, so that 3 to 1 and 0.3 to 0.1 are the same mixture.
    shares = {name: float(f"{float(weights[name]) / total:.12g}") for name in sorted(sources)}
    return Mixture(dict(sources), shares)


def share_out(
    shares: dict[str, float], owed: dict[str, float], size: int, seed: int, first: int
) -> dict[str, list[int]]:
    """Each source's slots in a batch. `owed` carries the fractions on, so no source is ever a whole example off."""
    drawn = [name for name, share in shares.items() if share]
    due = {name: owed[name] + shares[name] * size for name in drawn}
    counts = {name: max(math.floor(due[name]), 0) for name in drawn}
    while (missing := size - sum(counts.values())) > 0:
        counts[max(drawn, key=lambda name: due[name] - counts[name])] += 1
    for _ in range(-missing):
        counts[min(filter(counts.get, drawn), key=lambda name: due[name] - counts[name])] -= 1
    owed.update({name: due[name] - counts[name] for name in drawn})
    # Spread evenly, so that every process and micro-batch has the shares too, and turned, so that every lane is drawn.
    spread = sorted(((at + 0.5) / count, name) for name, count in counts.items() for at in range(count))
    turn, slots = derive(seed, "mixture", first) % size, {name: list[int]() for name in drawn}
    for slot, (_, name) in enumerate(spread[turn:] + spread[:turn]):
        slots[name].append(slot)
    return slots
