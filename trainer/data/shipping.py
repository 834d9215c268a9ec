"""Hands a task's data and functions to workers, and their batches back.

Workers need a copy only where they are spawned, as on macOS, on Windows and from Python 3.14 on.
"""

import io
import multiprocessing
import pickle
import sys
from collections import ChainMap
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor

from trainer.errors import InputError


@dataclass
class Shipped:
    """A spawned process receives `value` in a new Shipped. A forked one has it already."""

    value: Any

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __reduce__(self) -> Any:
        try:
            _Pickler(buffer := io.BytesIO()).dump(self.value)
        except Exception as error:
            raise InputError(
                f"workers are spawned here, and cannot be given the task's data or functions ({error}). Open files and "
                "connections at their first use, or add --workers 0"
            ) from error
        return _receive, (buffer.getvalue(),)


def _receive(data: bytes) -> Shipped:
    return Shipped(pickle.loads(data))  # from the parent process, as all that a worker gets


class Parcel:
    """A worker's result, packed at once. The queue's own thread would drop one that it cannot pack, for good."""

    def __init__(self, loaded: Any) -> None:
        try:
            self._data = bytes(ForkingPickler.dumps(loaded))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            refusal = InputError(
                f"a loader worker cannot send its batch ({error}). Let `collate` return tensors and plain containers, "
                "or add --workers 0"
            )
            self._data = pickle.dumps(replace(loaded, batches=[], error=refusal))

    def __reduce__(self) -> Any:
        return pickle.loads, (self._data,)


class _Pickler(cloudpickle.Pickler):
    """Lambdas and local classes go by value. All else goes the usual way, so tensors stay in shared memory."""

    def __init__(self, file: Any) -> None:
        self.dispatch_table = ChainMap(ForkingPickler(file).dispatch_table, cloudpickle.Pickler.dispatch_table)
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would copy the script's classes too, and a batch made of such a copy could not be sent back.
        if isinstance(value, type | FunctionType) and _is_named_in_the_script(value):
            return NotImplemented
        return super().reducer_override(value)


class _Trial(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (int, ()) if isinstance(value, Tensor | np.ndarray) else super().reducer_override(value)


def _script() -> Path | None:
    """A worker imports it again. A notebook has none."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def _is_named_in_the_script(value: Any) -> bool:
    if value.__module__ != "__main__" or _script() is None:
        return False
    named: Any = sys.modules["__main__"]
    for name in value.__qualname__.split("."):
        named = getattr(named, name, None)
    return named is value


def obstacle(value: Any) -> str | None:
    """Why workers could not be started with this value, if so."""
    if (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork":
        return None
    if (script := _script()) and script.name != "__main__.py" and b"__main__" not in script.read_bytes():
        return f'each would run {script.name} again. Put its last lines under `if __name__ == "__main__":`'
    try:
        _Trial(io.BytesIO()).dump(value)
    except Exception as error:
        return f"they cannot be given the task's data or functions ({error})"
    return None
