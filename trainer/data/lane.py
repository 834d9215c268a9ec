"""One lane of a stream: its share of an epoch's units, read in windows that are shuffled."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.data.fingerprint import digest
from trainer.data.records import Tally
from trainer.data.sortedness import classes_in
from trainer.data.stream import Stream
from trainer.data.units import Reader, start
from trainer.seeding import derive, permutation

WINDOW_BYTES = 256 << 20
_LEAST_WINDOW_ROWS = 256

Cursor = dict[str, Any]
"""All that is needed to read a window: its `epoch` and number, the units `opened`, and the places of those `open`."""
Summary = dict[str, Any]
"""What every process knows of a window, whether it reads it or not."""


def first_cursor(epoch: int = 0, state: Any = None) -> Cursor:
    return {"epoch": epoch, "window": 0, "opened": 0, "open": [], "state": state}


def window_of(cursor: Cursor) -> tuple[int, int]:
    return cursor["epoch"], cursor["window"]


@dataclass
class Window:
    examples: list[Any]
    summary: Summary


@lru_cache(maxsize=16)
def _unit_order(units: int, seed: int, epoch: int) -> list[int]:
    return permutation(units, seed, "units", epoch).tolist()


class Lane:
    """It reads the window at any cursor. From one window to the next its units stay open."""

    def __init__(self, stream: Stream, config: Config, number: int, lanes: int, label: str | int | None) -> None:
        self._stream, self._number, self._lanes, self._label = stream, number, lanes, label
        self._seed, self._skip_bad = config.seed, config.skip_bad_rows
        self._rows = max(-(-config.shuffle_window // lanes), min(config.shuffle_window, _LEAST_WINDOW_ROWS))
        self._bytes, self._open_units = WINDOW_BYTES // lanes, -(-config.shuffle_units // lanes)
        self._readers: dict[int, Reader] = {}
        self._follows: tuple[int, int] | None = None

    def read(self, cursor: Cursor) -> Window:
        if self._follows != window_of(cursor):
            self.close()
        self._follows, tally = None, Tally(self._skip_bad, quiet=True)
        rows, after = self._fill(cursor, tally)
        self._follows = window_of(after)
        check = f"{len(rows)}-{digest(rows[:: max(1, len(rows) // 8)])}"
        examples = self._stream.prepare(rows, tally) if self._stream.prepare else rows
        summary = {"size": len(examples), "check": check, "after": after}
        summary |= {"counts": dict(tally.counts), "causes": tally.causes}
        if self._label is not None and cursor["epoch"] == 0:
            units_left = after["epoch"] == 0 and after["opened"] < len(self._units(0))
            summary["classes"] = classes_in(examples, self._label, cursor["window"], units_left)
        # A bit generator's stream is frozen like RandomState's, and this takes a tenth of the time to seed.
        draws = np.random.PCG64(derive(self._seed, "window", self._number, *window_of(cursor))).random_raw(
            len(examples)
        )
        order = np.argsort(draws)
        return Window([examples[index] for index in order.tolist()], summary)

    def _units(self, epoch: int) -> list[int]:
        """The lanes that have one unit more are spread evenly, and so over the processes too."""
        order = _unit_order(len(self._stream.shards.units), self._seed, epoch)
        return order[self._number * len(order) // self._lanes : (self._number + 1) * len(order) // self._lanes]

    def _fill(self, cursor: Cursor, tally: Tally) -> tuple[list[Any], Cursor]:
        """The open units take turns."""
        epoch, opened, waiting = cursor["epoch"], cursor["opened"], list(cursor["open"])
        units, rows, size, state = self._units(epoch), list[Any](), 0, None
        sharing = min(self._open_units, len(units))
        while len(rows) < self._rows and size < self._bytes and (waiting or opened < len(units)):
            while len(waiting) < sharing and opened < len(units):
                waiting.append([units[opened], start(cursor["state"])])
                opened += 1
            unit, place = waiting.pop(0)
            if unit not in self._readers:
                seed = derive(self._seed, "stream", epoch, unit)
                self._readers[unit] = Reader(self._stream.shards.units[unit], place, epoch, seed, self._skip_bad)
            reader, most_rows = self._readers[unit], min(-(-self._rows // sharing), self._rows - len(rows))
            more, more_bytes = reader.turn(most_rows, self._bytes / sharing, self._stream.held(unit))
            rows, size = rows + more, size + more_bytes
            tally.take_up(*reader.tally.hand_over())
            if reader.has_ended:
                state = self._readers.pop(unit).state_for_the_next_epoch()
            else:
                waiting.append([unit, reader.place])
        if not waiting and opened == len(units):
            return rows, first_cursor(epoch + 1, state)
        return rows, {"epoch": epoch, "window": cursor["window"] + 1, "opened": opened, "open": waiting, "state": None}

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()
