"""What the task computes at a checkpoint's weights, on a few fixed examples. A resume computes it again.

A difference beyond rounding means that the task was edited. The witness holds a few numbers, and never an example.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from trainer.data.indexed import Rows
from trainer.training.passes import Batch, Pass, Passes, summary_of, tensors_in

_MOST_EXAMPLES, _MOST_TENSORS, _NOISY_PASSES, _MARGIN = 4, 16, 4, 5
_ROUNDING_OF_ONE_LAUNCH = 2e-6
_BATCH, _VALIDATION = "the transformed batch", "the validation batch"
_OUTPUT, _LOSS, _DROPOUT = "the model's output", "the loss", "the dropout"
Figures = dict[str, list[float]]
Edit = tuple[str, float | None, float | None]
"""What differs, with a number of then and of now."""


class Witness:
    def __init__(self, passes: Passes, launch: dict[str, Any], validation: str | None) -> None:
        """`launch` has its "rounding", and what decides its "draws" and its "kernels". `validation` is a digest."""
        self._passes, self._launch, self._validation = passes, launch, validation
        self._batch: Batch | None = None
        self._inputs: dict[str, Any] = {}

    def load_examples(self, stored: dict[str, Any] | None) -> None:
        """Once, at the start. So a checkpoint never waits for the data, which may be what has stalled."""
        size = stored["examples"] if stored else min(self._passes.setup.config.micro_batch_size or 1, _MOST_EXAMPLES)
        self._batch, self._inputs = self._load(size)

    def _load(self, size: int) -> tuple[Batch | None, dict[str, Any]]:
        passes, batches, sources = self._passes, {}, {}
        has_validation = isinstance(next(iter(passes.setup.val.values()), None), Rows)
        for name in (_BATCH, _VALIDATION) if has_validation else (_BATCH,):
            if (loaded := passes.examples(size, name == _VALIDATION)) and (batch := passes.batch(loaded[0])):
                batches[name], sources[name] = batch, self._validation if name == _VALIDATION else loaded[1]
        figures = {name: _figures_of(batch.data) for name, batch in batches.items()}
        inputs = {"examples": size, "sources": sources, "batches": figures}
        return batches.get(_BATCH), passes.ranks.on_main(lambda: inputs)

    def take(self, is_coupled: bool) -> dict[str, Any]:
        """What follows the functions' own state, such as a weight that the loop anneals, is left out."""
        traces, ranks = self._passes.traces, self._passes.ranks
        figures = _computed(found := self._passes.run(self._batch))
        if not ranks.everywhere(not traces.of_the_loss.has_changed()):
            at_first = _computed(self._passes.run(self._batch, as_at_first=True))
            figures = {name: values for name, values in figures.items() if at_first.get(name) == values}
        return self._inputs | {
            "figures": figures,
            "launch": self._launch,
            "batches_may_differ": ranks.on_main(traces.of_the_data.has_changed),
            "has_drawn": bool(found and found["has_drawn"]),
            "spans_processes": is_coupled or bool(found and found["communicates"]),
        }

    def edits_since(self, stored: dict[str, Any]) -> list[Edit]:
        """With that checkpoint's weights loaded. Of the causes that follow from each other, only the first is named."""
        is_one_launch = stored["launch"]["kernels"] == self._launch["kernels"] is not None
        rounding = max(stored["launch"]["rounding"], self._launch["rounding"])
        rounding = _ROUNDING_OF_ONE_LAUNCH if is_one_launch else rounding
        sources, batches = self._inputs["sources"], self._inputs["batches"]
        comparable = {
            name: own for name, own in stored["batches"].items() if sources.get(name) == stored["sources"][name]
        }
        edits = _differing(comparable, batches, rounding)
        has_the_batch = _BATCH in comparable and _BATCH not in edits
        if edits:  # unless it gives other numbers each time
            again = self._load(stored["examples"])[1]["batches"]
            edits = {n: e for n, e in edits.items() if again.get(n) == batches[n] and not stored["batches_may_differ"]}
        return [*edits.values(), *(self._edits_of_the_pass(stored, rounding) if has_the_batch else ())]

    def _edits_of_the_pass(self, stored: dict[str, Any], rounding: float) -> list[Edit]:
        if (found := self._passes.run(self._batch)) is None:
            return []
        then, now, launch = dict(stored["figures"]), _computed(found), stored["launch"]
        draws_otherwise = (stored["has_drawn"] or found["has_drawn"]) and launch["draws"] != self._launch["draws"]
        spans_processes = stored["spans_processes"] or found["communicates"]
        if draws_otherwise or (spans_processes and launch["processes"] != self._launch["processes"]):
            then = {name: values for name, values in then.items() if name == _DROPOUT}
        if not _differing(then, now, rounding):
            return []
        # How far rounding can take each figure depends on the model, so it is measured.
        again = _computed(self._passes.run(self._batch))
        noisy = [_computed(self._passes.run(self._batch, (rounding, seed))) for seed in range(_NOISY_PASSES)]
        spread = {name: max(_distance(own.get(name, []), now[name]) for own in (again, *noisy)) for name in now}
        is_repeatable = not _differing(now, again, rounding)
        edits = _differing(then if is_repeatable else {}, now, rounding, spread)
        return [edit for name, edit in edits.items() if not (name == _LOSS and _OUTPUT in edits)]


def _figures_of(batch: Any) -> list[float]:
    """By key, since a collate that goes through a set orders them anew in each process."""
    parts = [batch[key] for key in sorted(batch, key=str)] if isinstance(batch, Mapping) else [batch]
    return [number for tensor in tensors_in(parts)[:_MOST_TENSORS] for number in summary_of(tensor)]


def _computed(found: Pass | None) -> Figures:
    if found is None:
        return {}
    loss = found["sums"]["loss"] / max(found["targets"], 1)
    figures = {_OUTPUT: found["output"], _LOSS: [abs(loss), loss], _DROPOUT: found["dropout"]}
    return {name: values for name, values in figures.items() if all(map(math.isfinite, values))}


def _distance(one: list[float], other: list[float]) -> float:
    return math.dist(one, other) if len(one) == len(other) else math.inf


def _differing(then: Figures, now: Figures, rounding: float, spread: Any = None) -> dict[str, Edit]:
    """Figures come in pairs, whose first is the size that both are compared by. Dropout's rates stand alone."""
    edits: dict[str, Edit] = {}
    for name in (name for name in then if name in now):
        for at, (before, after) in enumerate(itertools.zip_longest(then[name], now[name])):
            if before is None or after is None or name == _DROPOUT:
                differs = before != after
            else:
                differs = abs(after - before) > _MARGIN * (
                    rounding * then[name][at - at % 2] + (spread or {}).get(name, 0)
                )
            if differs:
                edits.setdefault(name, (name, before, after))
    return edits
