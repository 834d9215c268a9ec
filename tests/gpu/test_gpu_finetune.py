"""DPO, text classes, QLoRA and generation on an accelerator."""

import asyncio

import pytest
from devices import DEVICE, waits_in_steps
from finetunes import command, home  # noqa: F401
from harness import assert_identical, cli, curve, rewound

import trainer
from trainer.predict.serve.served import Served
from trainer.recipes.finetune import causal

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.fixture(autouse=True)
def without_previews(monkeypatch):
    """They generate, which is slow on the simulated device. Exact match covers that."""
    monkeypatch.setattr(causal, "_preview", lambda *_: {})


def train(name, out, *flags):
    short = ["--steps", 2, "--save-every", 1, "--batch-size", 2, "--val-rows", 2, "--eval-every", 0]
    cli("train", *command(name, out), *short, *flags)


@pytest.mark.parametrize(
    ("name", "start", "precision"),
    [
        ("dpo-from-sft", "sft", "bf16"),
        ("dpo-full", "sft-full", "fp32"),
        ("bert", None, "fp16"),
        ("qlora", None, "bf16"),
    ],
)
def test_it_resumes_bit_for_bit_and_evaluates(name, start, precision, tmp_path):
    flags = ["--deterministic", "--precision", precision]
    if start:
        train(start, tmp_path / "start")
        flags += ["--init-from", tmp_path / "start"]
    train(name, tmp_path / "a", *flags)
    train(name, rewound(tmp_path / "a", tmp_path / "b", 1), *flags)
    assert_identical(tmp_path / "b", tmp_path / "a")
    model = trainer.load(tmp_path / "b")
    scores = model.evaluate(exact_match=name != "bert", max_tokens=3)
    assert scores["loss"] == pytest.approx(curve(tmp_path / "a", "val/loss")[-1], rel=2e-2)
    assert next(model.model.parameters()).device.type == DEVICE.type


@pytest.mark.parametrize(
    "words",
    [
        "finetune --model llama --data pairs.jsonl --objective reward",
        "finetune --model llama --data sums.jsonl --objective grpo --group-size 2 --answer-tokens 2",
        "lm --arch llama --data sums.jsonl --text-column question --context 16 --within-documents",
    ],
)
def test_the_other_stages_resume_bit_for_bit(words, tmp_path):
    command = ["train", *words.split(), "--steps=2", "--save-every=1", "--batch-size=2", "--val-rows=2", "--out"]
    cli(*command, tmp_path / "a")
    cli(*command, rewound(tmp_path / "a", tmp_path / "b", 1))
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_dpo_step_does_not_wait_for_the_device(tmp_path):
    with waits_in_steps() as waits:
        train("dpo", tmp_path, "--steps", 7, "--log-every", 7, "--save-every", 0)
    assert not waits


def test_the_servers_thread_runs_the_model_on_the_device_and_an_export_leaves_it(tmp_path):
    train("bert", tmp_path / "run")
    model = trainer.load(tmp_path / "run")
    (row,), _ = asyncio.run(Served(model._predictor, "bert", "bert").label([["loop", "seed"]]))
    assert row["probabilities"] == model.predict(["loop", "seed"])[0]["probabilities"]
    assert (model.export(tmp_path / "export", merge=True) / "model.safetensors").exists()
