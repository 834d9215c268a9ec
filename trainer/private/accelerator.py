"""Accelerate's process-wide state, and the marks that it leaves on what it prepares."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn

from trainer.scoped import setting


class AccelerateState:
    """A state of Accelerate's own, beside the one that all `Accelerator`s of a process share.

    Each state object keeps the dict that its class had when it was made. So a program's own `Accelerator` is untouched
    if the classes get other dicts, where `_reset_state` would empty its one.
    """

    def __init__(self) -> None:
        self._dicts: dict[Any, dict[str, Any]] = {PartialState: {}, AcceleratorState: {}, GradientState: {}}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, own in self._dicts.items():
                stack.enter_context(setting(kind, "_shared_state", own))
            yield
        # Outside a run, `accelerator.is_main_process` asks the shared one, which could not find the ranks of a CPU job.
        if not PartialState._shared_state and self._dicts[PartialState].get("num_processes", 1) > 1:
            PartialState._shared_state.update(self._dicts[PartialState])


def is_prepared(thing: Any) -> bool:
    """`prepare` may return the object itself, so its type does not tell."""
    return getattr(thing, "_is_accelerate_prepared", False)


def register_optimizer(accelerator: Accelerator, wrapper: Any) -> None:
    """As `prepare_optimizer` does for the wrapper that it makes, so that clipping unscales its gradients."""
    wrapper._is_accelerate_prepared = True
    accelerator._optimizers.append(wrapper)


def forget_preparation(model: nn.Module) -> None:
    """Accelerate skips a model that it has marked, so the same one could not be trained again."""
    for mark in ("_is_accelerate_prepared", "_original_forward"):
        vars(model).pop(mark, None)
