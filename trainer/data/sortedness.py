"""Notices when a stream is sorted by class and its shuffle window cannot mix the classes."""

import itertools
import math
from collections import Counter
from typing import Any

from trainer.data.indexed import plain_label
from trainer.data.stream import Window
from trainer.messages import warn

_LONG_RUN = 10
_RUNS_TO_MIX_A_CLASS = 8


class SortednessWatch:
    """Looks at the first few windows, and warns at most once."""

    def __init__(self, label: str | int) -> None:
        self._label, self._windows_left = label, 20
        self._previous: Counter[Any] | None = None

    def __call__(self, window: Window) -> None:
        if self._windows_left <= 0 or not window.rows_left or len(window.examples) < 2 * _LONG_RUN:
            return
        self._windows_left -= 1
        try:
            labels = [plain_label(example[self._label]) for example in window.examples]
        except (KeyError, IndexError, TypeError):  # the label only exists after the transform
            self._windows_left = 0
            return
        classes, runs = Counter(labels), sum(1 for _ in itertools.groupby(labels))
        in_runs = runs * _LONG_RUN <= len(labels)
        unmixed = len(classes) == 1 or (window.units_left and runs < _RUNS_TO_MIX_A_CLASS * len(classes))
        if in_runs and (unmixed or self._shifted(classes)):
            self._windows_left = 0
            warn(
                f"the stream looks sorted by class, and a shuffle window of {len(labels):,} rows holds an uneven "
                f"share of the classes ({len(classes)} in this one), which hurts training. Raise --shuffle-window "
                "and --shuffle-units, or shuffle the files' rows once"
            )
        self._previous = classes

    def _shifted(self, classes: Counter[Any]) -> bool:
        """Whether the classes' shares moved by more than chance since the last window."""
        if (previous := self._previous) is None:
            return False
        now, before = classes.total(), previous.total()
        distance = sum(abs(classes[key] / now - previous[key] / before) for key in classes | previous) / 2
        return distance > 0.2 + math.sqrt(len(classes) / now)
