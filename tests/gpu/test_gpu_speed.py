"""What a run on an accelerator chooses with no flag, and that the fast paths equal the plain ones there."""

import gc
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toy
from devices import DEVICE, IS_SIMULATED, only_simulated, two_devices
from fast_runs import at_home, home, record, words  # noqa: F401
from harness import BIN, TRAIN, assert_follows, assert_identical, cli, curve, launcher, rewound, run
from heads import inputs, plain, results
from packed_rows import WINDOW, rows, tiny
from torch import nn
from toy import ToyConfig

import trainer
from trainer.causal.model_trial import choose_batches
from trainer.data.placement import to_device
from trainer.recipes.finetune import causal
from trainer.speed import attention, estimates, graphs
from trainer.training import fast_paths

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("at_home")]
SHORT = ["--steps", 4, "--save-every", 2, "--eval-every", 0, "--val-rows", 2, "--batch-size", 4]


@pytest.fixture(autouse=True)
def without_previews(monkeypatch):
    monkeypatch.setattr(causal, "_preview", lambda *_: {})


def train(name, out, *flags, code=0):
    cli("train", *words(name, out, *SHORT, *flags), code=code)
    return code or record(out)


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("large-vocabulary", ["CUDA graphs"]),
        ("image", ["CUDA graphs"]),
        ("wide", ["variable-length attention", "lean adapters"]),
    ],
)
def test_a_plain_command_takes_bf16_and_its_fast_paths_and_resumes_bit_for_bit(name, paths, tmp_path, capsys):
    stored = train(name, tmp_path / "a")
    assert " | ".join(["bf16", "eager", *paths, "deterministic"]) in capsys.readouterr().out
    assert stored["choices"] == {"fast_paths": dict.fromkeys(paths, True)}
    assert stored["settings"].get("base_dtype", "bf16") == "bf16"
    train(name, rewound(tmp_path / "a", tmp_path / "b", 2))
    assert_identical(tmp_path / "b", tmp_path / "a")


@only_simulated
@pytest.mark.parametrize(
    ("name", "expected"), [("gpt", "fp16"), ("image", "fp16"), ("wide", "fp32"), ("frozen", "fp32")]
)
def test_a_card_without_bf16_gets_what_suits_the_model(name, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SIMULATED_BF16", "0")
    stored = train(name, tmp_path / "a", "--steps", 1)
    assert (stored["launch"]["precision"], stored["settings"].get("base_dtype", "fp32")) == (expected, "fp32")
    train(name, tmp_path / "b", "--precision", "bf16", code=2)
    assert "this GPU has no bf16" in capsys.readouterr().err


@only_simulated
def test_a_stored_run_with_a_bf16_base_goes_on_on_a_card_without_bf16(tmp_path, monkeypatch):
    train("wide", tmp_path / "a")
    monkeypatch.setenv("SIMULATED_BF16", "0")
    stored = train("wide", rewound(tmp_path / "a", tmp_path / "b", 2))
    assert (stored["launch"]["precision"], stored["settings"]["base_dtype"]) == ("fp32", "bf16")


def test_a_users_task_resumes_in_its_precision_without_the_flag(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a", steps=4, save_every=2, precision="bf16"))
    toy.train(ToyConfig(out=rewound(tmp_path / "a", tmp_path / "b", 2), steps=4, save_every=2))
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_named_precision_and_a_stored_one_hold_and_other_tasks_keep_fp32(tmp_path):
    assert train("wide", tmp_path / "a", "--precision", "fp32")["settings"]["base_dtype"] == "fp32"
    assert train("wide", rewound(tmp_path / "a", tmp_path / "b", 2))["launch"]["precision"] == "fp32"
    assert_identical(tmp_path / "b", tmp_path / "a")
    toy.train(ToyConfig(out=tmp_path / "own", steps=1))
    assert (
        record(tmp_path / "own")["launch"]["precision"]
        == train("tabular", tmp_path / "c")["launch"]["precision"]
        == "fp32"
    )


@pytest.mark.parametrize(("flags", "expected"), [([], "bf16"), (["--mixed_precision", "no"], "fp32")])
def test_the_launcher_names_a_precision_only_if_it_was_given_one(flags, expected, tmp_path):
    launch = [BIN / "accelerate", "launch", "--num_processes", 1, *flags]
    run(*launch, "-m", "trainer", "train", *words("gpt", tmp_path, "--steps", 1, "--val-rows", 1))
    assert record(tmp_path)["launch"]["precision"] == expected


def test_fp16_trains_weights_that_came_in_half_precision(tmp_path):
    task = toy.regression(model=nn.Linear(4, 1).bfloat16())
    assert trainer.train(task, ToyConfig(out=tmp_path, steps=2, precision="fp16")).model.weight.dtype == torch.float32


def test_a_run_compiles_by_its_size_and_goes_on_where_it_cannot(tmp_path, monkeypatch, capsys):
    assert train("gpt", tmp_path / "short")["settings"]["compile"] is False
    monkeypatch.setattr(estimates, "_SECONDS_THAT_REPAY_COMPILING", 1e-3)
    assert train("gpt", tmp_path / "not", "--no-compile")["settings"]["compile"] is False
    stored = train("gpt", tmp_path / "long")
    assert stored["settings"]["compile"] is True and stored["choices"]["fast_paths"]["compiling"] != IS_SIMULATED
    assert ("this run goes without compiling: " in capsys.readouterr().out) == IS_SIMULATED
    assert train("gpt", rewound(tmp_path / "short", tmp_path / "resumed", 2))["settings"]["compile"] is False


@pytest.mark.parametrize(
    ("name", "precision"), [("gpt", "bf16"), ("gpt", "fp16"), ("image", "fp32"), ("tabular", "fp32")]
)
def test_graphs_give_the_plain_run_with_dropout_accumulation_and_norms(name, precision, tmp_path, monkeypatch):
    flags, replays, usual = ["--micro-batch-size", 2, "--precision", precision], [], graphs._Replay.apply
    monkeypatch.setattr(graphs._Replay, "apply", lambda *given: replays.append(1) or usual(*given))
    train(name, tmp_path / "graphs", *flags)
    monkeypatch.setattr(fast_paths, "has_graphs", lambda _: False)
    assert train(name, tmp_path / "plain", *flags)["choices"] == {"fast_paths": {}} and len(replays) == 1 + 4 * 2
    assert_identical(tmp_path / "graphs", tmp_path / "plain")


def test_a_second_forward_pass_before_the_backward_takes_the_plain_way():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(DEVICE)
    batches = [{"x": torch.full((1, 2), value, device=DEVICE)} for value in (1.0, -3.0)]

    def gradients(loss):
        return torch.autograd.grad(sum(loss(model, batch)["loss"] for batch in batches), list(model.parameters()))

    def loss(model, batch):
        return {"loss": model(batch["x"]).square().sum()}

    for ours, theirs in zip(gradients(graphs.GraphedLoss(loss, model)), gradients(loss), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.cpu())


def test_an_operator_without_a_deterministic_kernel_is_named_once_and_the_run_goes_on(tmp_path, capsys):
    def loss(model, batch):
        return {"loss": F.adaptive_max_pool2d(model(batch[0])[:, None, None], 1).sum()}

    assert trainer.train(toy.regression(loss=loss), ToyConfig(out=tmp_path, steps=3)).step == 3
    assert len(re.findall(r"adaptive_max_pool2d_backward\w* has no deterministic kernel", capsys.readouterr().err)) == 1


def test_the_padded_vocabulary_changes_no_value_or_shape():
    given = [tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad) for tensor in inputs(9)]
    hidden, weight, targets, bias = given
    loss = trainer.linear_cross_entropy(hidden, weight, targets, bias, cap=3.0)
    found = [tensor.cpu() for tensor in (loss, *torch.autograd.grad(loss * 0.5, [hidden, weight, bias]))]
    torch.testing.assert_close(found, list(results(plain, *inputs(9), cap=3.0)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("settings", [{"sliding_window": None}, WINDOW])
def test_variable_length_attention_gives_the_losses_of_padded_rows(settings, monkeypatch):
    batches = choose_batches(model := tiny("mistral", **settings), 64)
    batch = to_device(batches.collate(rows()), DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        expected = batches.losses(model.to(DEVICE), batch, "none")
        monkeypatch.delattr(attention, "_side_by_side")
        with batches.with_varlen():
            torch.testing.assert_close(batches.losses(model, batch, "none").cpu(), expected.cpu(), rtol=0, atol=0.05)


def test_grouped_heads_in_fp32_are_repeated_for_the_fused_kernel(monkeypatch):
    batches, usual, seen = choose_batches(model := tiny("llama"), 64), F.scaled_dot_product_attention, []

    def spy(query, key, *args, **options):
        seen.append((query.shape[1], key.shape[1], options.get("enable_gqa", False)))
        return usual(query, key, *args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    batches(model.to(DEVICE), to_device(batches.collate(rows()), DEVICE))
    assert seen == [(2, 2, False)] * 2


@only_simulated
def test_a_known_card_gets_its_mfu_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_NAME", "NVIDIA L4")
    train("gpt", tmp_path)
    assert curve(tmp_path, "perf/mfu")[-1] == pytest.approx(curve(tmp_path, "perf/flops_per_second")[-1] / 121e12)


def hungry(config):
    """Each example needs 4 MB for its backward pass."""

    def loss(model, batch):
        return {"loss": (model(batch[0]).expand(-1, 2**18) * 0.5).sin().sum() / 2**18}

    return toy.regression(model=nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)), loss=loss)


@only_simulated
def test_a_batch_that_does_not_fit_is_halved_and_a_resume_keeps_that(tmp_path, monkeypatch, capsys):
    config = ToyConfig(out=tmp_path / "given", steps=10, batch_size=24, micro_batch_size=3)
    trainer.train(hungry, config)
    gc.collect()
    with monkeypatch.context() as patch:
        patch.setenv("SIMULATED_MEMORY", str(torch.simulated.counters.allocated + 16 * 2**20))
        trainer.train(hungry, found := replace(config, out=tmp_path / "found", micro_batch_size=None))
        with pytest.raises(trainer.TrainerError, match="out of memory"):
            trainer.train(hungry, replace(config, out=tmp_path / "insisted", micro_batch_size=24))
    assert "24 runs out of memory, so this run takes micro-batches of 3" in capsys.readouterr().out
    trainer.train(hungry, replace(found, out=rewound(found.out, tmp_path / "resumed", 5)))
    for name in ("found", "resumed"):
        assert record(tmp_path / name)["choices"]["micro_batch_size"] == 3
        assert_identical(tmp_path / name, config.out)


@only_simulated
def test_a_batch_is_halved_by_what_its_rollout_makes_of_it(tmp_path, monkeypatch):
    def build(config):
        task = hungry(config)
        return replace(task, rollout=lambda model, batch: {"made": batch}, loss=lambda m, b: task.loss(m, b["made"]))

    gc.collect()
    monkeypatch.setenv("SIMULATED_MEMORY", str(torch.simulated.counters.allocated + 16 * 2**20))
    trainer.train(build, ToyConfig(out=tmp_path, steps=2, batch_size=24))
    assert record(tmp_path)["choices"]["micro_batch_size"] == 3


@only_simulated
@two_devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_all_processes_halve_when_one_is_short_of_memory(strategy, tmp_path):
    trainer.train(hungry, ToyConfig(out=tmp_path / "one", steps=3, batch_size=24, micro_batch_size=3))
    (tmp_path / "train.py").write_text(
        f"import os, sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\nimport trainer, test_gpu_speed as own\n"
        "os.environ['SIMULATED_MEMORY'] = str(2**24 if os.environ['RANK'] == '1' else 2**30)\n"
        "trainer.main(own.hungry, own.ToyConfig)\n"
    )
    said = run(*launcher(strategy), tmp_path / "train.py", "--out", tmp_path / "two", "--steps", 3, "--batch-size", 24)
    assert "batch 24 = 3 micro × 4 accumulation × 2 processes" in said
    assert_follows(tmp_path / "two", tmp_path / "one")


@two_devices
def test_shards_share_muons_work_and_follow_one_device(tmp_path):
    flags = ["--micro-batch-size", 2, "--precision", "fp32"]
    train("gpt", tmp_path / "one", *flags)
    run(*launcher("fsdp"), TRAIN, *words("gpt", tmp_path / "two", *SHORT, *flags))
    assert_follows(tmp_path / "two", tmp_path / "one", 1e-4 if IS_SIMULATED else 2e-2)
