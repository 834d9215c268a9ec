"""The best evaluation so far, and early stopping."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from trainer.errors import InputError, suggestion
from trainer.report.metrics import monitored


class Best:
    def __init__(self, monitor: str, patience: int | None, data: str | None, sets: list[str]) -> None:
        self._tag, self._sign = monitored(monitor, sets)
        self._patience = patience
        # A best by another metric, or on other data, says nothing about this one.
        self._basis = [self._tag, self._sign, data]
        self.last_evaluated: int | None = None
        self.begin_again()

    def begin_again(self) -> None:
        self.step: int | None = None
        self._score, self._evaluations_since = math.inf, 0

    def require_among(self, tags: Iterable[str]) -> None:
        name, names = self._tag.removeprefix("val/"), [tag.removeprefix("val/") for tag in tags]
        if name not in names:
            raise InputError(
                f"--monitor {name} is not among the metrics: {', '.join(names)}.{suggestion(name, names)} "
                "Give one of them, and --allow-change to go on from the run's checkpoint"
            )

    def update(self, step: int, figures: Mapping[str, float]) -> bool:
        """Whether this is a new best."""
        self.last_evaluated = step
        if (score := self._sign * figures[self._tag]) < self._score:
            self.step, self._score, self._evaluations_since = step, score, 0
            return True
        self._evaluations_since += 1
        return False

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self._evaluations_since >= self._patience

    def state_dict(self) -> dict[str, Any]:
        best = {"basis": self._basis, "step": self.step, "score": self._score}
        return best | {"since": self._evaluations_since, "last": self.last_evaluated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.last_evaluated = state["last"]
        if state["basis"] == self._basis:
            self.step, self._score, self._evaluations_since = state["step"], state["score"], state["since"]
