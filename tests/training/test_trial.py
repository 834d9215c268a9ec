"""What the trial refuses, what it lets pass, and that it leaves no trace."""

import itertools
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_follows, assert_identical, curve
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import trainer
from trainer.task import Hints

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
DATA, TICKS = TensorDataset(X, Y), itertools.count()


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def mean(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train(folder, loss, model=lambda: nn.Linear(4, 3), fields=(), **settings):
    def build(config):
        return trainer.Task(**{"model": model(), "train_data": DATA, "loss": loss} | dict(fields))

    return trainer.train(
        build, trainer.Config(**{"out": folder, "steps": 4, "batch_size": 16, "log_every": 1} | settings)
    )


def noisy(batch):
    return batch[0] + torch.randn_like(batch[0]), batch[1]


def contrastive(model, batch, reduction="mean"):
    scores = model(batch[0]) @ model(batch[0] + 0.1).T
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction=reduction)


def balance(model, batch):
    """As a router's: the share of tokens times the mean probability, for each expert."""
    probabilities = model(batch[0]).softmax(1)
    return 3 * (F.one_hot(probabilities.argmax(1), 3).float().mean(0) * probabilities.mean(0)).sum()


def decay(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


REFUSED = {
    "a mean in a dict": (lambda m, b: {"loss": mean(m, b)}, "'loss' is a mean.*return loss"),
    "a sum over its length": (lambda m, b: {"loss": summed(m, b) / len(b[0])}, "'loss' is a mean"),
    "a mean and a constant": (lambda m, b: {"loss": mean(m, b) + decay(m)}, "'loss' is a mean"),
    "a mean that samples": (lambda m, b: {"loss": mean(m, noisy(b)) + 0.1 * m(b[0]).square().mean()}, "is a mean"),
    "a contrastive mean": (lambda m, b: {"loss": contrastive(m, b)}, "'loss' is a mean"),
    "a metric's mean": (
        lambda m, b: {"loss": summed(m, b), "accuracy": (m(b[0]).argmax(1) == b[1]).float().mean().item()},
        r"'accuracy' is a mean.*\(mean \* n, n\)",
    ),
    "a sum alone": (summed, r'is a sum.*Return \{"loss": loss\}'),
    "a sum that samples": (lambda m, b: summed(m, noisy(b)), "is a sum"),
    "a sum as an attribute": (lambda m, b: SimpleNamespace(loss=summed(m, b)), "is a sum"),
    "a column against a row": (lambda m, b: F.mse_loss(m(b[0])[:, :1], b[0][:, 0]), r"shapes \[8, 1\] and \[8\]"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_is_not_what_it_is_taken_for_is_refused_before_the_first_step(name, tmp_path):
    loss, message = REFUSED[name]
    with pytest.raises(trainer.InputError, match=message):
        train(tmp_path, loss)
    assert not (tmp_path / "metrics.jsonl").exists()


def counting():
    calls, ticks, own = 0, itertools.count(1), np.random.default_rng(0)

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return {"loss": summed(model, batch) * min(1, calls / 5) * (next(ticks) + own.random()), "calls": calls}

    return loss


class OwnNorm(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)) / (x.var(0, unbiased=False) + 1).sqrt()


def with_layer(layer):
    return lambda: nn.Sequential(nn.Linear(4, 8), layer(), nn.Linear(8, 3))


PASSING = {
    "BatchNorm": (mean, with_layer(lambda: nn.BatchNorm1d(8))),
    "BatchNorm without statistics": (mean, with_layer(lambda: nn.BatchNorm1d(8, track_running_stats=False))),
    "a norm of one's own": (mean, with_layer(OwnNorm)),
    "dropout": (mean, with_layer(lambda: nn.Dropout(0.9))),
    "a router's loss in a mean": (lambda m, b: mean(m, b) + 0.02 * balance(m, b),),
    "a router's loss in a sum": (lambda m, b: {"loss": summed(m, b) + 0.1 * balance(m, b)},),
    "a sum that samples": (lambda m, b: {"loss": summed(m, noisy(b)) * random.random() ** 4},),
    "a mean that samples": (lambda m, b: mean(m, noisy(b)) * random.random() ** 4,),
    "a mean that samples, times its count": (lambda m, b: {"loss": mean(m, noisy(b)) * len(b[0])},),
    "a large constant term": (lambda m, b: {"loss": summed(m, b) + 1000 * decay(m), "decay": decay(m), "one": 1},),
    "a constant term, and samples": (lambda m, b: {"loss": summed(m, noisy(b)) + 1000 * m.weight.square().mean()},),
    "a constant term in a mean": (lambda m, b: mean(m, b) + 10 * decay(m),),
    "a hinge that is mostly 0": (lambda m, b: {"loss": (m(b[0])[:, 0] - 0.9).relu().sum() + decay(m)},),
    "weights that add up to 1": (
        lambda m, b: (m(b[0])[:, 0].square() * torch.full((len(b[0]),), 1 / len(b[0]))).sum(),
    ),
    "a sum over the batch, averaged over features": (lambda m, b: {"loss": m(noisy(b)[0]).square().sum(0).mean()},),
    "a loss that counts its calls": (counting(),),
    "an iterator that counts": (lambda m, b: {"loss": summed(m, b) / (1 + next(TICKS))},),
    "a fixed size of batch": (lambda m, b: mean(m, (b[0].view(4, 4), b[1])),),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", PASSING)
def test_an_ordinary_loss_passes_also_when_the_batch_is_split(name, seed, tmp_path):
    split = 4 if "fixed" in name else 1 + seed
    assert (
        train(
            tmp_path, *PASSING[name], seed=seed, batch_size=16 if "fixed" in name else 24, grad_accum=split, steps=1
        ).step
        == 1
    )


@pytest.mark.parametrize("form", [lambda value: value, lambda value: SimpleNamespace(loss=value)])
def test_a_mean_gives_the_run_of_its_sum_under_accumulation_and_on_a_short_last_batch(form, tmp_path):
    targets = Y.where(torch.arange(64) % 3 > 0, -100)
    fields = {"train_data": TensorDataset(X, targets), "val_data": TensorDataset(X[:19], targets[:19])}
    for count in ({}, {"count": lambda batch: (batch[1] >= 0).sum()}):
        own, folder = (
            (fields | count if count else {"val_data": TensorDataset(X[:19], Y[:19])}),
            tmp_path / str(len(count)),
        )
        train(folder / "sum", lambda m, b: {"loss": summed(m, b)}, fields=own)
        train(folder / "mean", lambda m, b: form(mean(m, b)), fields=own, micro_batch_size=2)
        assert_follows(folder / "mean", folder / "sum", 1e-5)


@pytest.mark.parametrize("times_the_count", [False, True])
def test_a_micro_batch_without_targets_counts_as_nothing(times_the_count, tmp_path):
    def count(batch):
        return (batch[1] == 0).sum()

    def total(model, batch):
        return (model(batch[0])[:, 0].square() * (batch[1] == 0)).sum()

    def loss(model, batch):
        average = total(model, batch) / count(batch)
        return {"loss": average * count(batch)} if times_the_count else average

    fields = {"count": count, "val_data": DATA}
    train(tmp_path / "sum", lambda m, b: {"loss": total(m, b)}, fields=fields)
    train(tmp_path / "mean", loss, fields=fields, micro_batch_size=1)
    assert_follows(tmp_path / "mean", tmp_path / "sum", 1e-5)


COUPLED = {
    "in-batch negatives": contrastive,
    "summed": lambda m, b: {"loss": contrastive(m, b, "sum")},
    "with sampled views": lambda m, b: contrastive(m, noisy(b)),
    "all pairs": lambda m, b: {"loss": torch.pdist(m(b[0])).square().sum()},
    "class weights": lambda m, b: F.cross_entropy(m(b[0]), b[1], torch.tensor([1.0, 3.0, 11.0])),
}


@pytest.mark.parametrize("name", COUPLED)
def test_the_launch_never_splits_a_loss_that_couples_examples(name, tmp_path):
    with pytest.raises(trainer.InputError, match=r"couples the examples.*give --micro-batch-size 8"):
        train(tmp_path / "split", COUPLED[name], grad_accum=2)
    assert (
        train(tmp_path / "whole", COUPLED[name]).step
        == train(tmp_path / "split", COUPLED[name], micro_batch_size=8).step
    )


def test_the_micro_batch_of_such_a_loss_is_part_of_the_run(tmp_path, capsys):
    train(tmp_path, contrastive, micro_batch_size=8)
    shutil.rmtree(tmp_path / "model")
    longer = {"steps": 6, "allow_change": True}
    train(tmp_path, contrastive, grad_accum=2, **longer)
    shutil.rmtree(tmp_path / "model"), shutil.rmtree(tmp_path / "checkpoints" / "step-00000006")
    with pytest.raises(trainer.InputError, match="began with 8 in a micro-batch, and this launch has 4"):
        train(tmp_path, contrastive, micro_batch_size=4, steps=6)
    train(tmp_path, contrastive, micro_batch_size=4, **longer)
    assert "changed at step 4: --micro-batch-size from 8 to 4" in capsys.readouterr().out


class Keeping(nn.Linear):
    """It changes all that a forward pass can."""

    total = 0

    def __init__(self):
        super().__init__(4, 3)
        self.calls, self.history, self.plain = 0, [], torch.zeros(())
        self.codebook = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        Keeping.total += 1
        self.history.append(len(x))
        for tensor in (self.plain, self.codebook.data, self.seen):
            tensor += 0.01
        kept = self.calls + Keeping.total + len(self.history) + self.plain + self.seen
        return super().forward(x) * (1 + 0.01 * kept) + self.codebook * torch.rand(3)


def test_the_trial_and_the_witness_change_no_bit_of_the_run(tmp_path, monkeypatch):
    def run(name):
        Keeping.total, state = 0, SimpleNamespace(rows=0)

        def in_place(row):
            state.rows += 1
            row["x"] += 0.001 * state.rows
            return row["x"].clone(), row["y"]

        rows = [{"x": x.clone(), "y": y} for x, y in DATA]
        train(tmp_path / name, counting(), Keeping, {"train_data": rows, "transform": in_place}, save_every=1)

    run("examined")
    monkeypatch.setattr("trainer.task.Task._hints", property(lambda _: Hints(is_tested=True)))
    run("plain")
    assert_identical(tmp_path / "examined", tmp_path / "plain")
    assert curve(tmp_path / "examined", "train/calls") == [calls / 16 for calls in (1, 2, 3, 4)]


class Recomputed(nn.Module):
    def __init__(self, is_reentrant, trains_the_block):
        super().__init__()
        self.embedding, self.block = (
            nn.Linear(4, 4).requires_grad_(False),
            nn.Linear(4, 4).requires_grad_(trains_the_block),
        )
        self.head, self.is_reentrant = nn.Linear(4, 3), is_reentrant

    def forward(self, x):
        return self.head(checkpoint(self.block, self.embedding(x), use_reentrant=self.is_reentrant))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_block_that_a_reentrant_checkpoint_would_starve_is_refused(tmp_path):
    with pytest.raises(trainer.InputError, match=r"never learn. Give that checkpoint use_reentrant=False"):
        train(tmp_path / "starved", mean, lambda: Recomputed(True, True))
    assert train(tmp_path / "frozen", mean, lambda: Recomputed(True, False)).step == 4
    assert train(tmp_path / "mended", mean, lambda: Recomputed(False, True)).step == 4


def test_a_random_transform_asks_for_one_for_validation(tmp_path, capsys):
    fields = {"val_data": DATA, "transform": noisy}
    train(tmp_path / "random", mean, fields=fields)
    assert "Give the task a val_transform" in capsys.readouterr().err
    train(tmp_path / "given", mean, fields=fields | {"val_transform": tuple})
    train(tmp_path / "fixed", mean, fields=fields | {"transform": tuple})
    assert capsys.readouterr().err == ""
    own = random.Random()
    train(tmp_path / "unseeded", mean, fields={"transform": lambda row: (row[0] * own.random(), row[1])})
    assert "cannot be repeated or resumed exactly" in capsys.readouterr().err
