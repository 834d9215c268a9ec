"""The order of a stream in a run that release 1 began, so that it goes on with the examples it would have seen.

It has one lane, which every process reads. A user's dataset is one unit, and corrupt rows have row numbers too.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainer.config import Config
from trainer.data.fingerprint import digest, size_of
from trainer.data.records import Tally
from trainer.data.slots import Slots
from trainer.data.stream import OPENING_ROWS, Shards, Stream
from trainer.data.units import OwnIterable, Reader
from trainer.errors import InputError
from trainer.seeding import derive, permutation

_WINDOW_BYTES = 256 << 20


def stream_reader(record: dict[str, Any] | None) -> Callable[[Any], Stream] | None:
    """What makes streams of the data of the run with this config.json, if not today's lanes."""
    return Release1Stream.of if record and record["order"] == 1 else None


@dataclass(frozen=True)
class Release1Stream(Stream):
    opening: str | None = None
    """The digest of a user's dataset."""
    order_in_words = (
        "this run keeps the order of release 1, in one lane that every process reads; --lanes plays no part"
    )

    @staticmethod
    def of(data: Any) -> "Release1Stream":
        if isinstance(data, Stream):
            return Release1Stream(data.shards, data.prepare, data.holdout)
        stream = Release1Stream(Shards([unit := OwnIterable(data)], unit))
        return replace(stream, opening=digest(itertools.islice(stream.rows(0), OPENING_ROWS)))

    def own_order(self, config: Config, position: dict[str, Any] | None) -> "Release1Order":
        return Release1Order(self, config, position)

    def fingerprint(self) -> str:
        return f"stream, {self.opening}" if self.opening else self.shards.source.fingerprint

    def rows(self, unit: int, start: int = 0, epoch: int = 0, seed: int = 0) -> Iterator[Any]:
        if self.shards.source:
            return self.shards.source.units[unit].rows(start)
        place = {"read": start, "state": None, "since": start}
        return Reader(self.shards.whole, place, epoch, derive(seed, "stream", epoch), False).rest()

    def _rows_in_order(self, tally: Tally) -> Iterator[Any]:
        for unit in range(len(self.shards.units)):
            held = self.held(unit)
            if self.holdout != "only":
                yield from tally.sound(row for at, row in enumerate(self.rows(unit)) if at not in held)
            elif held:
                yield from tally.sound(itertools.islice(self.rows(unit), held.start, held.stop, held.step))


class Release1Order:
    """The position is the cursor before a window, and the offset into it."""

    def __init__(self, stream: Release1Stream, config: Config, state: dict[str, Any] | None) -> None:
        self._stream, self._config, self._examples = stream, config, state["examples"] if state else 0
        start: Any = {"epoch": 0, "window": 0, "opened": 0, "reading": [], "counts": {}, "offset": 0, "check": None}
        self._cursor: dict[str, Any] = copy.deepcopy(state["lanes"][0]) if state else start
        self._offset, self._check = self._cursor.pop("offset"), self._cursor.pop("check")
        self._before, self._tally = self._cursor, Tally(config.skip_bad_rows)
        self._tally.counts.update(self._cursor["counts"])
        self._readers: dict[int, Iterator[Any]] = {}
        self._window: list[Any] | None = None

    def position(self) -> dict[str, Any]:
        lane = self._before | {"offset": self._offset, "check": self._check}
        return {"kind": "stream", "examples": self._examples, "counts": dict(self._tally.counts), "lanes": [lane]}

    def fill(self, wanted: range, slots: Slots, _still_wanted: float) -> None:
        batch: list[Any] = []
        first_epoch = self._cursor["epoch"]
        while len(batch) < len(wanted):
            if self._window is None or self._offset >= len(self._window):
                if self._cursor["epoch"] > first_epoch + len(batch) + 1:
                    raise InputError("a whole pass over the training stream gave no example. Give data with rows")
                self._next_window()
            taken = (self._window or [])[self._offset : self._offset + len(wanted) - len(batch)]
            batch, self._offset = batch + taken, self._offset + len(taken)
        self._examples += len(batch)
        spares = [[*batch, *(self._window or [])[-16:]]] * len(slots.mine) if self._config.skip_bad_rows else None
        slots.put(slots.mine, batch[slots.mine.start : slots.mine.stop], spares)

    def _next_window(self) -> None:
        stream, cursor = self._stream, self._cursor
        self._before = copy.deepcopy(cursor) | {"counts": dict(self._tally.counts)}
        rows = list(self._tally.sound(self._read()))
        check = f"{len(rows)}-{digest(rows[:: max(1, len(rows) // 8)])}"
        if self._window is not None:
            self._offset = 0
        elif self._check not in (None, check):
            raise InputError(
                "the stream gives other rows than it gave before the checkpoint, so the run cannot go on where it "
                "was. Restore the data, or start from its weights with --init-from and another --out"
            )
        examples = stream.prepare(rows, self._tally) if stream.prepare else rows
        order = permutation(len(examples), self._config.seed, "window", cursor["epoch"], cursor["window"])
        self._window, self._check = [examples[index] for index in order.tolist()], check
        cursor["window"] += 1
        if cursor["opened"] == len(stream.shards.units) and not cursor["reading"]:
            cursor.update(epoch=cursor["epoch"] + 1, window=0, opened=0)

    def _read(self) -> list[Any]:
        stream, config, cursor = self._stream, self._config, self._cursor
        units = permutation(len(stream.shards.units), config.seed, "units", cursor["epoch"]).tolist()
        sharing, rows, size = min(config.shuffle_units, len(units)), list[Any](), 0
        while len(rows) < config.shuffle_window and size < _WINDOW_BYTES:
            while len(cursor["reading"]) < sharing and cursor["opened"] < len(units):
                cursor["reading"].append([units[cursor["opened"]], 0])
                cursor["opened"] += 1
            if not cursor["reading"]:
                break
            unit, read = cursor["reading"].pop(0)
            if unit not in self._readers:
                self._readers[unit] = stream.rows(unit, read, cursor["epoch"], config.seed)
            most_rows = min(len(rows) - (-config.shuffle_window // sharing), config.shuffle_window)
            most_bytes, held = size + _WINDOW_BYTES // sharing, stream.held(unit)
            for number, row in enumerate(self._readers[unit], read):
                if number not in held:
                    rows.append(row)
                    size += size_of(row)
                    if len(rows) >= most_rows or size >= most_bytes:
                        cursor["reading"].append([unit, number + 1])
                        break
            else:
                del self._readers[unit]
        return rows
