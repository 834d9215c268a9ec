import json
import random
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
from harness import (
    TOY,
    assert_identical,
    assert_same_weights,
    checkpoints,
    contents,
    curve,
    events,
    lines,
    run,
    weights,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import ToyConfig

import trainer
from trainer import InputError, Stopped


def interrupted(config, step, **options):
    with pytest.raises(Stopped, match=f"at step {step} by SIGUSR1"):
        toy.train(replace(config, fault=f"SIGUSR1@{step}"), **options)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(1, 11), st.booleans(), st.sampled_from([7, 36, 60]), st.sampled_from([0.0, 0.9]), st.integers(1, 5))
def test_a_stop_at_any_step_resumes_bit_for_bit(tmp_path_factory, stop, stream, rows, ema, log_every):
    folder = tmp_path_factory.mktemp("run")
    config = ToyConfig(out=folder / "a", steps=12, stream=stream, rows=rows, ema=ema, log_every=log_every, grad_accum=2)
    toy.train(config)
    interrupted(replace(config, out=folder / "b"), stop)
    toy.train(replace(config, out=folder / "b"))
    assert_identical(folder / "b", folder / "a")


@pytest.mark.parametrize("stop", [5, 8], ids=["at the end of an epoch", "inside the second"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "fast-muon"])
def test_resume_around_an_epochs_end(stop, optimizer, tmp_path, capsys):
    config = ToyConfig(out=tmp_path / "a", dropout=0.5, steps=11, held=0, optimizer=optimizer)
    toy.train(config)
    interrupted(replace(config, out=tmp_path / "b"), stop)
    toy.train(replace(config, out=tmp_path / "b"))
    assert f"resumed from step {stop}\n" in capsys.readouterr().out
    assert_identical(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_real_kill_resumes_with_another_worker_count(method, tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a"))
    command = [sys.executable, TOY, "--out", tmp_path / "b", "--no-background-save", "--fault", "SIGKILL@13"]
    run(*command, "--workers", 2, code=-9, env={"TOY_START_METHOD": method})
    assert "resumed from step 10" in run(*command, "--workers", 1, env={"TOY_START_METHOD": method})
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_points_logged_after_the_checkpoint_appear_once_even_after_half_written_lines(tmp_path):
    config = ToyConfig(out=tmp_path / "run", steps=18, save_every=10, eval_every=10)
    with pytest.raises(ValueError, match="planted"):
        toy.train(replace(config, fault="raise@16"))
    with (config.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 16, "train/lo')
    with next((config.out / "tensorboard").iterdir()).open("ab") as file:
        file.write(b"\x40\0\0\0\0\0\0\0half")
    toy.train(config)
    assert [line["step"] for line in lines(config.out) if "train/loss" in line] == [*range(1, 19)]
    assert [point.step for point in events(config.out).Scalars("train/loss")] == [*range(1, 19)]


@pytest.mark.parametrize("step", [10, 20], ids=["midway", "the last"])
def test_an_evaluation_that_a_stop_cut_off_happens_on_resume(step, tmp_path):
    config = ToyConfig(out=tmp_path / "a", micro_batch_size=2)
    toy.train(config)
    config = replace(config, out=tmp_path / "b")
    with pytest.raises(Stopped):
        toy.train(replace(config, fault=f"eval-SIGTERM@{step}"))
    assert step not in [line["step"] for line in lines(config.out) if "val/loss" in line]
    if step < 20:  # the owed evaluation is logged, and then lost again with the attempt
        (tmp_path / "b.struck").unlink()
        with pytest.raises(ValueError, match="planted"):
            toy.train(replace(config, fault="raise@12"))
    toy.train(config)
    assert_identical(config.out, tmp_path / "a")
    assert [point.step for point in events(config.out).Scalars("val/loss")] == [5, 10, 15, 20]
    assert [point.step for point in events(config.out).Scalars("train/loss")] == [*range(1, 21)]


def test_fp16_overflows_are_not_failures_and_the_scaler_resumes(tmp_path):
    def build(config):
        return replace(toy.build(config), loss=lambda m, b: {"loss": toy.Faults(config)(m, b)["loss"] * 3000})

    config = ToyConfig(out=tmp_path / "a", precision="fp16", steps=16, held=0, max_bad_steps=2)
    result = toy.train(config, build)
    assert 5 < result.metrics["train/overflow_steps"] < 16 and "train/skipped_steps" not in result.metrics
    assert result.metrics["train/loss_scale"] < 2**11
    unscaled = curve(
        toy.train(replace(config, out=tmp_path / "fp32", precision="fp32"), build).folder, "train/grad_norm"
    )
    assert min(unscaled) / 2 < result.metrics["train/grad_norm"] < max(unscaled) * 2
    interrupted(replace(config, out=tmp_path / "b"), 4, build=build)
    toy.train(replace(config, out=tmp_path / "b"), build)
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_extra_objects_and_the_global_generators_resume(tmp_path, monkeypatch):
    class Diary:
        def __init__(self):
            self.draws = []

        def state_dict(self):
            return {"draws": self.draws}

        def load_state_dict(self, state):
            self.draws = state["draws"]

    restore, continues = trainer.Run.restore, trainer.Run.continues

    def train(config):
        diary = Diary()

        def drawing(run, step, evaluate):
            if (going := continues(run, step, evaluate)) and step:
                diary.draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
            return going

        monkeypatch.setattr(trainer.Run, "restore", lambda run, *both: restore(run, *both, diary=diary))
        monkeypatch.setattr(trainer.Run, "continues", drawing)
        toy.train(config)
        return diary.draws

    expected = train(ToyConfig(out=tmp_path / "a", steps=6))
    with pytest.raises(Stopped):
        train(ToyConfig(out=tmp_path / "b", steps=6, fault="SIGUSR1@3"))
    assert train(ToyConfig(out=tmp_path / "b", steps=6)) == expected and len(expected) == 5


def test_a_finished_run_says_so_and_returns_its_model(tmp_path, capsys):
    first = toy.train(ToyConfig(out=tmp_path, steps=4, ema=0.9))
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    again = toy.train(ToyConfig(out=tmp_path, steps=4, ema=0.9))
    assert "already finished" in capsys.readouterr().out and contents(tmp_path) == before
    assert again.metrics == first.metrics
    torch.testing.assert_close(dict(again.model.state_dict()), weights(tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "allow", "message"),
    [
        ({"lr": 0.1}, False, "--lr was 0.003 and is now 0.1.*--allow-change"),
        ({"steps": 30}, False, "--steps was 20 and is now 30"),
        ({"dropout": 0.1}, False, "--dropout"),
        ({"seed": 5}, True, "cannot go on with a change to --seed"),
        ({"rows": 61}, True, "the training data was"),
        ({"batch_norm": False}, True, "another model"),
        ({"steps": 2}, True, "past the 2 that --steps gives"),
    ],
)
def test_a_change_that_alters_the_result_is_refused_by_name(change, allow, message, tmp_path):
    config = ToyConfig(out=tmp_path / "run")
    interrupted(config, 3)
    before = contents(config.out)
    with pytest.raises(InputError, match=message):
        toy.train(replace(config, allow_change=allow, **change))
    assert contents(config.out) == before


def test_one_changed_value_in_the_data_is_refused(tmp_path):
    def altered(config):
        task = toy.build(config)
        task.train_data[41]["tokens"][1] += 1
        return task

    interrupted(config := ToyConfig(out=tmp_path / "run"), 3)
    with pytest.raises(InputError, match="the training data was"):
        toy.train(config, altered)


def test_allowed_changes_are_honoured_and_recorded(tmp_path):
    toy.train(config := ToyConfig(out=tmp_path, schedule="constant"))
    longer = replace(config, steps=60, lr=1e-4)
    assert toy.train(replace(longer, allow_change=True, log_every=20)).step == 60
    assert curve(tmp_path, "train/lr")[-3:] == [3e-3, 1e-4, 1e-4]
    record = json.loads((tmp_path / "config.json").read_text())
    assert record["changes"] == [
        {"step": 20, "setting": "--steps", "from": 20, "to": 60},
        {"step": 20, "setting": "--lr", "from": 3e-3, "to": 1e-4},
    ]
    assert record["settings"]["warmup"] == 1 and torch.__version__.startswith(record["versions"]["torch"])
    assert toy.train(longer).step == 60


def test_the_intervals_may_change_and_the_folder_may_move(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a"))
    interrupted(ToyConfig(out=tmp_path / "b"), 7)
    (tmp_path / "b").rename(tmp_path / "c")
    toy.train(ToyConfig(out=tmp_path / "c", log_every=3, eval_every=2, save_every=0, keep=1, workers=1))
    assert_same_weights(tmp_path / "c", tmp_path / "a")


def test_the_average_is_what_is_scored_and_exported(tmp_path):
    history = []

    def loss(model, batch):
        history.extend([model.weight.item()] * model.training)
        return {"loss": model(torch.ones(1)).sum()}

    def build(_):
        return trainer.Task(model=torch.nn.Linear(1, 1, bias=False), train_data=[0], val_data=[0], loss=loss)

    config = trainer.Config(out=tmp_path / "plain", steps=30, batch_size=1, lr=0.1, eval_every=7)
    last = trainer.train(build, config).model.weight.item()
    trajectory, history[:] = [*history, last], []
    result = trainer.train(build, replace(config, out=tmp_path / "averaged", ema=0.7))
    assert history == trajectory[:-1], "the average must not disturb training"
    average = trajectory[0]
    for step, value in enumerate(trajectory[1:], 1):
        average += (1 - min(0.7, (1 + step) / (10 + step))) * (value - average)
    for found in (result.metrics["val/loss"], result.model.weight.item(), weights(result.folder)["weight"].item()):
        assert found == pytest.approx(average, rel=1e-5)


def test_early_stopping_resumes_and_exports_the_best_model(tmp_path, capsys):
    def build(config):
        def loss(model, batch):
            return toy.Faults(config)(model, batch) | {"score": -abs(toy.Faults.step - 4) * len(batch["id"])}

        return replace(toy.build(config), loss=loss)

    config = ToyConfig(out=tmp_path / "a", eval_every=2, save_every=3, keep=1, patience=3, monitor="score")
    result = toy.train(config, build)
    assert result.step == 10 and checkpoints(config.out) == [4, 10]
    assert result.metrics["val/score"] == 0
    torch.testing.assert_close(weights(config.out), trainer.load(config.out, "best").weights, rtol=0, atol=0)
    torch.testing.assert_close(weights(config.out), dict(result.model.state_dict()), rtol=0, atol=0)
    interrupted(config := replace(config, out=tmp_path / "b"), 7, build=build)
    toy.train(config, build)
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert toy.train(config, build).step == 10 and "already finished" in capsys.readouterr().out


def test_an_unknown_monitor_is_refused_at_the_first_step(tmp_path):
    with pytest.raises(InputError, match="Did you mean accuracy"):
        toy.train(ToyConfig(out=tmp_path, monitor="max:acuracy"))
    assert toy.Faults.step == 1


def test_a_change_to_a_finished_run_is_refused(tmp_path):
    toy.train(config := ToyConfig(out=tmp_path, steps=2))
    with pytest.raises(InputError, match="--lr can have no effect"):
        toy.train(replace(config, lr=0.5, allow_change=True))


def test_a_modules_extra_state_resumes_even_when_it_is_an_empty_tensor(tmp_path):
    loaded = []

    class Queue(toy.Model):
        def get_extra_state(self):
            return torch.empty(0, 3)

        def set_extra_state(self, state):
            loaded.append(state.shape)

    def build(config):
        return replace(toy.build(config), model=Queue(config))

    interrupted(config := ToyConfig(out=tmp_path / "run", steps=3), 2, build=build)
    toy.train(config, build).model.load_state_dict(weights(config.out))
    assert loaded == [(0, 3)] * 2


def test_frozen_weights_that_no_checkpoint_would_hold_cannot_come_from_another_run(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a", steps=1))
    config = ToyConfig(out=tmp_path / "b", steps=1, seed=1, init_from=tmp_path / "a")
    with pytest.raises(InputError, match=r"frozen frozen\.\w+, which save_frozen=False"):
        toy.train(config, lambda config: replace(toy.build(config), save_frozen=False))
