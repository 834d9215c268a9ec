"""Whether a loss returns what it is taken for, and whether a batch gives the sum of its parts.

Two halves against their whole settle the usual case. Otherwise the first half is doubled and tripled: a sum grows in
proportion, also beside a constant term; a mean stays; and a loss that compares examples grows in a curve.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

from trainer.training.passes import Pass, Passes
from trainer.training.spy import Reduction

_MOST_EXAMPLES = 4
_CURVED, _FAR_APART, _UNEVEN = 0.01, 0.25, 0.1


@dataclass(frozen=True)
class Finding:
    """With neither, the loss is sound or cannot be judged."""

    fault: str | None = None
    coupling: str | None = None
    """Why it depends on which examples share a micro-batch."""
    first_pass: Pass | None = None


def judge_the_loss(passes: Passes, rounding: float, slack: float = _FAR_APART) -> Finding:
    """Both are relative: the error of a pass, and how far a router's loss may take a batch from its halves."""
    size = min(max((passes.setup.config.micro_batch_size or 1) // 2, 1), _MOST_EXAMPLES)
    if (loaded := passes.examples(2 * size)) is None:
        return Finding()
    first, second = loaded[0][:size], loaded[0][size:]

    def run(*parts: list[Any]) -> list[Pass]:
        found = [passes.run(passes.batch(examples)) for examples in parts]
        usable = [one for one in found if one and one["targets"] and math.isfinite(one["sums"]["loss"])]
        return usable if len(usable) == len(parts) else []

    if not (halves := run(first, second, first + second)):
        return Finding()
    one, other, whole = halves
    if shapes := whole["broadcast"]:
        return Finding(
            f"the task's loss compares tensors of the shapes {shapes}, which pairs every prediction with every target. "
            "Give them one shape, as with .squeeze(-1)"
        )
    names = [name for name in sorted(whole["sums"], key="loss".__ne__) if name in one["sums"] and name in other["sums"]]
    is_additive = all(_is_additive([found["sums"][name] for found in halves], rounding) for name in names)
    suspects_a_mean = not one["returns_a_mean"] and any((own or "_")[0] == "mean" for own in one["reductions"].values())
    coupling = _uneven_divisors(one, other, passes.setup.task.count is not None)
    if (is_additive and not suspects_a_mean) or not (copies := run(first, first * 2, first * 3, second * 2)):
        return Finding(None, coupling, whole)
    is_exact = copies[0]["sums"] == one["sums"] and not any(found["has_drawn"] for found in (*halves, *copies))
    for name in (name for name in names if all(name in found["sums"] for found in copies)):
        growth = _Growth(name, size, is_exact, one, other, whole, *copies[1:])
        if fault := growth.fault():
            return Finding(fault)
        coupling = coupling or (growth.coupling(rounding, slack) if name == "loss" else None)
    return Finding(None, coupling, whole)


def _is_additive(values: list[float], rounding: float) -> bool:
    one, other, whole = values
    return abs(one + other - whole) <= rounding * (abs(one) + abs(other))


def _uneven_divisors(one: Pass, other: Pass, has_a_count: bool) -> str | None:
    """An untrained model gives every target the same loss, so the values would not show it."""
    divisors = [Reduction(*own).divisor for found in (one, other) if (own := found["reductions"]["loss"])]
    if not one["returns_a_mean"] or len(divisors) < 2 or not (divisors[0] and divisors[1]):
        return None
    ratio = (divisors[0] / one["targets"]) / (divisors[1] / other["targets"])
    if abs(math.log(ratio)) <= (_UNEVEN if has_a_count else 1e-6):
        return None
    return (
        f"it is a mean over {divisors[0]:g} and {divisors[1]:g} targets in batches that count {one['targets']} and "
        f"{other['targets']} (mend that with a `count` that gives the loss's own divisor)"
    )


class _Growth:
    """One of the returned numbers, as the loop takes it: a returned mean is weighed by its count."""

    def __init__(self, name: str, size: int, is_exact: bool, *passes: Pass) -> None:
        self._name, self._size, self._is_exact, self._passes = name, size, is_exact, passes
        self._one, self._other, self._whole, self._twice, self._thrice, self._other_twice = (
            found["sums"][name] for found in passes
        )

    def fault(self) -> str | None:
        if self._passes[0]["returns_a_mean"]:
            once, twice, thrice = (self._passes[at]["sums"]["loss"] / self._passes[at]["targets"] for at in (0, 3, 4))
            is_straight = self._is_exact and abs(thrice - 2 * twice + once) <= _CURVED * abs(thrice)
            if abs(thrice) <= 2 * abs(once) or not (is_straight or self._was_reduced_by("sum")):
                return None
            return (
                f"the task's loss is a sum: {self._in_words(once, thrice)}. A tensor alone is taken for a mean. "
                'Return {"loss": loss}, or return the mean'
            )
        if not self._is_a_mean():
            return None
        remedy = (
            'Return the mean alone, as in `return loss`, or sum it, with reduction="sum" or .sum()'
            if self._name == "loss"
            else f'Sum it, or give it a divisor, as in "{self._name}": (mean * n, n)'
        )
        found = self._in_words(self._one, self._thrice)
        return f"the task's {self._name!r} is a mean: {found}. A dict holds sums over the batch. {remedy}"

    def _in_words(self, once: float, thrice: float) -> str:
        return f"it is {once:.4g} for {self._size} example(s), and {thrice:.4g} for three copies of them"

    def _was_reduced_by(self, kind: str) -> bool:
        """Over the batch, and with no factor that follows its size. This also holds for a loss that samples."""
        found = [Reduction(*own) for at in (0, 3) if (own := self._passes[at]["reductions"][self._name])]
        if len(found) < 2 or {own.kind for own in found} != {kind}:
            return False
        return found[0].size < found[1].size and found[0].factors == found[1].factors

    def _is_a_mean(self) -> bool:
        if self._was_reduced_by("mean") and abs(self._thrice) <= 2 * abs(self._one):
            return True
        if not self._is_exact:
            return False
        slope = self._twice - self._one
        if max(abs(slope), abs(self._other_twice - self._other)) < 0.1 * abs(self._one - self._other):
            return True
        # A mean over in-batch negatives grows by their logarithm.
        return self._has_more_classes() and slope > 0 and self._thrice - self._twice < 0.75 * slope

    def _has_more_classes(self) -> bool:
        return any(map(operator.lt, self._passes[0]["classes"], self._passes[3]["classes"]))

    def coupling(self, rounding: float, slack: float) -> str | None:
        if self._has_more_classes():
            return "it takes its classes from the batch, as a contrastive loss does"
        if not self._is_exact or self._passes[0]["normalises_the_batch"]:
            return None
        curvature = self._thrice - 2 * self._twice + self._one
        constant = self._one + self._other - (self._twice + self._other_twice) / 2
        gap, parts = self._one + self._other - self._whole - constant, abs(self._one) + abs(self._other)
        is_curved = abs(curvature) > max(_CURVED, rounding) * abs(self._thrice)
        if is_curved or abs(gap) > max(slack, rounding) * max(parts, abs(self._whole)):
            return (
                f"{2 * self._size} examples give {self._whole:.4g}, and their two halves {self._one + self._other:.4g}"
            )
        return None
