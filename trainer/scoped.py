"""Changes that last for the length of a block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """The object's own attribute. Unlike a wrapper, this leaves its type as it is."""
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        if before is not None:
            vars(owner)[name] = before


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A library's switch, which may be a property."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable."""
    before = {name: os.environ.get(name) for name in values}
    set_variables(values)
    try:
        yield
    finally:
        set_variables(before)


@contextmanager
def environment_defaults(**values: str) -> Iterator[None]:
    """A variable that the user has set stays."""
    with environment({name: os.environ.get(name, value) for name, value in values.items()}):
        yield


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
