"""Weights for examples, batches grouped by length, and batches by a token budget."""

import itertools
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import samples
import torch
from harness import ROOT, assert_follows, assert_identical, cli, curve, in_turn, launcher, python, rewound, run
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trainer
from trainer.data.opening import open_data
from trainer.data.orders import steps_of_epochs, training_jobs

LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=300)
WAYS = st.sampled_from([{"group_by_length": True}, {"batch_tokens": 30}, {"batch_tokens": 100}])


def jobs(lengths, config, position=None, rank=0, processes=1, **fields):
    task = trainer.Task(model=nn.Identity(), train_data=range(len(lengths)), lengths=lengths, **fields)
    ranks = SimpleNamespace(rank=rank, size=processes)
    return training_jobs(task, open_data(task, None, config)[0], config, position, ranks)


def rows_of(job):
    return (job.items[job.edges[0] : job.edges[-1]] if job.edges else job.items).tolist()


@given(LENGTHS, WAYS, st.integers(0, 40), st.booleans())
def test_an_order_goes_on_from_any_step_and_is_the_same_on_any_launch(lengths, way, done, is_weighted):
    config, fields = trainer.Config(batch_size=6, **way), {"weights": lengths if is_weighted else None}
    whole = list(itertools.islice(jobs(lengths, config, **fields), done + 20))
    shares = (jobs(lengths, replace(config, grad_accum=2), whole[done][1], rank, 3, **fields) for rank in range(3))
    for (job, position), *parts in zip(whole[done + 1 :], *shares, strict=False):
        assert [row for part, _ in parts for row in rows_of(part)] == rows_of(job)
        assert all(own == position for _, own in parts)


@given(LENGTHS, WAYS)
def test_an_epoch_has_every_row_and_no_batch_is_over_its_budget(lengths, way):
    config = trainer.Config(batch_size=6, epochs=1, **way)
    task = trainer.Task(model=nn.Identity(), train_data=range(len(lengths)), lengths=lengths)
    steps = steps_of_epochs(task, open_data(task, None, config)[0], config)
    batches = [rows_of(job) for job, _ in itertools.islice(jobs(lengths, config), steps)]
    drawn = sorted(itertools.chain.from_iterable(batches))
    if config.batch_tokens:
        assert drawn == list(range(len(lengths)))
        assert all(len(rows) * max(lengths[row] for row in rows) <= config.batch_tokens for rows in batches)
    else:
        assert set(drawn) == set(range(len(lengths))) and steps == -(-len(lengths) // 6)


@pytest.mark.parametrize("way", [{"group_by_length": True}, {"batch_tokens": 700}])
def test_little_is_padding(way):
    lengths = np.random.RandomState(0).gamma(3, 7, 10_000).astype(int) + 3
    batches = [lengths[job.items] for job, _ in itertools.islice(jobs(lengths, trainer.Config(**way)), 300)]
    assert sum(len(own) * own.max() for own in batches) < 1.1 * sum(map(sum, batches))
    assert abs(np.corrcoef([own.max() for own in batches[:64]], range(64))[0, 1]) < 0.4, "long and short ones are mixed"


@given(st.lists(st.integers(0, 9), min_size=1, max_size=50).filter(any))
def test_each_epoch_draws_a_row_as_often_as_its_weight_says(weights):
    job, _ = next(jobs(weights, trainer.Config(batch_size=len(weights)), weights=weights))
    counts = np.bincount(job.items, minlength=len(weights))
    assert (abs(counts - np.array(weights) * len(weights) / sum(weights)) < 1).all()


@pytest.mark.parametrize("form", ["hot", "listed"])
def test_balance_draws_rare_labels_more_often(form):
    named = [[0]] * 90 + [[0, 1]] * 4 + [[2]] * 2 + [[]] * 4
    labels = (
        [torch.zeros(3).index_fill(0, torch.tensor(own, dtype=int), 1) for own in named] if form == "hot" else named
    )
    task, config = (
        trainer.Task(model=nn.Identity(), train_data=list(zip(labels)), label=0),
        trainer.Config(balance=True),
    )
    drawn = itertools.islice(training_jobs(task, open_data(task, None, config)[0], config, None), 25)
    counts = Counter(label for job, _ in drawn for row in job.items for label in named[row] or [None])
    assert all(180 < counts[label] < 230 for label in (1, 2, None))


@pytest.mark.parametrize(
    ("fields", "settings", "words"),
    [
        ({"weights": [1, -1, 1]}, {}, "at least 0"),
        ({"weights": [1, 1]}, {}, "2 weights for 3 examples"),
        ({"weights": "w"}, {}, "no 'w'"),
        ({"weights": [1, 1, 1], "label": "x"}, {"balance": True}, "Drop one"),
        ({}, {"group_by_length": True}, "Give the task `lengths`"),
        ({"lengths": "x"}, {"batch_tokens": 2}, "an example has 3 tokens"),
        ({"lengths": "x"}, {"batch_tokens": 9, "micro_batch_size": 1}, "Split a step with --grad-accum"),
        ({"train_data": trainer.mix({"a": [1], "b": [2]})}, {"batch_tokens": 9}, "needs indexed data"),
    ],
)
def test_what_cannot_be_followed_is_refused(fields, settings, words, tmp_path):
    rows = [{"x": [0] * size} for size in (1, 2, 3)]
    with pytest.raises(trainer.InputError, match=words):
        trainer.train(
            trainer.Task(**{"model": nn.Linear(1, 1), "train_data": rows} | fields),
            trainer.Config(out=tmp_path, **settings),
        )


def linear(config, seen=None, **fields):
    def loss(model, batch):
        if seen is not None and torch.is_grad_enabled():
            seen.append(batch.flatten().tolist())
        return (model(batch) - 1).square().mean()

    rows = torch.arange(40.0)[:, None] / 40
    return trainer.Task(model=nn.Linear(1, 1), train_data=rows, loss=loss, lengths=range(1, 41), **fields)


def test_a_holdout_takes_its_weights_along_and_other_weights_are_other_data(tmp_path):
    seen, config = [], trainer.Config(out=tmp_path, steps=4)
    trainer.train(lambda config: linear(config, seen, val_data="holdout", weights=[0] * 30 + [1] * 10), config)
    assert min(map(min, seen)) >= 0.75
    with pytest.raises(trainer.InputError, match="the training data was"):
        trainer.train(lambda config: linear(config, val_data="holdout", weights=[1] * 40), config)


def test_micro_batches_beyond_a_steps_examples_count_for_nothing(tmp_path):
    config = trainer.Config(out=tmp_path / "whole", epochs=1, batch_tokens=70, log_every=1, save_every=5)
    trainer.train(linear, config)
    trainer.train(linear, split := replace(config, out=tmp_path / "split", grad_accum=5))
    assert_follows(split.out, config.out, 1e-6)
    trainer.train(linear, replace(split, out=rewound(split.out, tmp_path / "resumed", 15)))
    assert_identical(tmp_path / "resumed", split.out)


def test_weights_from_a_run_on_the_same_data_do_not_get_its_order_again(tmp_path):
    orders = []
    for out, first in (("a", None), ("b", "a/checkpoints/step-00000002"), ("c", "b")):
        config = trainer.Config(
            out=tmp_path / out, steps=4, batch_size=4, save_every=2, init_from=first and tmp_path / first
        )
        orders.append(seen := [])
        trainer.train(lambda config, seen=seen: linear(config, seen), config)
    assert len({str(order[0]) for order in orders}) == 3
    trainer.train(linear, replace(config, out=rewound(config.out, tmp_path / "resumed", 2)))
    assert_identical(tmp_path / "resumed", config.out)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_finetune_takes_both_ways_on_any_launch(strategy, tmp_path, capsys):
    model, data = samples.tiny_language_model(tmp_path / "model"), samples.sums_file(tmp_path / "sums.jsonl")
    command = [
        ROOT / "scripts" / "train.py",
        "finetune",
        "--model",
        model,
        "--data",
        data,
        "--steps",
        5,
        "--log-every",
        1,
    ]
    ways = {"grouped": ["--group-by-length"], "budget": ["--batch-tokens", 200, "--grad-accum", 3]}
    commands = [[*command, *flags, "--out", tmp_path / "launched" / name] for name, flags in ways.items()]
    run(*launcher(strategy), *in_turn(commands))
    for name, flags in ways.items():
        python(*command, *flags[:2], "--out", tmp_path / name)
        assert curve(tmp_path / "launched" / name) == pytest.approx(curve(tmp_path / name), abs=1e-4)
    cli("train", *command[1:], *flags[:2], "--out", tmp_path / name, "--replay", 3)
    assert "step 3 saw examples" in capsys.readouterr().out
