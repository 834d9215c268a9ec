"""Data too large to index: its shards, its hold-out, and one pass over it in order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch.overrides import TorchFunctionMode

from trainer.data.fingerprint import digest
from trainer.data.records import Tally
from trainer.data.units import OwnIterable, Reader, Unit, start, with_its_state
from trainer.errors import InputError
from trainer.messages import warn
from trainer.rules import current_rules
from trainer.seeding import derive

HOLDOUT_ROWS, HOLDOUT_UNITS, HOLDOUT_STRIDE = 1000, 25, 10
OPENING_ROWS = 64
Prepare = Callable[[list[Any], Tally], Sequence[Any]]


class Trial(NamedTuple):
    """What reading a stream's first rows twice has shown."""

    opening: str | None
    """Their digest, or None if they differed."""
    uses_a_device: bool


@dataclass
class Shards:
    """A dataset, taken apart."""

    units: Sequence[Unit]
    whole: Unit
    """The dataset as it was given, which is what validation reads."""
    one_lane_since: str | None = None
    """Why it is not split, and the remedy."""
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fingerprint_files: Callable[[], str] = str
    layout: str = ""
    """A digest of the shards' names and order, on which all processes must agree."""
    repeats_rows: bool = False
    stays_in_this_process: bool = False
    source: Any = None
    """The Source, if these are its own rows."""

    def opening(self, epoch: int) -> str:
        rows: list[Any] = []
        for unit in self.units:
            with closing(Reader(unit, start(), epoch, derive(0, "stream", epoch), skip_bad=True)) as reader:
                rows += reader.turn(OPENING_ROWS - len(rows), 1 << 26)[0]
            if not reader.has_ended or len(rows) == OPENING_ROWS:
                break
        return digest(rows, current_rules().reads_content)

    @cached_property
    def trial(self) -> Trial:
        if not self.whole.runs_own_code:
            return Trial("", False)
        with _DeviceSpy() as spy:
            opening = self.opening(0)
        if opening == self.opening(0):
            return Trial(opening, spy.saw_a_device)
        warn(
            "the stream gives other rows each time it is read, even with torch, NumPy and `random` seeded, so this "
            "run cannot be repeated or resumed exactly. Keep no state between rows, and draw from those global "
            "generators, best in the task's `transform`"
        )
        return Trial(None, spy.saw_a_device)


class _DeviceSpy(TorchFunctionMode):
    saw_a_device = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_a_device |= isinstance(result, torch.Tensor) and not result.is_cpu
        return result


def own_shards(data: Any) -> Shards:
    """Of an iterable that is not of `datasets`. It may share objects with the loop, so no worker gets a copy of it."""
    has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
    unit = with_its_state(data) if has_state else OwnIterable(data)
    since = "it is not of `datasets`. For lanes, make it with IterableDataset.from_generator and a list in gen_kwargs"
    shards = Shards([unit], unit, since, stays_in_this_process=True)
    if has_state and not unit.trusts_state:
        shards.warnings.append(
            "the stream's state_dict does not lead back to its place, or holds objects that a checkpoint cannot, so "
            "a resume reads the epoch again from its start"
        )
    return shards


@dataclass(frozen=True)
class Stream:
    shards: Shards
    prepare: Prepare | None = None
    """A window's rows, in reading order, to examples."""
    holdout: str | None = None
    """"without" leaves out the rows held for validation; "only" gives just those."""
    order_in_words: ClassVar[str | None] = None

    def own_order(self, config: Any, position: Any) -> Any:
        """A subclass may order its rows otherwise than by lanes."""
        return None

    def fingerprint(self) -> str:
        shards = self.shards
        parts = [shards.fingerprint_files(), shards.trial.opening]
        return ", ".join(filter(None, parts if shards.source else [f"stream of {len(shards.units):,}", *parts]))

    def split(self) -> tuple[Self, Self]:
        """Into training and validation."""
        shards = self.shards
        if shards.repeats_rows:
            raise InputError(
                'val_data="holdout" keeps rows back by their place, and this stream repeats its rows. Use trainer.mix '
                "for the repeating, or give the task separate val_data"
            )
        if isinstance(own := shards.whole, OwnIterable) and own.initial_state is not None:
            # Validation reads the same object in the middle of an epoch, so its state says nothing of training.
            unit = OwnIterable(own.data)
            shards = replace(shards, units=[unit], whole=unit)
        if shards.whole.runs_own_code and shards.opening(0) != shards.opening(1):
            raise InputError(
                'val_data="holdout" keeps rows back by their place, and this stream gives others in each epoch. '
                "Leave shuffling to the trainer and move other randomness into the task's transform, or give the task "
                "separate val_data"
            )
        return replace(self, shards=shards, holdout="without"), replace(self, shards=shards, holdout="only")

    def held(self, unit: int) -> range:
        """Every tenth of the first rows of some evenly spaced units: quick to read, and not just the data's start."""
        chosen = min(len(self.shards.units), HOLDOUT_UNITS)
        spacing = len(self.shards.units) // chosen
        if self.holdout is None or unit % spacing or unit // spacing >= chosen:
            return range(0)
        return range(unit // spacing % HOLDOUT_STRIDE, HOLDOUT_ROWS // chosen * HOLDOUT_STRIDE, HOLDOUT_STRIDE)

    def in_order(self, tally: Tally) -> Iterator[Any]:
        """One unshuffled pass."""
        rows = self._rows_in_order(tally)
        while chunk := list(itertools.islice(rows, 1000 if self.prepare else 1)):
            yield from self.prepare(chunk, tally) if self.prepare else chunk

    def _rows_in_order(self, tally: Tally) -> Iterator[Any]:
        for number, unit in enumerate(self.shards.units if self.holdout else [self.shards.whole]):
            held = self.held(number)
            if self.holdout != "only":
                yield from (row for at, row in enumerate(self._rows_of(unit, tally)) if at not in held)
            elif held:
                yield from itertools.islice(self._rows_of(unit, tally), held.start, held.stop, held.step)

    def _rows_of(self, unit: Unit, tally: Tally) -> Iterator[Any]:
        with closing(Reader(unit, start(), 0, derive(0, "stream", 0), tally.skip_bad)) as reader:
            for row in reader.rest():
                if reader.tally.counts:
                    tally.take_up(*reader.tally.hand_over())
                yield row
            tally.take_up(*reader.tally.hand_over())
