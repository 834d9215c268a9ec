"""Which rows a step sees, for indexed data and for streams."""

import itertools
import random
import sys
import tracemalloc
from collections import Counter
from contextlib import closing
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from drawing import CPU, Shard, Simulated, assert_epochs, flat, stream_of, take, task_of
from harness import run
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from trainer import Config, InputError, Task
from trainer.data.batches import Batches
from trainer.data.opening import fingerprint, open_data
from trainer.data.records import Tally
from trainer.data.stream import Shards, Stream
from trainer.data.units import Pass
from trainer.data.validation import ValidationBatches
from trainer.errors import BadRecord
from trainer.parallel.ranks import Ranks


def augment(row):
    return row, random.random(), np.random.rand(), torch.rand(()).item()


shards = st.lists(st.integers(0, 40), min_size=1, max_size=8).filter(any)
layouts = st.tuples(st.sampled_from([1, 2, 3, 6]), st.sampled_from([1, 2]))


orders = st.builds(
    Config,
    lanes=st.integers(1, 9),
    shuffle_window=st.integers(1, 50),
    shuffle_units=st.integers(1, 9),
    seed=st.integers(0, 9),
    steps=st.integers(1, 20),
)


@pytest.mark.slow
@settings(max_examples=100)
@given(shards, st.booleans(), orders, st.lists(st.tuples(st.integers(0, 7), layouts), min_size=3, max_size=3))
def test_the_rows_depend_on_no_launch_and_no_stop(sizes, streamed, config, legs):
    data, config = stream_of(*sizes) if streamed else list(range(sum(sizes))), replace(config, batch_size=12)
    found, state = [], None
    for steps, (processes, micro) in legs:
        more, state = take(data, steps, replace(config, micro_batch_size=micro), processes, state, transform=augment)
        found += more
    assert (found, state) == take(data, len(found), config, transform=augment)


@settings(max_examples=150)
@given(shards, st.booleans(), orders, st.integers(1, 64))
def test_each_row_comes_once_an_epoch_however_uneven_the_lanes(sizes, streamed, config, batch_size):
    rows = range(sum(sizes))
    data, steps = stream_of(*sizes) if streamed else rows, -(-3 * len(rows) // batch_size)
    assert_epochs(take(data, steps, replace(config, batch_size=batch_size))[0], rows)


@pytest.mark.parametrize(("processes", "lanes", "times"), [(1, 8, 1), (2, 8, 1), (4, 8, 1), (3, 8, 1.25), (12, 4, 3)])
def test_processes_share_the_reading_and_a_run_reads_nothing_that_it_will_not_use(processes, lanes, times):
    data = stream_of(*[300] * 16)
    take(data, 200, Config(batch_size=24, lanes=lanes, shuffle_window=100, steps=200), processes)
    assert sum(shard.read for shard in data.shards.units) == 4800 * times


def test_every_lane_is_drawn_as_often_where_the_lanes_do_not_divide_the_batch():
    drawn = Counter(row // 1000 for row in flat(take(stream_of(*[1000] * 7), 700, Config(batch_size=3))[0]))
    assert all(abs(count - 300) <= 3 for count in drawn.values()) and len(drawn) == 7


@settings(max_examples=6)
@given(st.booleans(), st.integers(1, 3), st.integers(1, 19))
def test_workers_change_nothing_and_their_prefetching_does_not_move_the_position(streamed, workers, stop):
    data, config = stream_of(30, 50, 20) if streamed else range(100), Config(batch_size=10, shuffle_window=25)
    expected, _ = take(data, 20, config, transform=augment)
    first, state = take(data, stop, replace(config, workers=workers), transform=augment)
    assert (
        first + take(data, 20 - stop, replace(config, workers=3 - workers), state=state, transform=augment)[0]
        == expected
    )
    rows = flat(expected)
    assert [row[0] for row in rows[:100]] != [row[0] for row in rows[100:]], "each epoch has its own order"
    assert all(len({row[draw] for row in rows}) == 200 for draw in (1, 2, 3)), "and its own augmentation"


class Drawing(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return augment(index)


class DrawingForEver(IterableDataset):
    def __iter__(self):
        return map(augment, itertools.count())


def hugging_face(kind):
    table = datasets.Dataset.from_dict({"id": list(range(200)), "name": [f"row {n}" for n in range(200)]})
    if kind == "transformed":
        return table.with_transform(lambda rows: {"id": [augment(n) for n in rows["id"]]})
    return table.to_iterable_dataset(4).shuffle(seed=1, buffer_size=50) if kind == "shuffled stream" else table


@pytest.mark.parametrize("stop", [2, 25], ids=["at row 20", "in the second pass"])
@pytest.mark.parametrize("kind", [Drawing, DrawingForEver, "indexed", "transformed", "shuffled stream"])
def test_any_kind_of_dataset_resumes_with_the_same_rows(kind, stop):
    def make():
        return hugging_face(kind) if isinstance(kind, str) else kind()

    config = Config(batch_size=10, shuffle_window=64)
    expected, _ = take(make, 30, config)
    uninterrupted = random.getstate()
    first, state = take(make, stop, config)
    random.random()
    assert first + take(make, 30 - stop, config, 2, state)[0] == expected
    assert random.getstate() == uninterrupted
    if kind == "shuffled stream":
        assert sorted(row["id"] for row in flat(expected)[:200]) == list(range(200))


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6)),
        Subset(TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6)), [5, 3, 1]),
        datasets.Dataset.from_dict({"x": [[0.5, n] for n in range(6)], "y": list(range(6))}).shuffle(seed=0),
    ],
)
def test_the_fast_way_to_a_batch_gives_what_the_plain_way_does(data):
    def first_batch(transform):
        task = Task(model=torch.nn.Identity(), train_data=data, loss=None, transform=transform)
        return next(next(Batches(task, open_data(task)[0], Config(batch_size=4), Simulated(0, 1), CPU))[0])[1]

    torch.testing.assert_close(first_batch(None), first_batch(lambda row: row), rtol=0, atol=0)


def test_resuming_late_in_a_stream_reads_no_more_than_resuming_early():
    def rows_read(steps):
        config = Config(batch_size=1600, shuffle_window=8000, steps=steps + 1)
        _, state = take(stream_of(*[2500] * 64), steps, config)
        take(data := stream_of(*[2500] * 64), 1, config, state=state)
        return sum(shard.read for shard in data.shards.units)

    assert rows_read(1) == rows_read(96 + 1) + 16 == 8000 + 16, "one window, and the row after it"


@pytest.mark.slow
def test_memory_levels_off_over_200_shards():
    class Fresh:
        runs_own_code = True

        def open(self, *_):
            return Pass(bytes(2000) for _ in range(100))

    task, config = task_of(Stream(Shards([Fresh()] * 200, Fresh())), collate=len), Config(batch_size=100, lanes=2)
    batches, used = Batches(task, task.train_data, replace(config, shuffle_window=600), Simulated(0, 1), CPU), []
    tracemalloc.start()
    for _ in range(200):
        next(batches)
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(used[20:]) < 1.2 * max(used[:20]) < 4e6


def test_a_window_of_large_rows_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("trainer.data.lane.WINDOW_BYTES", 10_000)

    class Large(IterableDataset):
        def __iter__(self):
            return ((number, np.zeros(1000, np.uint8)) for number in itertools.count())

    assert max(row[0] for row in flat(take(Large(), 1, Config(batch_size=10))[0])) == 9


@pytest.mark.slow
@given(shards.filter(lambda sizes: sizes[0] > 1) | st.just([5000] * 60), st.integers(0, 3))
def test_a_streams_holdout_is_fixed_bounded_and_never_trained_on(sizes, seed):
    train, val = stream_of(*sizes).split()
    held = list(val.in_order(Tally(False)))
    assert 0 < len(held) <= 1000 and held == list(val.in_order(Tally(False)))
    seen = flat(take(train, 1, Config(batch_size=sum(sizes) - len(held), seed=seed))[0])
    assert sorted(seen + held) == list(range(sum(sizes)))
    assert list(train.in_order(Tally(False))) == sorted(seen)


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_validation_gives_each_row_once_and_every_process_as_many_batches(rows, processes, micro, streamed):
    task = Task(
        model=torch.nn.Identity(),
        train_data=[0],
        val_data=stream_of(rows) if streamed else range(rows),
        loss=None,
        collate=list,
    )
    config = Config(micro_batch_size=micro)
    shares = [
        list(ValidationBatches(task, open_data(task)[1][""], config, Simulated(r, processes), CPU))
        for r in range(processes)
    ]
    assert len(set(map(len, shares))) == 1
    assert sorted(row for batch in flat(shares) if batch.examples for row in batch.data) == list(range(rows))


def test_balance_draws_classes_equally_and_resumes():
    data, config = [(n, "rare" if n < 5 else "common") for n in range(100)], Config(batch_size=10, balance=True)
    expected, _ = take(data, 20, config, label=1)
    assert Counter(label for _, label in flat(expected)[:100]) == {"rare": 50, "common": 50}
    assert len({n for n, label in flat(expected)[:100] if label == "common"}) == 50
    first, state = take(data, 13, config, label=1)
    assert first + take(data, 7, config, 2, state, label=1)[0] == expected
    with pytest.raises(InputError, match="--balance needs"):
        take(data, 1, config)


@pytest.mark.parametrize(
    ("sorted_by_class", "units", "window", "warns"),
    [(True, 2, 200, True), (True, 20, 200, False), (False, 2, 200, False), (True, 2, 5000, False)],
)
def test_a_window_too_small_for_sorted_classes_gets_one_warning(sorted_by_class, units, window, warns, capsys):
    def labelled(rows, tally):
        return [{"label": row // 100 if sorted_by_class else row * 7 % 20} for row in rows]

    data = replace(stream_of(*[100] * 20), prepare=labelled)
    take(data, 15, Config(batch_size=100, shuffle_window=window, shuffle_units=units, lanes=2), label="label")
    assert capsys.readouterr().err.count("sorted by class") == warns


@pytest.mark.parametrize("streamed", [False, True])
def test_a_corrupt_row_is_named_or_replaced_the_same_way_on_any_launch(streamed):
    def decode(row):
        if row % 10 == 3:
            raise ValueError("bad pixels")
        return row

    data, config = stream_of(15, 25) if streamed else range(40), Config(batch_size=4)
    with pytest.raises(InputError, match=r"(row \d*3|example \d+) of the training.*bad pixels.*--skip-bad-rows"):
        take(data, 10, replace(config, workers=1), transform=decode)
    config = replace(config, skip_bad_rows=True)
    batches, state = take(data, 10, config, transform=decode)
    assert len(flat(batches)) == 40 and set(flat(batches)) == {n for n in range(40) if n % 10 != 3}
    assert state["replaced"] == {"skipped_rows": 4}
    assert take(data, 10, replace(config, micro_batch_size=1), 2, transform=decode)[0] == batches


def test_a_stream_of_nothing_usable_fails_and_does_not_spin():
    broken = Shard([BadRecord("line 1: it is broken")])
    with pytest.raises(InputError, match=r"no example \(1 skipped rows\)"):
        take(Stream(Shards([broken], broken)), 1, Config(skip_bad_rows=True))


def test_a_corrupt_row_that_is_alone_in_its_window_is_replaced_too():
    def decode(row):
        return int("corrupt" if row == 20 else row)

    batches, _ = take(stream_of(20, 1), 7, Config(batch_size=3, skip_bad_rows=True), transform=decode)
    assert set(flat(batches)) == set(range(20))


def test_a_stream_that_changed_behind_its_start_is_refused_on_resume():
    config = Config(batch_size=10, shuffle_window=50, shuffle_units=1)
    _, state = take(stream_of(500), 27, config)
    with pytest.raises(InputError, match="other rows"):
        take(changed := Stream(Shards([Shard(range(1, 501))], Shard(()))), 1, config, state=state)
    assert take(changed, 1, replace(config, allow_change=True), state=state)[0]


def test_a_dataset_with_its_own_unseeded_generator_gets_a_warning(capsys):
    class Unseeded(Drawing):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    data = open_data(Task(model=torch.nn.Identity(), train_data=Unseeded(), loss=None))[0]
    assert fingerprint(data) == fingerprint(data) and "cannot be repeated" in capsys.readouterr().err


def test_a_stream_that_shuffles_itself_cannot_be_held_out_by_place():
    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(100), 100))

    with pytest.raises(InputError, match="others in each epoch"):
        open_data(task_of(Shuffling(), val_data="holdout"))


def test_an_idle_process_gets_a_fresh_batch_each_time():
    task = Task(model=torch.nn.Identity(), train_data=[0], val_data=[{"x": 1}], loss=None)
    batches = ValidationBatches(task, open_data(task)[1][""], Config(), Simulated(1, 2), CPU)
    assert [batch.pop("x").item() for _ in range(2) for batch, *_ in batches] == [1, 1]


@pytest.mark.slow
def test_python_does_not_shut_down_under_the_reading_thread():
    """That aborts the process if the thread is inside pyarrow."""
    script = """
import time, torch
from dataclasses import replace
from drawing import Simulated, stream_of, task_of
from trainer import Config
from trainer.data.batches import Batches

def prepare(rows, tally):
    time.sleep(1 if rows[0] else 0)
    print("prepared", rows[0])
    return rows

stream, config = replace(stream_of(99), prepare=prepare), Config(batch_size=2, shuffle_window=10, workers=0)
next(batches := Batches(task_of(stream), stream, config, Simulated(0, 1), torch.device("meta")))
time.sleep(0.2)
"""
    assert "prepared 10" in run(sys.executable, "-c", script)


def test_what_the_loop_draws_after_a_batch_does_not_depend_on_the_workers():
    def draws(workers):
        task = Task(
            model=torch.nn.Identity(),
            train_data=list(range(20)),
            loss=None,
            transform=lambda row: row + random.random(),
        )
        config = Config(batch_size=4, micro_batch_size=4, workers=workers)
        with closing(Batches(task, open_data(task)[0], config, Ranks(), CPU)) as batches:
            return [(random.random(), np.random.rand(), torch.rand(()).item()) for _ in itertools.islice(batches, 4)]

    assert draws(0) == draws(2) and len(set(draws(0))) == 4
