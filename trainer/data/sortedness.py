"""Notices when a stream is sorted by class and its shuffle windows cannot mix the classes."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trainer.data.indexed import plain_label
from trainer.messages import warn

_LONG_RUN = 10
_RUNS_TO_MIX_A_CLASS = 8
_WINDOWS_WATCHED = 20


def classes_in(examples: Sequence[Any], label: str | int, window: int, units_left: bool) -> dict[str, Any] | None:
    """Of one of a lane's first windows, in reading order."""
    if window >= _WINDOWS_WATCHED:
        return None
    try:
        labels = [str(plain_label(example[label])) for example in examples]
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError):  # the label only exists after the transform
        return None
    return {"counts": Counter(labels), "runs": sum(1 for _ in itertools.groupby(labels)), "units_left": units_left}


class SortednessWatch:
    """Looks at the windows that feed the same batches, and warns at most once."""

    def __init__(self) -> None:
        self._previous: Counter[str] | None = None
        self._has_warned = False

    def look_at(self, windows: list[dict[str, Any]]) -> None:
        classes = sum((Counter(window["counts"]) for window in windows), Counter[str]())
        if self._has_warned or classes.total() < 2 * _LONG_RUN:
            return
        runs, units_left = sum(window["runs"] for window in windows), any(window["units_left"] for window in windows)
        unmixed = len(classes) == 1 or (units_left and runs < _RUNS_TO_MIX_A_CLASS * len(classes))
        if runs * _LONG_RUN <= classes.total() and (unmixed or self._shifted(classes)):
            self._has_warned = True
            warn(
                f"the stream looks sorted by class, and a shuffle window of {classes.total():,} rows holds an uneven "
                f"share of the classes ({len(classes)} in this one), which hurts training. Raise --shuffle-window "
                "and --shuffle-units, or shuffle the files' rows once"
            )
        self._previous = classes

    def _shifted(self, classes: Counter[str]) -> bool:
        """Whether the classes' shares moved by more than chance since the last window."""
        if (previous := self._previous) is None:
            return False
        now, before = classes.total(), previous.total()
        distance = sum(abs(classes[key] / now - previous[key] / before) for key in classes | previous) / 2
        return distance > 0.2 + math.sqrt(len(classes) / now)
