"""The parts of a stream that open by themselves, and an open one with a place that it can be opened at again."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from trainer import tree
from trainer.data.fingerprint import digest, size_of
from trainer.data.records import Tally
from trainer.errors import TrainerError
from trainer.seeding import borrowed_globals, global_state, seed_globals, set_global_state

Cursor = dict[str, Any]
"""`read` rows are behind it: those up to the unit's own `state`, and `since` more, which reopening reads again."""
_END = object()
_ROWS_A_MEASUREMENT = 32


@dataclass
class Pass:
    """One reading of a unit."""

    rows: Iterator[Any]
    state: Callable[[], Any] | None = None
    """None where a place can only be reached by reading up to it."""
    files: Sequence[Any] = ()
    """Files that are read by code that would not notice a change to them."""
    name: str = ""


class Unit(Protocol):
    @property
    def runs_own_code(self) -> bool:
        """Whether the user's code is involved, which may draw from the global generators."""

    def open(self, state: Any, epoch: int, tally: Tally) -> Pass: ...


def start(state: Any = None) -> Cursor:
    return {"read": 0, "state": state, "since": 0}


class Reader:
    """An open unit, with a state of the global generators to itself. It is always one row ahead of its place.

    That row shows when the unit has ended. It also means that all that reopening reads has been counted before.
    """

    def __init__(self, unit: Unit, place: Cursor, epoch: int, seed: int, skip_bad: bool) -> None:
        self.place, self.tally = place, Tally(skip_bad, quiet=True)
        self._unit, self._pass = unit, Pass(iter(()))
        self._chunk: tuple[int, list[Any]] = place["read"], []
        """The rows before those that are being read, and those. An error is placed by them."""
        if unit.runs_own_code:
            with borrowed_globals():
                seed_globals(seed)
                self._undrawn, self._generators = _generators_digest(), place.get("generators") or global_state()
        with self._reading():
            self._pass = unit.open(place["state"], epoch, self.tally)
            deque(itertools.islice(self._pass.rows, place["since"]), maxlen=0)
            self._next = next(self._pass.rows, _END)
        if place["read"]:
            self.tally.hand_over()

    @property
    def has_ended(self) -> bool:
        return self._next is _END

    def turn(self, most_rows: int, most_bytes: float, held: range = range(0)) -> tuple[list[Any], int]:
        """The next rows, without those whose numbers are in `held`, and roughly their bytes."""
        rows: list[Any] = []
        size, read, source = 0, self.place["read"], self._pass.rows
        with self._reading():
            while not self.has_ended and len(rows) < most_rows and size < most_bytes:
                each = max(size_of(self._next), 1)
                count = max(1, int(min(_ROWS_A_MEASUREMENT, most_rows - len(rows), (most_bytes - size) / each)))
                self._chunk = read, (chunk := [self._next])
                chunk.extend(itertools.islice(source, count - 1))
                rows += [row for at, row in enumerate(chunk, read) if at not in held] if read < held.stop else chunk
                size, read = size + each * len(chunk), read + len(chunk)
                if len(rows) >= most_rows or size >= most_bytes:
                    self.place = self._place_at(read)
                self._next = next(source, _END)
        return rows, size

    def _place_at(self, read: int) -> Cursor:
        if self._pass.state is not None:
            if not self._unit.runs_own_code or _generators_digest() == self._undrawn:
                return {"read": read, "state": self._pass.state(), "since": 0}
            if isinstance(self._unit, OwnIterable):
                return {"read": read, "state": self._pass.state(), "since": 0, "generators": global_state()}
        # `datasets` reaches a state by running some code again, which would then draw other numbers.
        return self.place | {"read": read, "since": self.place["since"] + read - self.place["read"]}

    def state_for_the_next_epoch(self) -> Any:
        """A user's iterable may count its passes itself."""
        return self._pass.state() if isinstance(self._unit, OwnIterable) and self._pass.state else None

    def rest(self) -> Iterator[Any]:
        while not self.has_ended:
            yield from self.turn(64, 1 << 24)[0]

    def close(self) -> None:
        with suppress(Exception), self._reading():
            getattr(self._pass.rows, "close", bool)()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            if not self._unit.runs_own_code:
                yield
                return
            with borrowed_globals():
                set_global_state(self._generators)
                yield
                self._generators = global_state()
        except Exception as error:
            if not isinstance(error, TrainerError):
                shard, given = self._pass.name or "one of its shards", self._chunk[0] + len(self._chunk[1])
                error.add_note(f"while reading a stream, after {shard} had given {given:,} rows")
            raise
        finally:
            for file in self._pass.files:
                file.require_unchanged()


def _generators_digest() -> str:
    state = global_state()
    return digest([list(state["python"][1]), state["python"][2], state["numpy"], state["torch"]])


@dataclass(frozen=True)
class OwnIterable:
    """A torch IterableDataset, or anything else that can be iterated again for each epoch."""

    data: Any
    initial_state: Any = None
    """What each first pass starts from, if it has a state. Reading may move it."""
    trusts_state: bool = False
    runs_own_code = True

    def open(self, state: Any, epoch: int, tally: Tally) -> Pass:
        if not self.trusts_state:
            return Pass(self._rows(self.initial_state, epoch))
        return Pass(self._first_with_rows(state, epoch), lambda: copy.deepcopy(self.data.state_dict()))

    def _first_with_rows(self, state: Any, epoch: int) -> Iterator[Any]:
        """From the state at the end of a pass, some iterables give the next pass, and others first an empty one."""
        for loaded in (self.initial_state,) if state is None else (state, None, self.initial_state):
            rows = self._rows(loaded, epoch)
            if (first := next(rows, _END)) is not _END:
                yield first
                yield from rows
                return

    def _rows(self, state: Any, epoch: int) -> Iterator[Any]:
        if state is not None:
            self.data.load_state_dict(copy.deepcopy(state))
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)
        return iter(self.data)


def with_its_state(data: Any) -> OwnIterable:
    """Its state_dict is used if a checkpoint can hold it, and a trial shows that it leads back to the same rows."""
    unit = OwnIterable(data)
    with suppress(Exception):  # a fault in its rows is reported when training reads them
        unit = OwnIterable(data, copy.deepcopy(data.state_dict()))
        trusting = OwnIterable(data, unit.initial_state, trusts_state=True)
        reader = Reader(trusting, start(), 0, 0, True)
        reader.turn(3, float("inf"))
        place, following = reader.place, digest(reader.turn(8, float("inf"))[0])
        reader.close()
        tree.encode(place, "", {})
        if digest(Reader(trusting, place, 0, 0, True).turn(8, float("inf"))[0]) == following:
            return trusting
    return unit
