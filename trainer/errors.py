"""The errors that carry a cause and a remedy, each with its exit code."""

import os
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from trainer.credentials import without_credentials

SAME_MODEL = "Build the same model, or start a new run with another --out or with --fresh"


class TrainerError(Exception):
    """A failure whose message says all there is to say, so that it needs no traceback."""

    exit_code = 1

    def __str__(self) -> str:
        return without_credentials(super().__str__())


class InputError(TrainerError):
    """A setting, a file or a task that cannot be used as given."""

    exit_code = 2


class NotDeterministic(InputError):
    """--deterministic met an operator that the device has no such kernel for."""


class Stopped(TrainerError):
    """The run was asked to stop, and the same command resumes it. Unless it had stalled, it has saved its last step."""

    exit_code = 75


class BadRecord(InputError):
    """One record of the data is corrupt. Readers yield it in the record's place, so that rows keep their numbers."""

    def refusal(self) -> InputError:
        return InputError(f"{self}. Mend or remove that record, or pass --skip-bad-rows to skip and count such records")


class DataChanged(InputError):
    """A data file is no longer what it was when the run began to read it."""

    def __str__(self) -> str:
        name, what = self.args
        return (
            f"{name} {what} during the run, which stops before it trains on other rows. Put the data back as it was "
            "and give the same command, or train on the new data with another --out"
        )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def listing(items: list[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def refuse_other_names(ours: Iterable[str], theirs: Iterable[str], source: str) -> None:
    ours, theirs = set(ours), set(theirs)
    differences = [
        f"{words} {listing(sorted(names), 4)}"
        for words, names in (("lacks", ours - theirs), ("has no place here for", theirs - ours))
        if names
    ]
    if differences:
        raise InputError(f"{source} is of another model: it {' and '.join(differences)}. {SAME_MODEL}")


def number_from_env(name: str, default: float) -> float:
    with suppress(ValueError):
        if (number := float(os.environ.get(name) or default)) > 0:
            return number
    raise InputError(f"{name} is {os.environ[name]!r}. Set it to a plain number above 0, such as {default:g}")


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name or module}, which is not installed. "
            f"Run: pip install 'accelerate-trainer[{extra}]'"
        ) from error
