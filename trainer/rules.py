"""The rules that a run began under. A stored run keeps them, since others would change its data or its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trainer.errors import InputError
from trainer.messages import warn

T = TypeVar("T")


@dataclass(frozen=True)
class Rules:
    """The defaults are those of a new run."""

    reads_content: bool = True
    """Fingerprints cover all rows, and a holdout and --val-rows take account of what the rows hold."""
    readies_weights: bool = True
    """What is trained is put into fp32 and into train mode."""
    matches_libraries: bool = True
    """Splits, labels, tokens, pixels and losses are those that `datasets` and `transformers` would give."""
    refuses: bool = True
    split_names: Any = None
    """In place of `sources.split_names`."""
    decisions: dict[str, Any] = field(default_factory=dict)
    """What the first start has found out. config.json keeps it."""

    def decide(self, name: str, decide: Callable[[], T]) -> T:
        if name not in self.decisions:
            self.decisions[name] = decide()
        decision: T = self.decisions[name]
        return decision

    def refuse(self, cause: str) -> None:
        """A run that began without this rule is only warned, since the remedy would keep it from going on."""
        if self.refuses:
            raise InputError(cause)
        warn(cause)


_current: ContextVar[Rules] = ContextVar("rules")


def current_rules() -> Rules:
    return _current.get(None) or Rules()


@contextmanager
def following(rules: Rules) -> Iterator[Rules]:
    token = _current.set(rules)
    try:
        yield rules
    finally:
        _current.reset(token)
