"""The remedies that are followed by editing one's own script, or by launching it in another way."""

import math
import re
import shlex
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import TOY, launcher, run
from torch import nn
from torch.utils.data import DataLoader, default_collate

import trainer
from trainer import Config, TrainerError

INPUTS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": row, "y": int(row[0] > 0)} for row in INPUTS]


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh())


def blocks():
    return nn.Sequential(Block(), Block(), nn.Linear(4, 2))


def normed(norm):
    return lambda: nn.Sequential(nn.Linear(4, 2), norm(2))


def half_frozen():
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))


def loss(model, batch):
    return {"loss": nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="sum")}


def exploding(model, batch):
    return {"loss": model(batch["x"]).square().sum().exp()}


def undefined(model, batch):
    return {"loss": loss(model, batch)["loss"] * torch.nan}


def sgd(model, config):
    return torch.optim.SGD(model.parameters(), config.lr)


def unsendable(examples):
    return default_collate(examples) | {"lock": threading.Lock()}


def train(model=lambda: nn.Linear(4, 2), **given):
    """Each name is a field of the task or of the config."""
    fields = {name: given.pop(name) for name in given.keys() & trainer.Task.__dataclass_fields__.keys()}
    fields = {"train_data": ROWS, "val_data": ROWS[:4], "loss": loss} | fields
    config = replace(Config(out=Path("run"), steps=4, batch_size=4, warmup=0), **given)
    return trainer.train(lambda _: trainer.Task(model=model(), **fields), config)


TWO_SETS = {"val_data": {"a": ROWS[:4], "b": ROWS[4:8]}}
DIVERGING = {"loss": exploding, "optimizer": sgd, "clip": 0.0, "lr": 50.0, "steps": 10}
FROM_THE_FIRST = {"init_from": Path("run"), "out": Path("new")}
# What ran before, what is refused, the remedy, and the change that follows it.
CASES = [
    (None, {"train_data": DataLoader(ROWS, sampler=[2, 0])}, "Give loader.dataset", {"train_data": ROWS}),
    (None, {"balance": True}, "its `label`", {"label": "y"}),
    (None, {"balance": True}, "Drop the flag", {"balance": False}),
    (None, {"train_data": ROWS[:1], "val_data": "holdout"}, "Give more data", {"train_data": ROWS}),
    (None, {"activation_checkpointing": True}, "two or more blocks of one class", {"model": blocks}),
    (
        None,
        {"model": normed(nn.SyncBatchNorm), "same_bits": True},
        "plain BatchNorm",
        {"model": normed(nn.BatchNorm1d)},
    ),
    (None, {"model": spectral, "same_bits": True}, "drop the flag", {"same_bits": False}),
    (None, {"collate": unsendable, "workers": 1}, "add --workers 0", {"workers": 0}),
    (None, {"collate": unsendable, "workers": 1}, "return tensors and plain containers", {"collate": default_collate}),
    (None, TWO_SETS | {"monitor": "c/loss"}, "Give .*b/loss", {"monitor": "b/loss"}),
    (
        None,
        {"outputs": lambda model, batch: {"y": batch["y"]}, "metrics": lambda _: {"f1": 1.0}, "monitor": "f2"},
        "one of them, and --allow-change",
        {"monitor": "f1", "allow_change": True},
    ),
    (None, DIVERGING, "older than step 1, resume with --allow-change", {"lr": 1e-9, "allow_change": True}),
    (None, DIVERGING | {"save_every": 1}, "Otherwise give another --out", {"lr": 1e-9, "out": Path("new")}),
    (None, {"lr": 1e39, "steps": 1, "val_data": None}, "lower --lr and --allow", {"lr": 0.1, "allow_change": True}),
    (None, {"loss": undefined}, "mend the model or the loss", {"loss": loss, "out": Path("new")}),
    ({}, {"model": blocks, "steps": 6, "allow_change": True}, "another --out", {"out": Path("new")}),
    ({}, FROM_THE_FIRST | {"model": blocks}, "Build the same model", {"model": lambda: nn.Linear(4, 2)}),
    (
        {"model": half_frozen},
        FROM_THE_FIRST | {"model": half_frozen, "save_frozen": False, "seed": 1},
        "set save_frozen=True",
        {"save_frozen": True},
    ),
    ({}, {"train_data": ROWS[:40]}, "or another --out", {"out": Path("new")}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "refused", "remedy", "change"), CASES, ids=[case[2] for case in CASES])
def test_following_it_works(before, refused, remedy, change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if before is not None:
        train(**before)
    with pytest.raises(TrainerError, match=remedy):
        train(**refused)
    result = train(**refused | change)
    assert result.step == refused.get("steps", 4) and all(map(math.isfinite, result.metrics.values()))
    exported, live = trainer.load(result.folder).weights, result.model.state_dict()
    assert exported and all(torch.equal(value, live[name]) for name, value in exported.items())


def test_a_diverged_run_goes_on_from_an_older_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = DIVERGING | {"save_every": 1, "keep": 9, "allow_change": True}
    train(**saving | {"lr": 1e-9, "steps": 2})
    with pytest.raises(TrainerError, match="--init-from an older checkpoint"):
        train(**saving)
    older = Path("run/checkpoints/step-00000002")
    assert train(**DIVERGING | {"lr": 1e-9, "init_from": older, "out": Path("new")}).step == 10


def words_of(flags):
    return [TOY, "--out", "run", "--steps", 1, "--batch-size", 12, *shlex.split(flags)]


# The launcher's file and flags and the script's flags, as refused and as the remedy has them.
LAUNCHES = [
    (("deepspeed_zero2", "", "--precision fp16"), "Add (--precision fp32)", ("deepspeed_zero2", "", r"\1")),
    (("deepspeed_zero2", "", "--same-bits"), r"Use accelerate_configs/(\w+)", (r"\1", "", "--same-bits")),
    (("fsdp", "--fsdp_version 1", ""), r"--config_file accelerate_configs/(\w+)", (r"\1", "", "")),
    (
        ("hsdp", "--num_processes 2", ""),
        r"Give the launcher (\S+) and (\S+) to fit",
        ("hsdp", r"--num_processes 2 \1 1 \2 2", ""),
    ),
    (
        ("", "--gradient_accumulation_steps 3", "--grad-accum 2"),
        "without --micro-batch-size and --grad-accum",
        ("", "--gradient_accumulation_steps 3", ""),
    ),
    (("", "--gradient_clipping 2", ""), "end the command with: (.*)", ("", "--gradient_clipping 2", r"\1")),
    (("", "", "--num_processes 2"), r"as in `accelerate launch (.*?) \.\.\.", ("", r"\1 2", "")),
    (("", "", "--mixed_precision no"), r"the trainer's own (\S+)", ("", "", r"\1 fp32")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("refused", "remedy", "followed"), LAUNCHES, ids=[" ".join(case[0]) for case in LAUNCHES])
def test_launching_as_it_says_works(refused, remedy, followed, tmp_path):
    def launch(file, own, flags, code):
        return run(*launcher(file, *shlex.split(own)), *words_of(flags), cwd=tmp_path, code=code)

    found = re.search(remedy, said := launch(*refused, code=None))
    assert found, said
    assert "the model of step 1 is in" in launch(*map(found.expand, followed), code=0)
