"""Edits that users make to their copy of the loop."""

import inspect
import sys
from dataclasses import replace

import pytest
import toy
from harness import assert_identical, curve, launcher, run
from toy import ToyConfig

import trainer.loop
from trainer import InputError, Stopped


def edited(*replacements):
    source = inspect.getsource(trainer.loop)
    for old, new in replacements:
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def with_scheduler(scheduler, named=True):
    source = edited(
        ("step = run.restore(model, optimizer", f"rates = {scheduler}; step = run.restore(model, optimizer, **named"),
        ('group["lr"] = lr * group["lr_scale"]', 'lr = group["lr"]'),
        ("optimizer.zero_grad()", "optimizer.zero_grad(); rates.step()"),
    ).replace("**named", "rates=rates" * named)
    exec("from torch.optim.lr_scheduler import *\n" + source, scope := {})
    return scope["train"]


@pytest.mark.parametrize("scheduler", ["MultiStepLR(optimizer, [2, 5], 0.3)", "OneCycleLR(optimizer, config.lr, 9)"])
def test_a_scheduler_resumes_exactly_and_refuses_another_rate(scheduler, tmp_path):
    config, loop = ToyConfig(out=tmp_path / "b", steps=8), with_scheduler(scheduler)
    toy.train(replace(config, out=tmp_path / "a"), loop=loop)
    with pytest.raises(Stopped):
        toy.train(replace(config, fault="SIGUSR1@3"), loop=loop)
    with pytest.raises(InputError, match="another --lr cannot apply, since rates"):
        toy.train(replace(config, lr=0.1, allow_change=True), loop=loop)
    toy.train(config, loop=loop)
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_scheduler_that_would_not_be_saved_gets_a_warning(tmp_path, capsys):
    toy.train(ToyConfig(out=tmp_path, steps=1), loop=with_scheduler("StepLR(optimizer, 2)", named=False))
    assert "would start the optimizer's scheduler anew" in capsys.readouterr().err


def logging(figure):
    return edited(
        ("optimizer.zero_grad()", f"figure = {figure}; optimizer.zero_grad()"),
        ('{"train/lr": lr}', '{"own": figure}'),
    )


def test_what_cannot_be_logged_is_named(tmp_path):
    exec(logging("task.model.head"), scope := {})
    with pytest.raises(InputError, match="cannot log 'own'"):
        toy.train(ToyConfig(out=tmp_path, steps=1), loop=scope["train"])


@pytest.mark.slow
def test_a_logged_norm_is_the_whole_tensors_under_fsdp(tmp_path):
    script = tmp_path / "train.py"
    main = "import toy, trainer\ntrainer.main(toy.build, toy.ToyConfig, loop=train)\n"
    script.write_text(logging("task.model.head.bias.grad.norm()") + main)
    flags, env = ["--steps", 2, "--micro-batch-size", 6], {"PYTHONPATH": toy.__file__.removesuffix("toy.py")}
    run(sys.executable, script, "--out", tmp_path / "one", *flags, env=env)
    run(*launcher("fsdp", "--num_processes", 2), script, "--out", tmp_path / "two", *flags, env=env)
    assert curve(tmp_path / "two", "own") == pytest.approx(curve(tmp_path / "one", "own"), rel=1e-4)
