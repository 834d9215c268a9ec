"""A task's data, whatever it was given as, in the three forms that the trainer reads."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainer.config import Config
from trainer.data import SOURCE, WEIGHTS
from trainer.data.checksums import rows_fingerprint
from trainer.data.fingerprint import digest
from trainer.data.holdout import hold_out
from trainer.data.indexed import Rows, as_rows
from trainer.data.mixture import Mixture
from trainer.data.sampling import attach_to, for_each_example
from trainer.data.stream import Stream, own_shards
from trainer.errors import InputError
from trainer.task import Task

Single = Rows | Stream
Data = Single | Mixture
StreamReader = Callable[[Any], Stream] | None
"""In place of the usual way to read a stream, which a stored run may not have."""


def open_data(
    task: Task, as_stream: StreamReader = None, config: Config | None = None
) -> tuple[Data, dict[str, Single]]:
    """The training data, and the validation sets by name. A task's only set has the empty name."""
    train: Data
    if isinstance(mixture := task.train_data, Mixture):
        train = replace(mixture, sources={n: _single(d, f"source {n!r}", None) for n, d in mixture.sources.items()})
    else:
        train = _single(task.train_data, "train_data", as_stream)
    attach_to(train, task, config)
    given, sets = task.val_data, dict[str, Single]()
    if isinstance(given, Mapping):
        if odd := [name for name in given if not isinstance(name, str) or not re.fullmatch(r"[^/:]+", name)]:
            raise InputError(f"the validation set {odd[0]!r} needs another name: a text without / or :")
        if sum(map(_is_holdout, given.values())) > 1:
            raise InputError('only one validation set can be "holdout". Give the others data of their own')
    named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
    if task.groups is not None and not any(map(_is_holdout, named.values())):
        raise InputError(
            'the task\'s groups decide a holdout, and it has none. Give it val_data="holdout", or drop them'
        )
    for name, data in named.items():
        if not _is_holdout(data):
            sets[name] = _single(data, f"val_data[{name!r}]" if name else "val_data", as_stream)
        elif not isinstance(train, Mixture):
            train, sets[name] = _split(train, task)
        else:
            for source, whole in train.sources.items():
                train.sources[source], sets[f"{name}-{source}" if name else source] = _split(whole, task)
    return train, sets


def _is_holdout(data: Any) -> bool:
    return isinstance(data, str) and data == "holdout"


def _split(data: Single, task: Task) -> tuple[Single, Single]:
    if isinstance(data, Rows):
        return hold_out(data, for_each_example(data, task.groups, "groups"), task.label)
    if task.groups is not None:
        raise InputError("the task's groups need indexed data. Filter the stream into train_data and val_data yourself")
    return data.split()


def _single(data: Any, name: str, as_stream: StreamReader) -> Single:
    if isinstance(data, Mixture):
        raise InputError(f"the task's {name} is a mixture, which has no end. Give its sources as a dict, by name")
    if isinstance(data, DataLoader):
        raise InputError(f"the task's {name} is a DataLoader. Give it loader.dataset")
    if isinstance(data, Mapping):
        raise InputError(f"the task's {name} is a mapping with the keys {list(data)[:8]}. Give it one split, or rows")
    is_stream = isinstance(data, IterableDataset | Stream) or not hasattr(data, "__len__")
    if isinstance(data, str | Iterator) or (
        is_stream and not isinstance(data, Stream) and not hasattr(data, "__iter__")
    ):
        raise InputError(
            f"the task's {name} is a {type(data).__name__}. Give a dataset, a list, or an iterable that can be read "
            "again for each epoch. trainer.source(PATH) reads files"
        )
    if is_stream:
        return (as_stream or _stream)(data)
    if len(data) == 0:
        raise InputError(f"the task's {name} is empty")
    return as_rows(data)


def _stream(data: Any) -> Stream:
    # Importing `datasets` takes a second, and an object of it cannot exist before it is imported.
    if "datasets" in sys.modules and type(data) is sys.modules["datasets"].IterableDataset:
        from trainer.data.pipeline import shards_of

        return Stream(shards_of(data))
    return data if isinstance(data, Stream) else Stream(own_shards(data))


def singles(data: Data) -> dict[str, Single]:
    return data.sources if isinstance(data, Mixture) else {"": data}


def fingerprint(data: Single) -> str:
    if isinstance(data, Stream):
        return f"{data.fingerprint()}, {data.holdout} the hold-out" if data.holdout else data.fingerprint()
    return rows_fingerprint(data)


def fingerprints(train: Data, val: dict[str, Single], by_length: bool = False) -> dict[str, Any]:
    """A mixture's sources stand apart, so that a resume can add one, drop one, or change their weights."""
    if not isinstance(train, Mixture):
        weights = getattr(train, "weights", None)
        drawn = "" if weights is None else f", weights {digest([weights])}"
        drawn += f", lengths {digest([getattr(train, 'lengths', None)])}" * by_length
        return {"train": fingerprint(train) + drawn, "val": validation_fingerprint(val)}
    sources = {SOURCE + name: fingerprint(source) for name, source in train.sources.items()}
    return {"train": "a mixture", "val": validation_fingerprint(val), WEIGHTS: train.shares} | sources


def validation_fingerprint(sets: dict[str, Single]) -> str | None:
    return (
        "; ".join(f"{name}: {fingerprint(data)}" if name else fingerprint(data) for name, data in sets.items()) or None
    )
