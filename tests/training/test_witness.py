"""A resume notices edited code, and nothing else."""

import json
import re
import shutil
import time
from types import SimpleNamespace

import jobs
import pytest
import torch
import torch.nn.functional as F
from harness import assert_identical, cli, contents, rewound, weights
from torch import nn
from torch.utils.data import TensorDataset

import trainer

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X[:, :3].argmax(1))


class Net(nn.Module):
    def __init__(self, activation=F.relu, dropout=0.1, backbone=0):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16)).requires_grad_(False).eval()
        for tensor in (self.backbone[0].weight, self.backbone[1].weight, self.backbone[1].running_mean):
            tensor.copy_(torch.randn(tensor.shape, generator=torch.Generator().manual_seed(backbone)))
        self.activation, self.dropout, self.head = activation, nn.Dropout(dropout), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.dropout(self.activation(self.backbone(x))))


def cross_entropy(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[1], **options)


def script(model=Net, **fields):
    given = {"train_data": DATA, "val_data": "holdout", "loss": cross_entropy} | fields
    return lambda config: trainer.Task(model=model(), **given)


def train(build, folder, **settings):
    usual = {"out": folder, "steps": 6, "batch_size": 8, "save_every": 2, "eval_every": 2, "keep": 9, "lr": 0.05}
    return trainer.train(build, trainer.Config(**usual | settings))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(script(), tmp_path_factory.mktemp("witness") / "run").folder


def scaled(row):
    return 1.02 * row[0], row[1]


EDITS = {
    "the model's output": script(lambda: Net(F.gelu)),
    "the loss": script(loss=lambda model, batch: cross_entropy(model, batch, label_smoothing=0.01)),
    "the transformed batch": script(transform=scaled, val_transform=tuple),
    "the validation batch": script(val_transform=scaled),
    "the dropout": script(lambda: Net(dropout=0.2)),
    "the frozen backbone.0.weight": script(lambda: Net(backbone=1)),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused_on_a_resume_and_on_a_finished_run(name, finished, tmp_path):
    for folder in (rewound(finished, tmp_path / "stopped", 4), shutil.copytree(finished, tmp_path / "finished")):
        before = contents(folder)
        with pytest.raises(trainer.InputError, match=f"other code.*, {name} gave.*--fresh.*--allow-change"):
            train(EDITS[name], folder)
        assert contents(folder) == before


def with_a_print(model, batch):
    print("the batch has", len(batch[0]))
    inputs, labels = batch
    return {"loss": -model(inputs).log_softmax(1)[torch.arange(len(labels)), labels].sum(), "rows": len(labels)}


@pytest.mark.parametrize(
    "build, settings",
    [
        (script(loss=with_a_print), {}),
        (script(), {"micro_batch_size": 1}),
        (script(), {"precision": "bf16"}),
        (script(), {"precision": "fp16"}),
        (script(), {"activation_checkpointing": False, "workers": 0, "deterministic": False}),
    ],
)
def test_other_wording_another_split_and_another_precision_are_no_edit(build, settings, finished, tmp_path):
    folder = rewound(finished, tmp_path / "run", 2)
    assert train(build, folder, **settings).step == 6
    assert train(script(), rewound(folder, tmp_path / "back", 4)).step == 6


def test_an_allowed_edit_is_recorded_and_shown_and_begins_a_new_best(finished, tmp_path, capsys):
    higher = script(loss=lambda model, batch: cross_entropy(model, batch) + 5)
    folder = shutil.copytree(finished, tmp_path / "run")
    train(higher, folder, steps=10, allow_change=True)
    train(higher, again := rewound(folder, tmp_path / "again", 6), steps=10, allow_change=True)
    assert_identical(again, folder)
    changes = json.loads((again / "config.json").read_text())["changes"]
    assert [(change["step"], change["setting"]) for change in changes] == [(6, "--steps"), (6, "the loss")]
    assert json.loads((folder / "model" / "training.json").read_text())["best_step"] > 6
    capsys.readouterr()
    cli("inspect", folder)
    shown = capsys.readouterr().out
    assert "at step 6, the loss changed from" in shown and re.search(r"val/loss 5\.\d+ at step (8|10)", shown)
    assert train(higher, folder, steps=10).step == 10


def test_an_allowed_backbone_is_the_one_that_the_run_goes_on_with(finished, tmp_path):
    train(EDITS["the frozen backbone.0.weight"], folder := rewound(finished, tmp_path / "run", 4), allow_change=True)
    for name in ("0.weight", "1.weight", "1.running_mean"):
        assert weights(folder)[f"backbone.{name}"].equal(Net(backbone=1).backbone.state_dict()[name])


def test_a_model_that_is_drawn_anew_outside_build_resumes_with_its_stored_frozen_weights(tmp_path):
    def task():
        model = nn.Sequential(nn.Linear(4, 16).requires_grad_(False), nn.Linear(16, 3))
        return trainer.Task(model=model, train_data=DATA, loss=cross_entropy)

    train(task(), tmp_path / "whole")
    train(task(), rewound(tmp_path / "whole", tmp_path / "resumed", 4))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def annealed():
    state = SimpleNamespace(calls=0)

    def loss(model, batch):
        state.calls += 1
        return cross_entropy(model, batch) * state.calls

    return loss


def growing():
    sizes = []
    return lambda row: sizes.append(1) or (row[0] * len(sizes) / 100, row[1])


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"loss": annealed()},
        lambda: {"loss": lambda model, batch: cross_entropy(model, batch) * (1 + time.perf_counter_ns() % 997)},
        lambda: {"loss": lambda model, batch: cross_entropy(model, (torch.randn_like(batch[0]), batch[1]))},
        lambda: {"transform": growing()},
        lambda: {"transform": lambda row: (row[0] * (time.perf_counter_ns() % 997), row[1])},
    ],
)
def test_what_the_witness_cannot_judge_it_lets_pass(fields, tmp_path):
    train(build := script(**fields()), tmp_path / "whole")
    assert train(build, rewound(tmp_path / "whole", tmp_path / "same program", 4)).step == 6
    assert train(script(**fields()), rewound(tmp_path / "whole", tmp_path / "new", 4), precision="bf16").step == 6


def test_an_edit_is_noticed_where_the_loss_is_a_method_of_an_object_that_holds_the_whole_loop(tmp_path):
    jobs.Job().train(config := jobs.JobConfig(out=tmp_path, steps=2))
    with pytest.raises(trainer.InputError, match="the model's output gave"):
        jobs.Edited().train(config)


def test_the_witness_holds_a_few_numbers_and_no_example(finished):
    witness = json.dumps(json.loads((finished / "checkpoints/step-00000006/state.json").read_text())["witness"])
    numbers = {round(float(number), 4) for number in re.findall(r"-?\d+\.\d+", witness)}
    assert 0 < len(numbers) < 40 and numbers.isdisjoint(round(value, 4) for value in X.flatten().tolist())
