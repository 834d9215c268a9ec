"""Which lane fills which slot of a global batch, and which process reads which lane.

The lanes that still have examples share a batch's slots in order, so a process needs only the lanes of its own slots.
A lane that has ended gives its slots to the others, and the next epoch begins when all have ended. For that every
process must know each window's size, so whoever reads a window publishes a summary of it. No row travels.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trainer.config import Config
from trainer.data.lane import Cursor, Lane, Summary, first_cursor, window_of
from trainer.data.readers import Readers
from trainer.data.records import Tally
from trainer.data.slots import Layout, Slots
from trainer.data.sortedness import SortednessWatch
from trainer.data.stream import Stream, Trial
from trainer.errors import InputError
from trainer.messages import tallies, warn
from trainer.parallel.ranks import Ranks

_SPARES = 4


def lane_count(stream: Stream, config: Config) -> int:
    return min(config.lanes, len(stream.shards.units))


@dataclass
class _Track:
    """Where a lane stands. Up to `published` it is the same on every process."""

    cursor: Cursor
    """Of the window that it is in."""
    offset: int = 0
    check: str | None = None
    """That window's digest, once it has been entered."""
    published: deque[Summary] = field(default_factory=deque)
    """That window, and perhaps the next."""
    here: dict[tuple[int, int], list[Any]] = field(default_factory=dict)
    """Those windows' examples, if this process has read them."""
    at_hand: Sequence[Any] = ()
    """Those of the window that it is in, if they need no spares."""
    last_read_here: tuple[int, int] | None = None

    @property
    def unpublished(self) -> Cursor:
        return self.published[-1]["after"] if self.published else self.cursor

    @property
    def ready(self) -> int:
        return sum(window["size"] for window in self.published) - self.offset if self.published else 0

    def move_on(self) -> None:
        self.here.pop(window_of(self.cursor), None)
        self.cursor, self.offset, self.check, self.at_hand = self.published.popleft()["after"], 0, None, ()


class LaneOrder:
    def __init__(
        self, stream: Stream, config: Config, label: Any, state: dict[str, Any] | None, ranks: Ranks, readers: Readers
    ) -> None:
        count, shards = lane_count(stream, config), stream.shards
        if len(set(ranks.gather(shards.layout))) > 1:
            raise InputError(
                "the processes built different streams, so rows would be lost or repeated. Give each the same shards "
                "in the same order, with a seed for every shuffle, and leave it to the trainer to share them out"
            )
        # Every process reads the only lane, and so has nothing to be told.
        self._ranks, self._readers, self._config = ranks if count > 1 else Ranks(alone=True), readers, config
        trial = Trial(*self._ranks.on_main(lambda: shards.trial))
        self._keys = [readers.add(Lane(stream, config, n, count, label), shards, trial[1]) for n in range(count)]
        self._is_repeatable, self._sortedness = trial.opening is not None, SortednessWatch()
        state = state or {"examples": 0, "epoch": 0, "epoch_began": 0, "counts": {}, "lanes": [{}] * count}
        self._examples, self._epoch, self._epoch_began = state["examples"], state["epoch"], state["epoch_began"]
        self._tally = Tally(config.skip_bad_rows)
        self._tally.counts.update(state["counts"])
        self._tracks = [_Track(**({"cursor": first_cursor()} | lane)) for lane in state["lanes"]]
        self._planned = 0.0
        self._lay_out()

    def position(self) -> dict[str, Any]:
        return {
            "kind": "lanes",
            "examples": self._examples,
            "epoch": self._epoch,
            "epoch_began": self._epoch_began,
            "counts": dict(self._tally.counts),
            "lanes": [{"cursor": track.cursor, "offset": track.offset, "check": track.check} for track in self._tracks],
        }

    def fill(self, wanted: Sequence[int], slots: Slots, still_wanted: float) -> None:
        """`still_wanted` is about how many examples the rest of the run needs, which bounds the reading ahead."""
        self._planned = self._examples + still_wanted
        while wanted:
            unfilled = self._fill_from_live_lanes(wanted, slots)
            if self._a_lane_has_ended:
                if all(track.cursor["epoch"] > self._epoch for track in self._tracks):
                    self._begin_an_epoch()
                self._lay_out()
            wanted = unfilled

    def _fill_from_live_lanes(self, wanted: Sequence[int], slots: Slots) -> list[int]:
        """It returns the slots of lanes that ended."""
        ends, is_whole = self._layout.ends(slots.first, slots.size), len(wanted) == slots.size
        unfilled, first, low, high = list[int](), 0, slots.mine.start, slots.mine.stop
        for lane, end in zip(
            self._layout.lanes, ends if is_whole else map(partial(bisect_left, wanted), ends), strict=True
        ):
            track = self._tracks[lane]
            if is_whole and low <= first and end <= high and track.offset + end - first < len(track.at_hand):
                # The usual case. With many lanes and cheap rows, `_take` would cost as much as the reading.
                slots.items[first - low : end - low] = track.at_hand[track.offset : track.offset + end - first]
                track.offset += end - first
                self._examples += end - first
            elif first < end:
                unfilled += wanted[first + self._take(lane, wanted[first:end], slots) : end]
            first = end
        return unfilled

    def _lay_out(self) -> None:
        self._layout = Layout([track.cursor["epoch"] == self._epoch for track in self._tracks])
        self._a_lane_has_ended = False

    def _begin_an_epoch(self) -> None:
        if self._examples == self._epoch_began:
            counts = f" ({tallies(self._tally.counts)})" if self._tally.counts else ""
            raise InputError(
                f"a whole pass over the training stream gave no example{counts}. Give data with usable rows, enough "
                "of them to hold some out, that can be read again for each epoch"
            )
        self._epoch, self._epoch_began = self._epoch + 1, self._examples

    def _take(self, lane: int, wanted: Sequence[int], slots: Slots) -> int:
        """Fill the first of these slots, as many as the lane has examples for in this epoch."""
        track, taken = self._tracks[lane], 0
        while taken < len(wanted) and track.cursor["epoch"] == self._epoch:
            if not track.published:
                self._publish()
            window = track.published[0]
            if track.check is None:
                track.check = window["check"]
                self._tally.take_up(window["counts"], window["causes"])
            count = max(0, min(len(wanted) - taken, window["size"] - track.offset))
            self._deliver(lane, wanted[taken : taken + count], slots)
            track.offset, taken, self._examples = track.offset + count, taken + count, self._examples + count
            # A lane stays in a used-up window until it must go on, so that a checkpoint has a digest to check.
            if track.offset >= window["size"] and (taken < len(wanted) or window["after"]["epoch"] > self._epoch):
                track.move_on()
                self._a_lane_has_ended |= track.cursor["epoch"] > self._epoch
        return taken

    def _deliver(self, lane: int, filled: Sequence[int], slots: Slots) -> None:
        track = self._tracks[lane]
        first, end = bisect_left(filled, slots.mine.start), bisect_left(filled, slots.mine.stop)
        if first == end:
            return
        if (examples := track.here.get(window_of(track.cursor))) is None:
            read_the_last = track.last_read_here == (self._epoch, track.cursor["window"] - 1)
            self._require_same(track.check, self._read(lane, track.cursor)["check"])
            examples = track.here[window_of(track.cursor)]
            if read_the_last and (after := track.published[0]["after"])["epoch"] == self._epoch:
                self._readers.ask(self._keys[lane], after)
        at, count = track.offset + first, end - first
        if len(examples) < at + count:  # a stream that is not repeatable gave this process fewer rows
            if not examples:
                raise InputError("the stream gives one process rows and another none. Make it repeatable")
            examples = examples * -(-(at + count) // len(examples))
        spares = None
        if self._config.skip_bad_rows:
            spares = [[examples[(at + n + k) % len(examples)] for k in range(1, _SPARES + 1)] for n in range(count)]
        elif len(examples) == track.published[0]["size"]:
            track.at_hand = examples
        slots.put(filled[first:end], examples[at : at + count], spares)

    def _read(self, lane: int, cursor: Cursor) -> Summary:
        window, track = self._readers.get(self._keys[lane], cursor), self._tracks[lane]
        track.here[window_of(cursor)], track.last_read_here = window.examples, window_of(cursor)
        return window.summary

    def _publish(self) -> None:
        """Every process gets here at the same slot of the same batch."""
        live, ranks = self._layout.lanes, self._ranks
        wants_more = self._wants_more()
        due = [lane for lane in live if self._is_due(self._tracks[lane], wants_more)]
        mine, owned = self._layout.of_process(ranks.rank, ranks.size)

        def read() -> list[tuple[int, Summary]]:
            cursors = {lane: self._tracks[lane].unpublished for lane in due if lane in mine}
            for lane, cursor in cursors.items():
                self._readers.ask(self._keys[lane], cursor)
            summaries = {lane: self._read(lane, cursor) for lane, cursor in cursors.items()}
            return [(lane, summary) for lane, summary in summaries.items() if lane in owned]

        for lane, summary in (pair for pairs in ranks.each(read) for pair in pairs):
            track = self._tracks[lane]
            if not track.published:
                self._require_same(track.check, summary["check"])
            track.published.append(summary)
        self._read_ahead(mine)
        self._watch_the_classes(live)

    def _is_due(self, track: _Track, wants_more: bool) -> bool:
        """Lanes that will soon need a window get it now, so that processes read at the same time and not in turn."""
        if track.unpublished["epoch"] > self._epoch or len(track.published) > 1:
            return False
        return not track.ready or (self._ranks.size > 1 and wants_more and track.ready <= track.offset)

    def _wants_more(self) -> bool:
        return self._examples + sum(track.ready for track in self._tracks) + 1 <= self._planned

    def _read_ahead(self, mine: set[int]) -> None:
        if not self._wants_more():
            return
        epoch = min(track.unpublished["epoch"] for track in self._tracks)
        if epoch > self._epoch:
            mine, _ = Layout([True] * len(self._tracks)).of_process(self._ranks.rank, self._ranks.size)
        for lane in sorted(mine):
            if (cursor := self._tracks[lane].unpublished)["epoch"] == epoch:
                self._readers.ask(self._keys[lane], cursor)

    def _watch_the_classes(self, live: list[int]) -> None:
        newest = [self._tracks[lane].published[-1] for lane in live if self._tracks[lane].published]
        if all(window.get("classes") for window in newest) and any(w["after"]["epoch"] == 0 for w in newest):
            self._sortedness.look_at([window["classes"] for window in newest])

    def _require_same(self, expected: str | None, found: str) -> None:
        if expected in (None, found) or not self._is_repeatable:
            return
        if not self._config.allow_change:
            raise InputError(
                "the stream gives other rows than it gave when it was read before, so the run cannot go on exactly. "
                "Restore the data, and keep no state and no generator of your own in its .map and .filter. To go on "
                "with the rows as they are now, add --allow-change"
            )
        self._is_repeatable = False
        warn("the stream gives other rows than it gave when it was read before. The run goes on with them")
