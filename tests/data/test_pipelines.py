"""Users' `datasets` pipelines and torch iterables, read in lanes. Each is held to the rows that it gives by itself."""

import itertools
import math
import os
import random
import re
from collections import Counter
from dataclasses import replace
from functools import partial, reduce

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from drawing import assert_epochs, flat, take, task_of, through_a_checkpoint
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st
from shards import numbers, write_shards
from torch.utils.data import IterableDataset

import trainer
from trainer import Config, InputError, TrainerError
from trainer.data.description import describe_training
from trainer.data.opening import fingerprint, open_data
from trainer.data.records import Tally
from trainer.data.units import Reader, start

KINDS = ["json", "parquet", "generator", "table", "source"]


def opened(kind, folder, shards):
    if kind == "generator":
        return datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": shards})
    if kind == "table":
        return datasets.Dataset.from_list(list(numbers(shards))).to_iterable_dataset(len(shards))
    if kind == "source":
        return trainer.source(folder / "*.jsonl")
    files = sorted(map(str, folder.glob("*.jsonl" if kind == "json" else "*.parquet")))
    return getattr(datasets.IterableDataset, f"from_{kind}")(files)


@pytest.fixture
def stream(tmp_path):
    return partial(opened, folder=tmp_path, shards=write_shards(tmp_path, [25] * 8))


def ids(rows):
    return [int(row["id"]) for row in rows]


def take_ids(data, *arguments, **options):
    return take(data, *arguments, collate=ids, **options)


def said(data, capsys, config=None):
    describe_training(*open_data(task_of(data)), config or Config(), 1)
    return "".join(capsys.readouterr())


def twice(batch):
    return {"id": [2 * number + half for number in batch["id"] for half in (0, 1)]}


def plain(row):
    return {"id": int(row["id"])}


def in_arrow(table):
    return pa.table({"id": pa.compute.add(table["id"], 1)})


STEPS = {
    "map": lambda data, other: data.map(lambda row: {"id": row["id"] + 1}),
    "one to many": lambda data, other: data.map(twice, batched=True, batch_size=5),
    "arrow": lambda data, other: data.with_format("arrow").map(in_arrow, batched=True, batch_size=4).with_format(None),
    "filter": lambda data, other: data.filter(lambda row: row["id"] % 3),
    "batched filter": lambda data, other: data.filter(
        lambda b: [n % 4 > 0 for n in b["id"]], batched=True, batch_size=6
    ),
    "numbered": lambda data, other: data.map(lambda row, at: {"id": row["id"] * 1000 + at}, with_indices=True),
    "shuffle": lambda data, other: data.shuffle(seed=3, buffer_size=9),
    "take": lambda data, other: data.take(23),
    "skip": lambda data, other: data.skip(9),
    "repeat": lambda data, other: data.repeat(2),
    "select": lambda data, other: data.select_columns("id"),
    "typed": lambda data, other: data.cast(datasets.Features(id=datasets.Value("int64"))),
    "formatted": lambda data, other: (
        data.with_format("numpy").filter(lambda row: row["id"] % 7).map(plain).with_format(None)
    ),
    "concatenate": lambda data, other: concatenate_datasets([data, other()]),
    "interleave": lambda data, other: interleave_datasets([data, other()]),
    "interleave by chance": lambda data, other: interleave_datasets(
        [other(), data], [0.3, 0.7], seed=1, stopping_strategy="all_exhausted"
    ),
    "interleave all": lambda data, other: interleave_datasets(
        [data, other()], stopping_strategy="all_exhausted_without_replacement"
    ),
}
sizes = st.lists(st.integers(2, 30), min_size=1, max_size=6)
launches = st.tuples(st.integers(0, 12), st.sampled_from([1, 2, 3]), st.sampled_from([0, 0, 0, 0, 0, 2]))


@pytest.fixture(autouse=True)
def no_sleep(monkeypatch):
    """The tests' own reading of a Parquet shuffle would sleep for five seconds."""
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)


def pipeline(folder, first, second, names):
    """A function that builds it, and its rows."""
    own, other = (
        partial(opened, kind, folder / str(lowest), write_shards(folder / str(lowest), shard_sizes, lowest))
        for (kind, shard_sizes), lowest in ((first, 0), (second, 500))
    )

    def build(names=names):
        return reduce(lambda data, name: STEPS[name](data, other), names, own())

    for length in range(len(names) + 1):  # `datasets` cannot join an empty stream to another
        assume(rows := ids(build(names[:length])))
    return build, rows


# Shrinking these takes minutes. TRAINER_TEST_EXAMPLES gives a longer search, as a new `datasets` deserves.
searched = settings(
    max_examples=int(os.environ.get("TRAINER_TEST_EXAMPLES", 30)), phases=[Phase.explicit, Phase.generate]
)
sources, step_names = st.tuples(st.sampled_from(KINDS), sizes), st.lists(st.sampled_from(list(STEPS)), max_size=4)


@pytest.mark.slow
@searched
@example(("json", [2, 2]), ("json", [2]), ["numbered", "shuffle"], Config(shuffle_window=1), [(1, 1, 0)] * 3)
@given(
    sources,
    sources,
    step_names,
    st.builds(Config, lanes=st.integers(1, 6), shuffle_window=st.integers(1, 30), shuffle_units=st.integers(1, 8)),
    st.lists(launches, min_size=3, max_size=3),
)
def test_any_pipeline_gives_its_own_rows_on_any_launch_through_two_stops(
    tmp_path_factory, first, second, names, config, legs
):
    build, rows = pipeline(tmp_path_factory.mktemp("pipeline"), first, second, names)
    config, found, state = replace(config, batch_size=6), [], None
    for steps, processes, workers in legs:
        more, state = take_ids(build, steps, replace(config, workers=workers), processes, state)
        found += more
    expected, _ = take_ids(build, max(len(found), len(rows) // 4 + 1), config)
    assert found == expected[: len(found)]
    assert_epochs(expected, rows)


@pytest.mark.slow
@searched
@example(("json", [9, 9]), ("generator", [2]), ["concatenate", "map"], 2)
@example(("json", [9, 9]), ("source", [2]), ["concatenate", "numbered", "shuffle"], 2)
@given(sources, sources, step_names, st.integers(1, 9))
def test_a_unit_that_is_reopened_again_and_again_gives_the_same_rows(tmp_path_factory, first, second, names, stride):
    units = open_data(task_of(pipeline(tmp_path_factory.mktemp("pipeline"), first, second, names)[0]()))[0].shards.units
    for unit in {id(unit): unit for unit in (units[0], units[len(units) // 2], units[-1])}.values():
        rows, reader = [], Reader(unit, start(), 0, 0, False)
        expected = ids(Reader(unit, start(), 0, 0, False).rest())
        while not reader.has_ended:
            rows += reader.turn(max(stride, len(expected) // 12), math.inf)[0]
            if not reader.has_ended:
                reader = Reader(unit, through_a_checkpoint(reader.place), 0, 0, False)
        assert ids(rows) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_taken_for_validation_never_reach_training(kind, shuffled, stream):
    whole = stream(kind).shuffle(seed=0, buffer_size=50) if shuffled else stream(kind)
    held = ids(open_data(task_of([0], val_data=whole.take(40)))[1][""].in_order(Tally(False)))
    assert held == ids(whole.take(40))
    assert_epochs(take_ids(whole.skip(40), 60, Config(batch_size=8), 2)[0], sorted(set(range(200)) - set(held)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_hold_out_is_kept_from_every_epoch_of_a_shuffled_and_repeated_stream(kind, stream):
    train, val = open_data(task_of(stream(kind).shuffle(seed=1).repeat(None), val_data="holdout"))
    held = ids(val[""].in_order(Tally(False)))
    assert 15 <= len(held) <= 30
    assert_epochs(take_ids(train, 60, Config(batch_size=8), 2)[0], sorted(set(range(200)) - set(held)))
    with pytest.raises(InputError, match="repeats its rows"):
        open_data(task_of(concatenate_datasets([stream(kind).repeat(2), stream(kind)]), val_data="holdout"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.map(dict).shuffle(seed=0), "8 shards are read in 8 lanes.*\n.*replaced by --shuffle-window"),
        (lambda data: data.skip(30), "7 shards are read in 7 lanes"),
        (lambda data: data.shuffle(seed=0).skip(30), r"one lane.*skip.*before .shuffle.*\n.*from its start"),
        (lambda data: data.take(30), r"one lane, since it has a .take"),
        (lambda data: data.add_column("n", list(range(200))), "one lane, since it numbers its rows"),
        (lambda data: data.batch(4, drop_last_batch=True), "one lane, since.*drop_last_batch"),
        (lambda data: interleave_datasets([data, data]), "one lane.*trainer.mix"),
        (lambda data: concatenate_datasets([data, data.rename_column("id", "n")], axis=1), "one lane.*side by side"),
        (lambda data: data.shard(8, 0), "one lane, since it has one shard"),
        (lambda data: data.shuffle(), "warning.*without a seed.*takes that one's place"),
        (lambda data: data.shuffle().take(30), "warning.*without a seed.*cannot be repeated"),
    ],
)
def test_the_run_says_how_a_pipeline_is_read_and_why(change, words, stream, capsys):
    assert re.search(words, said(change(stream("json")), capsys))


def test_parquet_files_are_split_into_their_row_groups(stream, capsys):
    assert "32 shards are read in 16 lanes" in said(stream("parquet"), capsys)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_shuffle_or_an_interleaving_without_a_seed_changes_nothing(kind, stream):
    config = Config(batch_size=8, shuffle_window=16)
    assert take_ids(lambda: stream(kind).shuffle(), 9, config, 2)[0] == take_ids(stream(kind), 9, config)[0]

    def by_chance():
        return interleave_datasets([stream(kind), stream(kind).skip(100)], [0.5, 0.5])

    assert take_ids(by_chance, 9, config, 2)[0] == take_ids(by_chance, 9, config)[0]


@pytest.mark.parametrize("kind", ["json", "source"])
def test_processes_that_built_different_streams_are_refused(kind, stream):
    halves = iter([0, 1])
    with pytest.raises(InputError, match="built different streams"):
        take_ids(lambda: stream(kind).shard(2, next(halves)), 1, Config(), 2)
    with pytest.raises(InputError, match="built different streams"):
        take_ids(lambda: stream(kind).shuffle().skip(5), 1, Config(), 2)


def test_a_split_by_node_is_left_to_the_trainer(stream, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    ranks = iter([0, 1])
    found, _ = take_ids(lambda: split_dataset_by_node(stream("json"), next(ranks), 2), 9, Config(), 2)
    assert found == take_ids(stream("json"), 9, Config())[0]


@pytest.mark.parametrize("batched", [False, True])
def test_a_map_that_draws_from_the_global_generators_resumes_exactly(batched, stream):
    def noise(numbers):
        draws = (random.random() + np.random.rand() + torch.rand(()).item() for _ in itertools.count())
        return {"noise": list(itertools.islice(draws, len(numbers))) if batched else next(draws)}

    data = stream("json").map(noise, input_columns="id", batched=batched, batch_size=7)
    config = Config(batch_size=8, shuffle_window=5, lanes=4)
    expected, _ = take(data, 40, config)
    first, state = take(data, 11, replace(config, workers=2))
    assert first + take(data, 29, config, 2, state)[0] == expected
    assert len({row["noise"] for row in flat(expected)}) == 320


def test_a_map_with_a_generator_of_its_own_is_noticed_and_the_run_still_goes_on(stream, capsys):
    def build():
        return stream("json").filter(lambda row: np.random.default_rng().random() < 0.9)

    assert fingerprint(open_data(task_of(build()))[0]) == fingerprint(open_data(task_of(build()))[0])
    assert "cannot be repeated or resumed exactly" in capsys.readouterr().err
    _, state = take_ids(build, 10, config := Config(batch_size=6, shuffle_window=10, lanes=4), 3)
    assert len(flat(take_ids(build, 60, config, 3, state)[0])) == 360


def test_a_resume_maps_only_the_windows_that_were_open(tmp_path):
    mapped = Counter()
    data = opened("json", tmp_path, write_shards(tmp_path, [40] * 50)).shuffle(seed=0)
    data, config = data.map(lambda row: mapped.update([row["id"]]) or row), Config(batch_size=20, steps=100)
    config = replace(config, shuffle_window=10, lanes=2, shuffle_units=2)
    _, state = take_ids(data, 98, config)
    mapped.clear()
    take_ids(data, 1, config, state=state)
    assert mapped.total() <= 2 * 65 + 2 * 21, "the trial of the first rows, and two windows a lane"


def test_rows_come_from_workers_as_they_are(stream):
    def add(batch):
        base = torch.tensor(batch["id"], dtype=torch.bfloat16)[:, None].expand(-1, 3)
        return {"view": list(base), "empty": [torch.zeros(0, 2)] * len(base), "process": [os.getpid()] * len(base)}

    data, config = stream("generator").map(add, batched=True), Config(batch_size=8)
    (here,), (there,) = take(data, 1, config)[0], take(data, 1, replace(config, workers=2))[0]
    assert len({row.pop("process") for row in there} - {row.pop("process") for row in here}) == 2
    torch.testing.assert_close(there, here, rtol=0, atol=0)


def test_a_map_that_uses_a_device_stays_in_the_training_process(stream):
    data = stream("json").map(lambda row: {"id": os.getpid() + torch.ones(0, device="meta").numel()})
    assert set(flat(take_ids(data, 2, Config(workers=2))[0])) == {os.getpid()}


def test_an_error_or_a_death_in_a_worker_reaches_the_user(stream):
    parent = os.getpid()
    with pytest.raises(RuntimeError, match=r"(?s)ZeroDivisionError.*while reading a stream"):
        take_ids(stream("json").map(lambda row: {"id": 1 // (os.getpid() == parent)}), 1, Config(workers=1))
    with pytest.raises(TrainerError, match="reads the stream died"):
        take_ids(stream("json").map(lambda row: row if os.getpid() == parent else os._exit(1)), 1, Config(workers=1))


@pytest.mark.parametrize("batched", [False, True])
def test_corrupt_lines_under_a_map_follow_the_runs_flag_and_are_counted_once(batched, stream, tmp_path, capsys):
    for path in tmp_path.glob("*.jsonl"):
        path.write_text(path.read_text().replace("5}", "5"))
    data = stream("source").map(dict, batched=batched, batch_size=8)
    config = Config(batch_size=4, shuffle_window=3, lanes=4, skip_bad_rows=True)
    with pytest.raises(InputError, match=r"jsonl, line \d+: .*--skip-bad-rows"):
        take_ids(data, 45, replace(config, skip_bad_rows=False), 2)
    state = None
    for steps in (7, 1, 20, 17):
        _, state = take_ids(data, steps, config, 1 + steps % 2, state)
    assert state == take_ids(data, 45, config)[1] and state["position"]["counts"] == {"skipped_rows": 20}


class Plain(IterableDataset):
    made = 0

    def row(self, number):
        Plain.made += 1
        return {"id": number}


class KeepsItsPlace(Plain):
    """It also counts its passes."""

    at = passes = 0

    def __iter__(self):
        while self.at < 500:
            self.at += 1
            yield self.row(1000 * self.passes + self.at)
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": torch.tensor(self.at), "passes": self.passes}

    def load_state_dict(self, state):
        self.at, self.passes = int(state["at"]), state["passes"]


class StartsWhereItIsTold(Plain):
    at = first = 0

    def __iter__(self):
        self.at, self.first = self.first, 0
        for number in range(self.at, 500):
            self.at = number + 1
            yield self.row(number)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.first = state["at"]


class Augments(KeepsItsPlace):
    def row(self, number):
        return super().row(number * 100 + random.randrange(100))


class Wraps(Plain):
    def __init__(self):
        inner = opened("generator", None, [range(250), range(250, 500)])
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return (self.row(row["id"]) for row in self.inner)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [24, 25, 26, 49])
@pytest.mark.parametrize("kind", [KeepsItsPlace, StartsWhereItIsTold, Augments, Wraps])
def test_a_torch_iterables_state_is_used(kind, stop):
    config = Config(batch_size=20, shuffle_window=30)
    expected, _ = take_ids(kind, 80, config)
    first, state = take_ids(kind, stop, config, 2)
    assert first + take_ids(kind, 80 - stop, replace(config, workers=1), 1, state)[0] == expected
    Plain.made = 0
    take_ids(kind, 1, config, 1, state)
    assert Plain.made < 250
    assert len(set(flat(expected))) == (1600 if issubclass(kind, KeepsItsPlace) else 500)


@pytest.mark.parametrize("state", [{"at": 0}, {"at": 0, "object": object()}])
def test_a_state_that_does_not_work_is_named_and_the_resume_is_exact_without_it(state, capsys):
    broken = type("Broken", (StartsWhereItIsTold,), {"state_dict": lambda self: state})
    assert "state_dict does not lead back" in said(broken(), capsys)
    first, saved = take_ids(broken, 7, config := Config(batch_size=20, shuffle_window=30))
    assert first + take_ids(broken, 30, config, 1, saved)[0] == take_ids(broken, 37, config)[0]
