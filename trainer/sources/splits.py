"""From a recipe's settings to its training and validation sources, and from those to a task's data."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from trainer.data.holdout import SAME_DATA
from trainer.data.mixture import mix
from trainer.errors import InputError, suggestion
from trainer.messages import say
from trainer.rules import current_rules
from trainer.sources.groups import split_by_group
from trainer.sources.locate import Located, is_hub_name, locate, split_name
from trainer.sources.options import DataConfig, TextDataConfig
from trainer.sources.source import Source
from trainer.sources.split_names import mention_in, usual_name

Sources = tuple[Source, Source | None]


def choose_split(located: Located, where: str, given: str | None, *usual: str) -> str | None:
    names = list(located.splits)
    if given in names:
        return given
    if given and split_name(given) not in names:
        raise InputError(f"{where} has no split {given!r}, only {', '.join(names)}.{suggestion(given, names)}")
    return split_name(given) if given else next((name for name in usual if name in names), None)


def training_split(located: Located, where: str, given: str | None) -> str:
    only = list(located.splits)
    if len(only) > 1 and "train" not in only and not given:
        only = [name for name in only if _kind_of(name) == "train"]
    only = only if len(only) == 1 else []
    if (split := choose_split(located, where, given, "train", *only)) is None:
        raise InputError(f"{where} has the splits {', '.join(located.splits)}. Name one with --split")
    return split


def _kind_of(split: str) -> str:
    """`test` for test_sft."""
    return usual_name(mention_in(split).word)


def _beside(located: Located, training: str) -> Located:
    """With test_sft as the test split of train_sft."""
    splits = dict(located.splits)
    for name in located.splits if training != "train" and current_rules().matches_libraries else ():
        if _kind_of(name) and mention_in(name).rest == mention_in(training).rest and name != training:
            splits.setdefault(_kind_of(name), splits[name])
    return replace(located, splits=splits)


def open_sources(config: DataConfig, usual: str, by_line: bool = False) -> Sources:
    """The training source, and the validation source if there is one. For scoring, both are --val-data."""

    def source(located: Located, split: str) -> Source:
        return Source(located.splits[split], located, config, usual, by_line)

    want_images = usual == "parquet"
    val = None
    if (where := config.val_data) is not None:
        other = locate(where, config.subset if where == config.data else None, want_images)
        usual_first = sorted(other.splits, key=lambda name: name.lower().startswith("train"))
        val = source(other, choose_split(other, where, config.val_split, "validation", "test", *usual_first) or "")
        if config.data is None:
            return val, val
    if config.data is None:
        raise InputError("--data is missing. Give a file, a folder, a glob, a URL or a Hub name")
    located = locate(config.data, config.subset, want_images)
    split = training_split(located, config.data, config.split)
    located = _beside(located, split)
    train, usable = source(located, split), [name for name in _validating_splits(located, config) if name != split]
    if val is None and (val_split := choose_split(located, config.data, config.val_split, *usable)):
        if config.group_column:
            raise InputError(f"{config.data} has a validation split, so --group-column has nothing to decide. Drop it")
        val = source(located, val_split)
    if val is not None and val.fingerprint == train.fingerprint:
        say(SAME_DATA)
    return split_by_group(train, config.group_column) if config.group_column else (train, val)


def _validating_splits(located: Located, config: DataConfig) -> tuple[str, ...]:
    """A test split must not choose the model that it then scores."""
    rules, is_next = current_rules(), "test" in located.splits and "validation" not in located.splits
    chooses = rules.reads_content and (config._ends_with_the_best or bool(config.group_column))
    if is_next and not (config.val_data or config.val_split) and rules.decide("spares the test split", lambda: chooses):
        say("validation is held out of the training rows, so the test split stays unseen for `trainer evaluate --data`")
        return ()
    return "validation", "test"


@dataclass
class Splits:
    """Sources by name. One that stands alone has the empty name."""

    train: dict[str, Source]
    """Empty when a trained model is scored."""
    val: dict[str, Source | None]
    """None stands for rows held out of the training source of that name."""
    weights: Sequence[float]

    @property
    def all(self) -> list[Source]:
        return [source for source in (*self.train.values(), *self.val.values()) if source]

    def task_data(
        self, load: Callable[[Source, bool], Any], hold_out: Callable[[Source], tuple[Any, Any]]
    ) -> tuple[Any, Any]:
        """A task's train_data and val_data. `load` is told whether its source is for training."""
        train, val = {}, {}
        for name, source in self.val.items():
            if source is None:
                train[name], val[name] = hold_out(self.train[name])
            else:
                val[name] = load(source, False)
        train |= {name: load(source, True) for name, source in self.train.items() if name not in train}
        if len(train) > 1:
            return mix(train, dict(zip(self.train, self.weights, strict=True))), val.get("", val)
        return next(iter((train or val).values())), val.get("", val)


def open_splits(config: TextDataConfig, usual: str, by_line: bool = False) -> Splits:
    """Without --val-data, each training source brings a validation set of its own."""
    trained, scored = sources_by_name(config.data), sources_by_name(config.val_data)
    if len(trained) == 1:
        trained = {"": next(iter(trained.values()))}

    def opened(data: str | None, val_data: str | None) -> Sources:
        several = len(trained) > 1 and any(map(is_hub_name, trained.values()))
        own: Any = {"subset": None, "split": None} if several and not is_hub_name(data or "") else {}
        return open_sources(replace(config, data=data, val_data=val_data, **own), usual, by_line)

    if not scored or (list(scored) == [""] and len(trained) <= 1):
        pairs = {name: opened(trained.get(name), scored.get("")) for name in trained or [""]}
        train = {name: pairs[name][0] for name in trained}
        return Splits(train, {name: pair[1] for name, pair in pairs.items()}, config.data_weights)
    val = {name: opened(where if where in trained.values() else None, where)[1] for name, where in scored.items()}
    config = replace(config, val_split=None)
    return Splits({name: opened(where, None)[0] for name, where in trained.items()}, val, config.data_weights)


def sources_by_name(given: str | Sequence[str] | None) -> dict[str, str]:
    """NAME=WHERE names a source. Of several, the others are named after their files."""
    words = [given] if isinstance(given, str) else given or []
    found = [_name_and_place(word) for word in words]
    if len(found) == 1:
        return dict(found)
    names = [name or _stem(where) for name, where in found]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"several sources would be named {twice[0]!r}. Name each one, as in first={found[0][1]}")
    return {name: where for name, (_, where) in zip(names, found, strict=True)}


def _name_and_place(word: str) -> tuple[str, str]:
    named = re.fullmatch(r"([\w.-]+)=(.+)", word)
    # Partitioned data lies in folders such as lang=en.
    return (named[1], named[2]) if named and not glob.glob(word, recursive=True) else ("", word)


def _stem(where: str) -> str:
    parts = [part for part in PurePosixPath(where.partition("?")[0]).parts if not glob.has_magic(part)]
    return re.sub(r"[^\w-]+", "-", parts[-1].partition(".")[0] if parts else "") or "data"
