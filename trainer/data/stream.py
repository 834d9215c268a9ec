"""Data too large to index, shuffled in windows, with a position that resumes exactly.

A stream is a list of units that open independently. Each epoch permutes them; a few at a time take turns to fill a
window; the window is permuted. The position is the state before the window, and the offset into it.
"""

import atexit
import copy
import itertools
import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from trainer.config import Config
from trainer.data.fingerprint import digest, size_of
from trainer.errors import BadRecord, InputError
from trainer.messages import tallies, warn
from trainer.seeding import borrowed_globals, derive, global_state, permutation, seed_globals, set_global_state

WINDOW_BYTES = 256 << 20
HOLDOUT_ROWS, HOLDOUT_UNITS, HOLDOUT_STRIDE = 1000, 25, 10
SKIPPED = "skipped_rows"
_EXIT_WAIT_SECONDS = 10


class Unit(Protocol):
    def rows(self, start: int = 0, epoch: int = 0, seed: int = 0) -> Generator[Any]:
        """The rows from number `start` on, with a BadRecord in place of each corrupt one."""


@dataclass(frozen=True)
class Stream:
    units: Sequence[Unit]
    fingerprint: str
    prepare: Callable[[list[Any], Counter[str]], Sequence[Any]] | None = None
    """A window's rows, in reading order, to examples. It counts what it drops or cuts."""
    holdout: str | None = None
    """"without" leaves out the rows held for validation; "only" gives just those."""
    in_background: bool = True

    def split(self) -> tuple["Stream", "Stream"]:
        if isinstance(unit := self.units[0], OwnUnit) and unit.opening(0) != unit.opening(1):
            raise InputError(
                'val_data="holdout" keeps rows back by their place, and this stream gives others in each epoch. '
                "Take its own shuffling out, since the trainer shuffles, or give the task separate val_data"
            )
        return replace(self, holdout="without"), replace(self, holdout="only")

    def held(self, unit: int) -> range:
        """Every tenth of the first rows of some evenly spaced units: quick to read, and not just the data's start."""
        chosen = min(len(self.units), HOLDOUT_UNITS)
        spacing = len(self.units) // chosen
        if self.holdout is None or unit % spacing or unit // spacing >= chosen:
            return range(0)
        return range(unit // spacing % HOLDOUT_STRIDE, HOLDOUT_ROWS // chosen * HOLDOUT_STRIDE, HOLDOUT_STRIDE)

    def in_order(self, skip_bad: bool, counts: Counter[str]) -> Iterator[Any]:
        """One unshuffled pass."""
        rows = good_rows(self._raw_rows(), skip_bad, counts)
        while chunk := list(itertools.islice(rows, 1000 if self.prepare else 1)):
            yield from self.prepare(chunk, counts) if self.prepare else chunk

    def _raw_rows(self) -> Iterator[Any]:
        for number, unit in enumerate(self.units):
            held = self.held(number)
            if self.holdout != "only":
                yield from (row for at, row in enumerate(unit.rows()) if at not in held)
            elif held:
                yield from itertools.islice(unit.rows(), held.start, held.stop, held.step)


def good_rows(rows: Iterator[Any], skip_bad: bool, counts: Counter[str]) -> Iterator[Any]:
    for row in rows:
        if not isinstance(row, BadRecord):
            yield row
        elif skip_bad:
            note_skipped(str(row), counts)
        else:
            raise row.refusal()


def note_skipped(cause: str, counts: Counter[str]) -> None:
    counts[SKIPPED] += 1
    if counts[SKIPPED] <= 5:
        warn(f"skipped: {cause}" + ("; further ones are only counted" if counts[SKIPPED] == 5 else ""))


class OwnUnit:
    """A user's iterable. It may draw from the global generators, so it gets a state of them to itself."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def rows(self, start: int = 0, epoch: int = 0, seed: int = 0) -> Generator[Any]:
        if hasattr(self._data, "set_epoch"):
            self._data.set_epoch(epoch)
        with borrowed_globals():
            seed_globals(derive(seed, "stream", epoch))
            rows = itertools.islice(iter(self._data), start, None)
            state = global_state()
        while True:
            with borrowed_globals():
                set_global_state(state)
                chunk = list(itertools.islice(rows, 64))
                state = global_state()
            if not chunk:
                return
            yield from chunk

    def opening(self, epoch: int) -> str:
        """A digest of an epoch's first rows."""
        return digest(itertools.islice(self.rows(0, epoch), 64))


def own_stream(data: Any) -> Stream:
    unit = OwnUnit(data)
    # In the foreground, since a thread would share the global generators with the model.
    return Stream([unit], f"stream, {unit.opening(0)}", in_background=False)


@dataclass
class _Cursor:
    """All that is needed to read a window again."""

    epoch: int = 0
    window: int = 0
    opened: int = 0
    """How many of this epoch's units have been opened."""
    reading: list[list[int]] = field(default_factory=list)
    """[unit, rows read] for each open unit; the first has the next turn."""
    counts: dict[str, int] = field(default_factory=dict)


@dataclass
class Window:
    before: _Cursor
    examples: Sequence[Any]
    counts: dict[str, int]
    units_left: bool
    """Whether the epoch has units that this window could not draw from."""
    rows_left: bool
    check: str


@dataclass
class StreamPosition:
    examples: int
    cursor: _Cursor
    offset: int
    check: str
    counts: dict[str, int]
    spares: list[Any]
    """A few more of the window's examples, to stand in for corrupt ones."""

    def state(self) -> dict[str, Any]:
        lane = asdict(self.cursor) | {"offset": self.offset, "check": self.check}
        return {"kind": "stream", "examples": self.examples, "lanes": [lane]}


class StreamOrder:
    def __init__(self, stream: Stream, config: Config, inspect: Callable[[Window], None] | None = None) -> None:
        self._stream, self._config, self._inspect = stream, config, inspect

    def batches(self, state: dict[str, Any] | None, size: int) -> Iterator[tuple[list[Any], StreamPosition]]:
        """Global batches, cut across the ends of windows and epochs, each with the position after it."""
        lane = copy.deepcopy(state["lanes"][0]) if state else {}
        seen, offset, check = state["examples"] if state else 0, lane.pop("offset", 0), lane.pop("check", None)
        windows = self._windows(_Cursor(**lane))
        batch: list[Any] = []
        for window in _one_ahead(windows) if self._stream.in_background else windows:
            if check not in (None, window.check):
                raise InputError(
                    "the stream gives other rows than it gave before the checkpoint, so the run cannot go on where it "
                    "was. Restore the data, or start from its weights with --init-from and another --out"
                )
            if self._inspect:
                self._inspect(window)
            at, examples = window.before, window.examples
            order = permutation(len(examples), self._config.seed, "window", at.epoch, at.window).tolist()
            spares = [examples[index] for index in order[-16:]]
            while offset < len(order):
                taken = order[offset : offset + size - len(batch)]
                batch += [examples[index] for index in taken]
                offset += len(taken)
                if len(batch) == size:
                    seen += size
                    yield batch, StreamPosition(seen, at, offset, window.check, window.counts, spares)
                    batch = []
            offset, check = 0, None
            del window, examples

    def _windows(self, cursor: _Cursor) -> Generator[Window]:
        found = cursor.window > 0
        readers: dict[int, Generator[Any]] = {}
        try:
            while True:
                window = self._read_window(cursor, readers)
                found |= len(window.examples) > 0
                yield window
                cursor.window += 1
                if not window.rows_left:
                    if not found:
                        counts = f" ({tallies(window.counts)})" if window.counts else ""
                        raise InputError(
                            f"a whole pass over the training stream gave no example{counts}. Give data with usable "
                            "rows, enough of them to hold some out, that can be read again for each epoch"
                        )
                    cursor, found = _Cursor(epoch=cursor.epoch + 1, counts=cursor.counts), False
                del window
        finally:
            for reader in readers.values():
                reader.close()

    def _read_window(self, cursor: _Cursor, readers: dict[int, Generator[Any]]) -> Window:
        """Read the window at `cursor`, and move the cursor past its rows."""
        stream, config = self._stream, self._config
        before, counts = copy.deepcopy(cursor), Counter(cursor.counts)
        units = permutation(len(stream.units), config.seed, "units", cursor.epoch)
        sharing = min(config.shuffle_units, len(units))
        turn_rows, turn_bytes = -(-config.shuffle_window // sharing), WINDOW_BYTES // sharing
        rows: list[Any] = []
        total_bytes = 0
        while len(rows) < config.shuffle_window and total_bytes < WINDOW_BYTES:
            while len(cursor.reading) < sharing and cursor.opened < len(units):
                cursor.reading.append([int(units[cursor.opened]), 0])
                cursor.opened += 1
            if not cursor.reading:
                break
            unit, read = cursor.reading.pop(0)
            if unit not in readers:
                readers[unit] = stream.units[unit].rows(read, cursor.epoch, config.seed)
            held = stream.held(unit)
            row_limit, byte_limit = min(len(rows) + turn_rows, config.shuffle_window), total_bytes + turn_bytes
            for read, row in enumerate(readers[unit], read + 1):  # noqa: B020
                if held and read - 1 in held:
                    continue
                rows.append(row)
                total_bytes += size_of(row)
                if len(rows) >= row_limit or total_bytes >= byte_limit:
                    cursor.reading.append([unit, read])
                    break
            else:
                del readers[unit]
        rows = list(good_rows(iter(rows), config.skip_bad_rows, counts))
        check = f"{len(rows)}-{digest(rows[:: max(1, len(rows) // 8)])}"
        examples = stream.prepare(rows, counts) if stream.prepare else rows
        cursor.counts = dict(counts)
        units_left = cursor.opened < len(units)
        return Window(before, examples, cursor.counts, units_left, units_left or bool(cursor.reading), check)


def _one_ahead(windows: Generator[Window]) -> Iterator[Window]:
    """Reads the next window in a thread while this one is used."""
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    ready: queue.SimpleQueue[Window | BaseException] = queue.SimpleQueue()

    def read() -> None:
        try:
            while wanted.get():
                ready.put(next(windows))
        except BaseException as error:
            ready.put(error)
        windows.close()
        atexit.unregister(end)

    def end() -> None:
        """Python aborts if it shuts down while a thread is inside pyarrow. A read that hangs is not waited for."""
        wanted.put(False)
        reader.join(_EXIT_WAIT_SECONDS)

    reader = threading.Thread(target=read, name="stream", daemon=True)
    atexit.register(end)
    reader.start()
    try:
        wanted.put(True)
        while not isinstance(item := ready.get(), BaseException):
            wanted.put(True)
            yield item
        raise item
    finally:
        wanted.put(False)
