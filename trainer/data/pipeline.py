"""A `datasets.IterableDataset` taken apart into units.

Its public `shard` and `state_dict` are not enough: sharding moves rows across a `take` or `skip` and ends an
interleaving at other rows, and the state leaves out a shuffle's buffer. So this file reads the tree of steps behind a
dataset, and builds a fresh tree for each unit. tests/data/test_pipelines.py holds each kind of step to the rows that
`datasets` itself gives.
"""

import copy
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import datasets
import numpy as np
from datasets import iterable_dataset as steps

from trainer.data.fingerprint import digest
from trainer.data.records import Tally
from trainer.data.stream import Shards
from trainer.data.units import Pass
from trainer.errors import InputError
from trainer.private.streams import (
    SourceRows,
    Step,
    dataset_like,
    insides_of,
    skip_the_final_sleep,
    step_over,
    steps_below,
    walk_steps,
)
from trainer.seeding import borrowed_globals
from trainer.storage.files import File, files_fingerprint

Part = Callable[[], Step]
"""Builds a unit's tree. One shard of n takes `datasets` n steps to build, so none is built before it is read."""

_READERS = (steps.ExamplesIterable, steps.ArrowExamplesIterable)
_BUFFER = steps.BufferShuffledExamplesIterable
_SHUFFLES = (_BUFFER, steps.InterleavedShardsExamplesIterable)
_CUTS = (steps.TakeExamplesIterable, steps.SkipExamplesIterable)
_CONCATENATION = steps.VerticallyConcatenatedMultiSourcesExamplesIterable
_INTERLEAVING = steps.CyclingMultiSourcesExamplesIterable
_FORMATTING, _REBATCHING = steps.FormattedExamplesIterable, steps.RebatchedArrowExamplesIterable
_ROW_WISE = (steps.MappedExamplesIterable, steps.SelectColumnsIterable, _FORMATTING, _REBATCHING)
_MOST_UNITS, _FEW_FILES, _MOST_UNITS_A_FILE, _MOST_COUNTED_ROWS = 4096, 64, 64, 100_000
_BEFORE_THE_SHUFFLE = "Call it before .shuffle() and any batched .map(), and on at most 100,000 rows"


def dataset_over(source: Any, finish: Callable[[Any], Any] | None) -> datasets.IterableDataset:
    return datasets.IterableDataset(SourceRows(source, list(range(len(source.units))), finish))


def _fresh(step: Step, tally: Tally) -> Step:
    step = step_over(step, [_fresh(inner, tally) for inner in steps_below(step)])
    if isinstance(step, SourceRows):
        step.tally = tally
        tally.skip_bad |= step.source.tally().skip_bad
    elif isinstance(step, _READERS):
        skip_the_final_sleep(step)
    elif (
        isinstance(step, steps.MappedExamplesIterable)
        and isinstance(inner := step.ex_iterable, _FORMATTING)
        and not isinstance(inner.ex_iterable, _REBATCHING)
    ):
        # Over a concatenation of Arrow and other sources this is missing, and a shard's state would jump by tables.
        inner.ex_iterable = _REBATCHING(inner.ex_iterable, step.batch_size if step.batched else 1)
    return step


def _is_unseeded(step: Step) -> bool:
    """NumPy seeds a generator that is given none with 128 random bits."""
    seeds = getattr(getattr(getattr(step, "generator", None), "bit_generator", None), "seed_seq", None)
    return isinstance(entropy := getattr(seeds, "entropy", None), int) and entropy >= 2**80


@dataclass(frozen=True)
class _Unshuffle:
    """Stands in for a generator, and puts shards that it has shuffled back in order."""

    generator: np.random.Generator

    def shuffle(self, shards: list[Any]) -> None:
        copy.deepcopy(self.generator).shuffle(order := list(range(len(shards))))
        shards[:] = [shards[at] for at in np.argsort(order)]


def _why_whole(step: Step) -> str | None:
    """The reason, if this step's rows depend on which others pass through it, and the remedy."""
    if isinstance(step, steps.TakeExamplesIterable):
        return "it has a .take(), which counts over all shards. Give fewer files, or use .filter()"
    if isinstance(step, steps.SkipExamplesIterable):
        return f"its .skip() counts over all shards. {_BEFORE_THE_SHUFFLE}"
    if isinstance(step, _INTERLEAVING):
        return "it interleaves sources, and shards of those would end at other rows. Use trainer.mix"
    if isinstance(step, steps.MappedExamplesIterable):
        if step.with_indices:
            return "it numbers its rows (with_indices or add_column). Keep the numbers in the files"
        if step.batched and (step.drop_last_batch or not step.batch_size or step.batch_size < 0):
            return "a batched .map() has drop_last_batch, or no batch_size. Give it a size, and keep the last batch"
    if isinstance(step, steps.HorizontallyConcatenatedMultiSourcesExamplesIterable):
        return "it joins datasets side by side. Save the joined rows once"
    if isinstance(step, steps.RepeatExamplesIterable) and not step.num_times:
        return "a part of it repeats for ever. Use trainer.mix"
    known = (*_READERS, *_SHUFFLES, *_ROW_WISE, _CONCATENATION, steps.RepeatExamplesIterable, SourceRows)
    return None if isinstance(step, known) else f"the trainer cannot split a {type(step).__name__}. Save its rows once"


def _without_shuffles(step: Step, is_last: bool = False) -> Step:
    """Without the shuffles that change only the order. `is_last` also drops the repeats that epochs stand in for."""
    # A shuffle also reads several shards in turn, which changes the rows of a step below it that cannot be split.
    if isinstance(step, _BUFFER) or (isinstance(step, _SHUFFLES) and not any(map(_why_whole, walk_steps(step)))):
        inner = step.ex_iterable
        if _is_unseeded(step) and not any(isinstance(below, _CUTS) for below in walk_steps(inner)):
            inner = inner.shuffle_data_sources(_Unshuffle(step.generator))
        return _without_shuffles(inner, is_last)
    if is_last and isinstance(step, steps.RepeatExamplesIterable) and step.num_times != 0:
        return _without_shuffles(step.ex_iterable, is_last)
    if _why_whole(step) is None:
        is_last = is_last and isinstance(step, _ROW_WISE)
        return step_over(step, [_without_shuffles(inner, is_last) for inner in steps_below(step)])
    if isinstance(step, _INTERLEAVING) and _is_unseeded(step):
        step = copy.copy(step)
        step.generator = np.random.default_rng(0)
    return step


class _Whole(Exception):
    pass


def _parts(step: Step, by_row_group: bool) -> list[Part]:
    if isinstance(step, steps.SkipExamplesIterable) and _can_count_through(step):
        return _after_skipping(step, _parts(step.ex_iterable, by_row_group))
    if reason := _why_whole(step):
        raise _Whole(reason)
    if isinstance(step, SourceRows):
        return [partial(step.over, [unit]) for unit in step.units]
    if isinstance(step, _READERS):
        parts = _shares(step, _MOST_UNITS)
        if not (by_row_group and step.generate_more_kwargs_fn):
            return parts
        with ThreadPool(8) as pool:
            files = pool.imap(lambda part: part().reshard_data_sources(), parts)
            return [part for file in files for part in _shares(file, _MOST_UNITS_A_FILE)]
    parts = [part for inner in steps_below(step) for part in _parts(inner, by_row_group)]
    if isinstance(step, steps.RepeatExamplesIterable):
        return parts * step.num_times
    return parts if isinstance(step, _CONCATENATION) else [partial(_on_top, step, part) for part in parts]


def _shares(reader: Step, most: int) -> list[Part]:
    count = min(reader.num_shards, most)
    return [partial(reader.shard_data_sources, count, index) for index in range(count)]


def _on_top(step: Step, part: Part) -> Step:
    return step_over(step, [part()])


def _can_count_through(skip: Step) -> bool:
    """Whether shard after shard gives the very rows of the whole, in their order."""
    mixes = (isinstance(step, _SHUFFLES) or getattr(step, "batched", False) for step in walk_steps(skip))
    return skip.n <= _MOST_COUNTED_ROWS and not any(mixes)


def _after_skipping(skip: Step, parts: list[Part]) -> list[Part]:
    left = skip.n
    for number, part in enumerate(parts):
        with borrowed_globals():
            rows = sum(1 for _ in itertools.islice(_fresh(part(), Tally(skip_bad=True, quiet=True)), left + 1))
        if rows > left:
            return [partial(_on_top, steps.SkipExamplesIterable(skip.ex_iterable, left), part), *parts[number + 1 :]]
        left -= rows
    raise _Whole("it skips all its rows. Skip fewer")


def _shard_names(step: Step) -> Iterator[str]:
    """The texts in the lists that readers are sharded over. Mostly they are files."""
    for reader in walk_steps(step):
        for shards in getattr(reader, "kwargs", {}).values():
            if isinstance(shards, list):
                yield from (str(shard) for shard in shards if isinstance(shard, str | int | os.PathLike))
        if isinstance(reader, SourceRows):
            yield from (f"\0{unit}" for unit in reader.units)


@dataclass(frozen=True)
class _Unit:
    dataset: Any
    part: Part
    files: dict[str, File]
    runs_own_code: bool
    split_by_node: Any = None

    def open(self, state: Any, epoch: int, tally: Tally) -> Pass:
        dataset = dataset_like(self.dataset, tree := _fresh(self.part(), tally), self.split_by_node)
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
        has_buffer = any(isinstance(step, _BUFFER) for step in walk_steps(tree))
        files = [self.files[name] for name in _shard_names(tree) if name in self.files] if self.files else []
        state_of = None if has_buffer or self.split_by_node else dataset.state_dict
        return Pass(iter(dataset), state_of, files, _shown(tree))


def _shown(tree: Step) -> str:
    """The shard's name, if there is one shard."""
    units = (step.source.units[at] for step in walk_steps(tree) if isinstance(step, SourceRows) for at in step.units)
    files = (getattr(getattr(unit, "span", unit), "file", "pictures") for unit in units)
    names = [*map(str, files)] or [*_shard_names(tree)]
    return f"a shard of {names[0]}" if len(set(names)) == 1 else ""


def shards_of(dataset: datasets.IterableDataset) -> Shards:
    given, formatting, by_node = insides_of(dataset)
    loose = _without_shuffles(given, is_last=True)
    kept = list(walk_steps(loose))
    files = {name: File(name) for name in _shard_names(loose) if os.path.isfile(name)}
    for file in files.values():
        file.require_unchanged()  # from now on
    sources = list({id(step.source): step.source for step in kept if isinstance(step, SourceRows)}.values())
    bare = isinstance(given, SourceRows) and not formatting and len(given.units) == len(sources[0].units)

    remarks = []
    if by_node and by_node.world_size == int(os.environ.get("WORLD_SIZE", 1)):
        by_node = None
        remarks.append("the stream's split_dataset_by_node is left out, since the trainer shares the rows out itself")
    unit = partial(_Unit, dataset, files=files, runs_own_code=not bare, split_by_node=by_node)
    try:
        if by_node:
            raise _Whole("it is split by node for another number of processes. Leave that to the trainer")
        parts, reason = _parts(loose, by_row_group=loose.num_shards <= _FEW_FILES), None
    except _Whole as whole:
        parts, reason = [partial(copy.copy, given if by_node else loose)], str(whole)
    if not parts:
        raise InputError("the stream has no shard. Give one with rows")
    if len(parts) == 1 and (reason is None or _is_one_shard(kept)):
        reason = _ONE_SHARD_OF_A_FILE if sources else _ONE_SHARD

    if any(isinstance(step, _BUFFER) for step in kept):
        remarks.append("the stream's .shuffle() decides which rows it has, so a resume reads the epoch from its start")
    elif any(isinstance(step, _BUFFER) for step in walk_steps(given)):
        remarks.append("the stream's .shuffle() buffer is replaced by --shuffle-window, which resumes exactly")
    unseeded = [step.generator.bit_generator.seed_seq.entropy for step in kept if _is_unseeded(step)]
    is_reseeded = any(map(_is_unseeded, walk_steps(given)))
    warnings = [_CANNOT_BE_SEEDED] if unseeded else [_SEEDED_FOR_THEM] if is_reseeded else []
    return Shards(
        units=[unit(part) for part in parts],
        whole=unit(partial(copy.copy, _without_shuffles(given) if is_reseeded else given)),
        one_lane_since=reason,
        remarks=remarks,
        warnings=warnings,
        fingerprint_files=partial(_fingerprint, sources, list(files.values())),
        layout=digest([len(parts), *map(os.path.basename, _shard_names(loose)), *map(str, unseeded)]),
        repeats_rows=any(map(_repeats, kept)),
        # Its threads would be missing from a forked copy.
        stays_in_this_process=any(getattr(step, "decoding_pool", None) for step in kept),
        source=sources[0] if bare else None,
    )


_ONE_SHARD_OF_A_FILE = "its file is small, or must be read from its start. For more lanes, split it into many"
_ONE_SHARD = "it has one shard. Open a large file with trainer.source, and give a generator a list in gen_kwargs"
_SEEDED_FOR_THEM = (
    "the stream is shuffled or interleaved without a seed, which is not repeatable, so the trainer's own order takes "
    "that one's place. Give it seed=0"
)
_CANNOT_BE_SEEDED = (
    "the stream is shuffled or interleaved without a seed before rows are taken from it, so each start has other "
    "rows, and this run cannot be repeated or resumed. Give it seed=0"
)


def _is_one_shard(tree: list[Step]) -> bool:
    """So that no other arrangement of its steps could give it more lanes."""
    leaves = [step for step in tree if not steps_below(step)]
    return sum(step.num_shards for step in leaves) == 1 and not getattr(leaves[0], "generate_more_kwargs_fn", None)


def _repeats(step: Step) -> bool:
    return isinstance(step, steps.RepeatExamplesIterable) or getattr(step, "stopping_strategy", "") == "all_exhausted"


def _fingerprint(sources: list[Any], files: list[File]) -> str:
    return ", ".join([source.fingerprint for source in sources] + ([files_fingerprint(files)] if files else []))
