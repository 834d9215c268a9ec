"""Notices the optimizer's steps in a loop that calls nothing of ours, and state that the script has not named."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from trainer.checkpoint.named_state import NamedState
from trainer.errors import InputError
from trainer.scoped import setting
from trainer.training.schedulers import has_unsaved_scheduler


class StepCounter:
    """A step is a batch in which the first optimizer has stepped, however the loop accumulates."""

    def __init__(self, state: NamedState) -> None:
        self._state, self.step, self.has_stepped = state, 0, False
        self._first_seen: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    @contextmanager
    def counting(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with register_optimizer_step_post_hook(self._after_a_step):
            yield

    def _after_a_step(self, optimizer: Any, *_: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        groups = set(map(id, optimizer.param_groups))
        # A wrapper shares the groups of the optimizer inside it.
        named = [own is optimizer or not groups.isdisjoint(map(id, own.param_groups)) for own in self._optimizers()]
        if named[0] and not self.has_stepped:
            self.step, self.has_stepped = self.step + 1, True
        elif not any(named) and self._first_seen.setdefault(optimizer, self.step) < self.step - 1:
            raise InputError(
                f"a resume would start the loop's {type(optimizer).__name__} anew. Give it and its model to "
                "Checkpoints, as in critic=critic, critic_optimizer=other"
            )

    def _optimizers(self) -> list[Any]:
        return [state.plain for state in self._state.optimizers]


def refuse_unsaved_schedulers(state: NamedState, given: list[Any]) -> None:
    if has_unsaved_scheduler([*given, *(own.plain for own in state.optimizers)], dict(state.extras)):
        raise InputError(
            "a resume would start the optimizer's scheduler anew. Give it to Checkpoints, as in scheduler=scheduler"
        )


@contextmanager
def other_loaders_seeded_apart(ours: Any) -> Iterator[None]:
    """One with persistent workers draws their seed in its first epoch only, and after a resume in a later one."""
    loaders = [thing for thing in gc.get_objects() if issubclass(type(thing), DataLoader)]
    with ExitStack() as stack:
        for loader in loaders:
            if loader is not getattr(ours, "base_dataloader", ours) and vars(loader).get("persistent_workers"):
                stack.enter_context(setting(loader, "generator", torch.Generator()))
        yield
