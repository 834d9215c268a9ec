"""The modules that a task's functions use besides its models, such as a loss with class weights."""

import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from trainer.task import Task

_DEEPEST, _LONGEST = 7, 100
_STANDARD_LIBRARY, _INSTALLED = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")


def helpers_of(task: Task) -> list[nn.Module]:
    """Those that the functions which get a batch are, close over, name as globals, or hold as attributes."""
    if task._hints.has_pure_loss:
        return []
    found: list[nn.Module] = []
    seen: set[int] = set()
    level: list[Any] = [task.loss, task.outputs, task.preview]
    for _ in range(_DEEPEST):
        level = list({id(thing): thing for thing in level if id(thing) not in seen}.values())
        seen.update(map(id, level))
        found += [thing for thing in level if isinstance(thing, nn.Module)]
        level = [reached for thing in level for reached in _within_reach(thing)]
    return found


def place_helpers(helpers: list[nn.Module], models: Iterable[nn.Module], device: torch.device) -> None:
    """`models` are placed by others, and a helper may contain them."""
    taken = {module for model in models for module in model.modules()}
    for helper in helpers if device.type != "cpu" else ():
        _place(helper, taken, device)


def _place(module: nn.Module, taken: set[nn.Module], device: torch.device) -> None:
    if taken.isdisjoint(module.modules()):
        module.to(device)
    elif module not in taken:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
        for child in module.children():
            _place(child, taken, device)


def _within_reach(thing: Any) -> Iterable[Any]:
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, FunctionType):
        return [
            *_closed_over(thing),
            *(thing.__defaults__ or ()),
            *(thing.__kwdefaults__ or {}).values(),
            *_globals(thing),
        ]
    if isinstance(thing, dict | list | tuple):
        return () if len(thing) > _LONGEST else thing.values() if isinstance(thing, Mapping) else thing
    if isinstance(thing, nn.Module | ModuleType | type | torch.Tensor) or not hasattr(thing, "__dict__"):
        return ()
    return [*vars(thing).values(), vars(type(thing)).get("__call__")]


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _globals(function: FunctionType) -> list[Any]:
    """A library's globals hold nothing of the user's."""

    def names(code: CodeType) -> list[str]:
        return [*code.co_names, *(n for inner in code.co_consts if isinstance(inner, CodeType) for n in names(inner))]

    if function.__code__.co_filename.startswith((_STANDARD_LIBRARY, _INSTALLED)):
        return []
    return [function.__globals__[name] for name in names(function.__code__) if name in function.__globals__]
