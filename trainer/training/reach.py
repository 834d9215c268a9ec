"""The objects that a user's functions can reach through closures, globals and attributes."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

_DEEPEST, _LONGEST = 7, 100
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent.parent) + os.sep)


def referents(thing: Any) -> Iterable[Any]:
    """It does not look into modules."""
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, FunctionType):
        return [
            *(cell.cell_contents for cell in cells_of(thing)),
            *(thing.__defaults__ or ()),
            *(thing.__kwdefaults__ or {}).values(),
            *(namespace[name] for namespace, name in globals_of(thing)),
        ]
    if isinstance(thing, dict | list | tuple):
        return () if len(thing) > _LONGEST else thing.values() if isinstance(thing, dict) else thing
    if isinstance(thing, nn.Module | ModuleType | type | torch.Tensor) or not hasattr(thing, "__dict__"):
        return ()
    return [*vars(thing).values(), vars(type(thing)).get("__call__")]


def within_reach(roots: Iterable[Any], follow: Callable[[Any], Iterable[Any]] = referents) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_DEEPEST):
        new = {id(thing): thing for thing in level if id(thing) not in seen}
        seen |= new
        yield from new.values()
        level = [reached for thing in new.values() for reached in follow(thing)]


def cells_of(function: FunctionType) -> Iterator[CellType]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            if cell.cell_contents is not function:
                yield cell


def globals_of(function: FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The namespaces and names that it may read, also in the user's other modules. Empty for a library's function."""
    names = dict.fromkeys(_names_in(function.__code__)) if is_own(function) else {}
    named = [function.__globals__.get(name) for name in names]
    modules = [vars(module) for module in named if isinstance(module, ModuleType) and _is_own_module(module)]
    return [(namespace, name) for namespace in (function.__globals__, *modules) for name in names if name in namespace]


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(n for inner in code.co_consts if isinstance(inner, CodeType) for n in _names_in(inner))]


def is_own(code: FunctionType | type) -> bool:
    """Whether the user wrote this function or class."""
    if isinstance(code, FunctionType):
        return not code.__code__.co_filename.startswith(_LIBRARIES)
    return (module := sys.modules.get(code.__module__)) is None or _is_own_module(module)


def _is_own_module(module: ModuleType) -> bool:
    is_standard = module.__name__.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and not (vars(module).get("__file__") or "").startswith(_LIBRARIES)
