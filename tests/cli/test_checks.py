"""Each check against a task with that bug planted."""

import contextlib
import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toy
from torch import nn
from torch.utils.data import Subset, TensorDataset

import trainer
from trainer import Config, Task, TrainerError


class Net(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.calls = bug, 0
        self.hidden, self.head = nn.Linear(5 if bug == "width" else 6, 32), nn.Linear(32, 4)
        self.extra = {"list": [nn.Linear(32, 32)], "dict": {"a": nn.Linear(32, 32)}, "unused": nn.Linear(2, 2)}.get(bug)

    def forward(self, x):
        self.calls += self.training
        x = F.relu(self.hidden(x * (self.bug != "blind")))
        match self.bug:
            case "dropout":
                x = F.dropout(x, 0.2)
            case "sqrt":
                x = (x * (x > 0.1)).sqrt()
            case "counter":
                x = x * (1 + 0.01 * self.calls * self.training)
            case "unseeded":
                x = x + np.random.default_rng().random() * 0.01 * self.training
        return {"softmax": lambda y: y.softmax(1), "loud": lambda y: y * 300}.get(self.bug, lambda y: y)(self.head(x))


def planted(bug):
    def loss(model, batch):
        logits, labels = model(batch[0]), batch[1]
        if bug == "broadcast":
            return {"loss": (logits[:, :1] - labels).square().sum() / 4}
        total = F.cross_entropy(logits, labels, reduction="mean" if bug == "mean" else "sum", label_smoothing=0.2)
        right = (logits.argmax(1) == labels).float() + 1
        return {"loss": total, "accuracy": right.mean() if bug == "mean metric" else right.sum()}

    def build(config):
        x, y = torch.randn(300, 6), torch.arange(300) % 4
        x[123, 2], y[77] = math.nan if bug == "nan" else 0, 4 if bug == "label" else 1
        data = TensorDataset(x, y)
        val = Subset(data, range(247 if bug == "leak" else 250, 300))
        return Task(model=Net(bug), train_data=Subset(data, range(250)), val_data=val, loss=loss)

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "check", "remedy"),
    [
        ("width", "shapes", r"test_checks.py:\d+"),
        ("label", "labels in range", "a label is 4"),
        ("nan", "no NaN inputs", "missing values"),
        ("leak", "no example in both splits", "3 of 53"),
        ("list", "all layers registered", "extra .*nn.ModuleList"),
        ("dict", "all layers registered", "extra"),
        ("loud", "starting loss", "chance among 4 classes"),
        ("softmax", "starting loss", "softmax"),
        ("mean", "loss adds up", 'reduction="sum"'),
        ("mean metric", "loss adds up", "'accuracy'"),
        ("broadcast", "loss adds up", "broadcast"),
        ("dropout", "evaluation is repeatable", "training=self.training"),
        ("unused", "finite gradients", "extra.weight"),
        ("sqrt", "finite gradients", "hidden.weight.* not finite"),
        ("blind", "one batch overfits", "input reaches the output"),
        ("unseeded", "two seeded runs agree", "unseeded generator"),
        ("counter", "checkpoint round trip", "registered buffer"),
    ],
)
def test_a_planted_bug_is_the_first_failure_and_gets_its_remedy(bug, check, remedy, capsys):
    with pytest.raises(TrainerError, match=f"checks failed:\n  {check}: .*{remedy}"):
        trainer.check(planted(bug), Config(lr=3e-3))
    assert f"FAIL  {check}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_sound_tasks_pass_and_the_run_folder_is_left_alone(stream, tmp_path, capsys):
    task = planted(None)(None)
    before = [parameter.clone() for parameter in task.model.parameters()]
    trainer.check(task, Config(out=tmp_path / "run"))
    trainer.check(toy.build, toy.ToyConfig(out=tmp_path / "run", stream=stream))
    assert len(re.findall("^ok ", capsys.readouterr().out, re.MULTILINE)) == 24 and not list(tmp_path.iterdir())
    assert all(itertools.starmap(torch.equal, zip(before, task.model.parameters(), strict=True)))


def test_rows_that_repeat_by_nature_are_no_leak():
    x = torch.randint(2, (300, 6), generator=torch.Generator().manual_seed(0)).float()
    trainer.check(replace(planted(None)(None), train_data=TensorDataset(x, x[:, 0].long()), val_data="holdout"))


def test_a_loss_that_couples_examples_gets_a_warning_and_one_that_draws_noise_does_not(capsys):
    def contrastive(model, batch):
        scores = model(batch[0]) @ model(batch[0] + 0.1).T
        return {"loss": F.cross_entropy(scores, torch.arange(len(scores)), reduction="sum")}

    def mildly(model, batch):
        return {"loss": task.loss(model, batch)["loss"] + (model(batch[0]) - model(batch[0]).mean(0)).abs().sum()}

    def noisy(model, batch):
        return task.loss(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    task = planted(None)(None)
    for loss, couples in ((contrastive, True), (mildly, True), (noisy, False)):
        with contextlib.suppress(TrainerError):
            trainer.check(replace(task, loss=loss))
        line = re.search(r".*loss adds up.*", capsys.readouterr().out)[0]
        assert re.match("warn .*couples the examples.*global batch" if couples else "ok ", line)
