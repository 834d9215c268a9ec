"""A model that is made outside `build` keeps what one run has taught it, and the next would start from that."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from trainer.errors import InputError
from trainer.parallel.piece import Piece

_trained: weakref.WeakKeyDictionary[nn.Module, tuple[Callable[[], Any], list[float]]] = weakref.WeakKeyDictionary()


def _maker(build: Any) -> Any:
    """A lambda in a loop is a new function each time."""
    return getattr(build, "__code__", build)


def _figures(model: nn.Module) -> list[float]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [float(Piece.of(parameter).data.abs().sum(dtype=torch.float32)) for parameter in trained[-4:]]


def note_as_trained(model: nn.Module, build: Any) -> None:
    with suppress(RuntimeError, TypeError):  # the device may be what ended the run
        _trained[model] = weakref.ref(_maker(build)), _figures(model)


def refuse_a_trained_model(model: nn.Module, build: Any) -> None:
    """In another task it is meant to go on, and one whose weights were set again is as new."""
    if model in _trained and _trained[model][0]() is _maker(build) and _trained[model][1] == _figures(model):
        raise InputError(
            "an earlier run in this program has trained this task's model, so this one would not start where that did. "
            "Make the model inside `build`. To train on from those weights, give --init-from, or a new Task"
        )
