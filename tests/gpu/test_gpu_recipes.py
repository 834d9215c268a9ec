"""Every recipe on an accelerator: train, stop, resume, evaluate, predict, --check and --profile."""

import json
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, brief_tools, in_steps, waits_in_steps  # noqa: F401
from harness import assert_identical, cli, curve
from recipe_runs import COMMANDS, home  # noqa: F401

import trainer
from trainer.recipes.image import positions

pytestmark = pytest.mark.gpu
# Its position embeddings are resized, as DINOv2's always are.
COMMANDS = COMMANDS | {"resized": "image --data pictures --model vit --size 48"}
INPUTS = {"lm": "the", "image": "pictures/red/0.png", "tabular": "table.csv", "finetune": "1 plus 1?"}


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def train(name, out, *flags, code=0):
    cli("train", *COMMANDS[name].split(), "--steps", 7, "--batch-size", 8, "--out", out, *flags, code=code)


@pytest.mark.parametrize("name", COMMANDS)
def test_it_stops_resumes_bit_for_bit_evaluates_and_predicts(name, tmp_path, capsys):
    flags = ["--deterministic", "--log-every", 1, "--eval-every", 2, "--micro-batch-size", 4]
    train(name, tmp_path / "a", *flags)
    assert f"device {DEVICE.type}" in capsys.readouterr().out
    with in_steps(3, 3, lambda phase: phase == "data" and os.kill(os.getpid(), signal.SIGUSR1)):
        train(name, tmp_path / "b", *flags, code=75)
    train(name, tmp_path / "b", *flags)
    assert "resumed from step 3" in capsys.readouterr().out
    assert_identical(tmp_path / "b", tmp_path / "a")

    cli("evaluate", tmp_path / "b", "--json")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(curve(tmp_path / "a", "val/loss")[-1], rel=2e-2)
    recipe, trained = COMMANDS[name].split()[0], trainer.load(tmp_path / "b")
    assert trained.predict(INPUTS[recipe], max_tokens=4) and next(trained.model.parameters()).device.type == DEVICE.type


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["gpt", "lstm-lines", "image", "pretrained", "tabular", "lora"])
def test_its_steps_do_not_wait_for_the_device(name, precision, tmp_path):
    with waits_in_steps() as waits:
        train(name, tmp_path, "--precision", precision, "--log-every", 7)
    assert not waits and not curve(tmp_path, "train/skipped_steps")


@pytest.mark.parametrize("name", ["gpt", "lstm-lines", "image", "resized", "tabular", "lora"])
def test_it_passes_its_checks_and_can_be_profiled(name, tmp_path, capsys):
    train(name, tmp_path / "run", "--check")
    assert "ok    checkpoint round trip" in capsys.readouterr().out
    train(name, tmp_path / "run", "--profile")
    said = capsys.readouterr().out
    assert f"on {DEVICE.type}" in said and "verdict: " in said


def test_positions_are_resized_to_the_same_values():
    grid = torch.randn(1, 3, 5, 6, device=DEVICE)
    with positions._AsMatrixProducts():
        found = F.interpolate(grid, size=(7, 4), mode="bicubic", align_corners=False)
    torch.testing.assert_close(found.cpu(), F.interpolate(grid.cpu(), size=(7, 4), mode="bicubic"), atol=1e-2, rtol=0)
