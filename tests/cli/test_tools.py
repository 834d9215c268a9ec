"""--replay, --profile, inspect, new, and the trackers."""

import json
import re
import sys
import time
from dataclasses import replace

import pytest
import torch
import toy
from harness import BIN, ROOT, TOY, cli, contents, curve, free_port, launcher, run
from torch import nn
from toy import ToyConfig

import trainer
from trainer import Config, InputError, Stopped, Task
from trainer.cli.profile import profile
from trainer.cli.replay import replay


@pytest.mark.parametrize("stream", [False, True])
def test_replay_shows_what_the_step_saw_even_after_the_batch_size_changed(stream, tmp_path, capsys):
    seen = {}

    def build(config):
        def loss(model, batch):
            seen.setdefault(toy.Faults.step, []).extend(zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True))
            return toy.loss(model, batch)

        return replace(toy.build(config), loss=loss)

    toy.train(config := ToyConfig(out=tmp_path, stream=stream, held=0, steps=8, grad_accum=3), build)
    toy.train(config := replace(config, steps=20, batch_size=9, allow_change=True), build)
    before, config = contents(tmp_path), replace(config, allow_change=False)
    for step in (1, 8, 9, 17):
        capsys.readouterr()
        replay(toy.build, config, step)
        shown = re.findall(r"id: (\d+)\n.*\nnoise: (.*)", capsys.readouterr().out)
        assert [(int(number), pytest.approx(float(noise))) for number, noise in shown] == seen[step]
    assert contents(tmp_path) == before
    with pytest.raises(InputError, match="--seed"):
        replay(toy.build, replace(config, seed=1), 3)
    with pytest.raises(InputError, match="outside the run"):
        replay(toy.build, config, 21)


def test_replay_of_images_names_their_files_and_draws_them(tmp_path, capsys):
    from PIL import Image
    from samples import image_folder

    cli(
        "train",
        "image",
        "--data",
        image_folder(tmp_path / "data"),
        "--batch-size",
        4,
        "--replay",
        3,
        "--out",
        tmp_path / "run",
    )
    printed = capsys.readouterr().out
    assert len(re.findall(r"/(\w+)/\d+\.png\)\nclass \1", printed)) == 4 and not (tmp_path / "run").exists()
    assert Image.open(printed.split()[-1]).size == (192, 192)


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["data", "compute"])
def test_profile_names_the_bottleneck(slow, tmp_path, capsys):
    def loss(model, batch):
        total = model(batch).square().sum()
        return {"loss": total, "read": total.item()}

    def build(config):
        width, rows = (8, 1) if slow == "data" else (512, 256)
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
        sleepy = (lambda row: time.sleep(0.01) or row) if slow == "data" else None
        return Task(model=model, train_data=list(torch.randn(16, rows, width)), loss=loss, transform=sleepy)

    profile(build, Config(out=tmp_path / "run", batch_size=8), trainer.train)
    printed = capsys.readouterr().out
    assert re.search("verdict: the data is .*--workers [24]" if slow == "data" else "verdict: compute is", printed)
    assert "forward and backward: 1 " in printed and "recompiles after warm-up: 0" in printed and "estimate" in printed
    assert json.loads((tmp_path / "run-trace.json").read_text())["traceEvents"] and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_inspect_compares_runs_and_gives_a_command_that_resumes(tmp_path, capsys):
    toy.train(ToyConfig(out=tmp_path / "a"))
    toy.train(ToyConfig(out=tmp_path / "a", steps=25, lr=0.01, allow_change=True))
    run(sys.executable, TOY, "--out", "first; name", "--fault", "SIGTERM@12", code=75, cwd=tmp_path)
    (tmp_path / "first; name").rename(moved := tmp_path / "$(second)")
    (moved / "checkpoints" / "step-00000012" / "state.json").write_text("{}")
    capsys.readouterr()
    cli("inspect", tmp_path / "a", moved)
    printed = capsys.readouterr().out
    for row in (
        "state +finished +stopped",
        r"progress +25/25 \(100%\) +12/20",
        "--lr +0.01 +0.003",
        "10 sound, 12 damaged",
    ):
        assert re.search(row, printed)
    assert "at step 20, --steps changed from 20 to 25" in printed
    cli("inspect", moved, "--json")
    (report,) = json.loads(capsys.readouterr().out)
    assert report["best"]["val/loss"] == min(curve(moved, "val/loss"))
    (tmp_path / "$(second).struck").touch()
    assert "resumed from step 10" in run("bash", "-c", report["resume"])


def test_a_new_project_holds_the_loop_itself_and_overwrites_nothing(tmp_path, capsys):
    cli("new", tmp_path)
    loop = (ROOT / "trainer" / "loop.py").read_text()
    assert loop[loop.index("def train(") :] in (tmp_path / "train.py").read_text()
    assert len(list((tmp_path / "accelerate_configs").iterdir())) == 8
    (tmp_path / "train.py").unlink()
    before = contents(tmp_path)
    cli("new", tmp_path, code=2)
    assert "test_train.py" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.slow
def test_a_new_project_works_at_once(tmp_path):
    cli("new", tmp_path)
    script = (tmp_path / "train.py").read_text()
    (tmp_path / "train.py").write_text(script.replace('{"train/lr": lr}', '{"train/lr": lr, "mine": grad_norm}'))
    assert "2 passed" in run(BIN / "pytest", "-p", "no:cacheprovider", cwd=tmp_path)
    run(BIN / "accelerate", "launch", "train.py", "--steps", 100, cwd=tmp_path)
    assert len(curve(tmp_path / "runs" / "train", "mine")) == 2
    assert run(*launcher("fsdp"), "train.py", "--check", cwd=tmp_path).count("\nok ") == 12
    run(BIN / "ruff", "check", "--isolated", "--select", "E9,F", cwd=tmp_path)


@pytest.mark.slow
def test_trackers_continue_the_same_run_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    config = ToyConfig(out=tmp_path / "run", steps=12, trackers=("wandb", "mlflow"))
    with pytest.raises(ValueError, match="planted"):
        toy.train(replace(config, fault="raise@8"))
    toy.train(config)
    import mlflow

    ids, client = json.loads((config.out / "trackers.json").read_text()), mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("accelerate-trainer").experiment_id])
    history = client.get_metric_history(ids["mlflow"], "train/loss")
    assert [point.value for point in history] == curve(config.out) and tracked.data.params["steps"] == "12"
    files = list((config.out / "wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{ids['wandb']}.wandb"}
    assert all(b"val/loss" in file.read_bytes() for file in files)


@pytest.mark.slow
def test_a_tracker_that_is_down_costs_no_step_and_catches_up(tmp_path, monkeypatch, capsys):
    import mlflow

    def train(address, **settings):
        mlflow.set_tracking_uri(address)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        toy.train(ToyConfig(out=tmp_path / "run", trackers=("mlflow",), background_save=False, **settings))

    def tracked():
        run_id = json.loads((tmp_path / "run" / "trackers.json").read_text())["mlflow"]
        steps = sorted(point.step for point in mlflow.MlflowClient().get_metric_history(run_id, "train/loss"))
        return mlflow.get_run(run_id).info.status, steps

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(ValueError, match="planted"):
        train(store := f"sqlite:///{tmp_path}/mlflow.db", fault="raise@7")
    assert tracked() == ("FAILED", list(range(1, 7)))
    with pytest.raises(Stopped):
        train(f"http://127.0.0.1:{free_port()}", time_limit="0.001s")
    assert "mlflow failed at the start" in capsys.readouterr().err
    (tmp_path / "run.struck").unlink()
    with pytest.raises(Stopped):
        train(f"http://127.0.0.1:{free_port()}", fault="SIGUSR1@12")
    train(store)
    assert tracked() == ("FINISHED", list(range(1, 21)))
    mlflow.set_tracking_uri(None)


@pytest.mark.slow
def test_mlflow_gets_the_curve_that_the_run_kept_under_names_that_it_takes(tmp_path, monkeypatch):
    import mlflow

    def build(config):
        task = toy.build(config)
        return replace(task, loss=lambda model, batch: task.loss(model, batch) | {"acc@5": 1.0, "a(b)": 2, "a[b]": 3})

    def tracked(tag):
        run_id = json.loads((config.out / "trackers.json").read_text())["mlflow"]
        return run_id, [point.value for point in mlflow.MlflowClient().get_metric_history(run_id, tag)]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    config = ToyConfig(out=tmp_path / "run", steps=12, trackers=("mlflow",), background_save=False, allow_change=True)
    with pytest.raises(ValueError, match="planted"):
        toy.train(replace(config, fault="raise@8"), build)
    abandoned = tracked("train/lr")[0]
    toy.train(config := replace(config, lr=config.lr / 10), build)
    kept, rates = tracked("train/lr")
    assert rates == curve(config.out, "train/lr") and mlflow.get_run(abandoned).info.status == "KILLED"
    toy.train(replace(config, steps=14), build)  # nothing is abandoned by that
    assert tracked("train/acc_at_5") == (kept, curve(config.out, "train/acc@5"))
    assert sum(name.startswith("train/a_b_") for name in mlflow.get_run(kept).data.metrics) == 2
    mlflow.set_tracking_uri(None)
