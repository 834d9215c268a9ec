import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import toy
from harness import (
    ROOT,
    TOY,
    assert_identical,
    checkpoints,
    curve,
    family,
    is_gone,
    launcher,
    started,
    wait_until,
)
from toy import ToyConfig

from trainer import Stopped

ENDLESS = ["--steps", 10**6, "--warmup", 2, "--schedule", "constant", "--save-every", 0, "--eval-every", 0]
ENDLESS += ["--micro-batch-size", 6, "--workers", 1]


def is_training(folder):
    return lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").read_text().count("\n") > 2


def continued(folder, name):
    """Three steps past the stop, here in one process; and the uninterrupted run of that length."""
    (step,) = checkpoints(folder)
    config = ToyConfig(steps=step + 3, warmup=2, schedule="constant", save_every=0, eval_every=0, micro_batch_size=6)
    toy.train(replace(config, out=folder, allow_change=True))
    return toy.train(replace(config, out=folder.with_name(name))).folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "target", "number"),
    [
        (None, "script", signal.SIGTERM),
        ("cpu", "launcher", signal.SIGTERM),
        ("cpu", "terminal", signal.SIGINT),
        ("cpu", "launcher", signal.SIGKILL),
        ("ddp", "launcher", signal.SIGTERM),
        ("ddp", "terminal", signal.SIGINT),
        ("ddp", "launcher", signal.SIGKILL),
        ("ddp", "last rank", signal.SIGUSR1),
    ],
)
def test_a_signal_leaves_one_checkpoint_and_no_process(launch, target, number, tmp_path):
    folder = tmp_path / "run"
    # With --max_restarts the launcher takes exit code 75 for a failure, and must not undo the stop.
    prefix = [sys.executable] if launch is None else launcher(launch, *["--max_restarts", 1] * (target == "last rank"))
    with started(*prefix, TOY, "--out", folder, *ENDLESS, "--log-every", 1) as process:
        wait_until(is_training(folder))
        members = family(process)
        if target == "terminal":
            os.killpg(process.pid, number)
        else:
            (members[0].children()[-1] if target == "last rank" else members[0]).send_signal(number)
        output = process.communicate(timeout=120)[0]
        wait_until(lambda: all(map(is_gone, members)), 30)
    assert len(members) >= 2 + (launch is not None), "the workers were running"
    assert f"stopped at step {checkpoints(folder)[0]} by" in output
    assert launch is not None or process.returncode == 75
    if launch == "ddp":  # one process follows two only to rounding, and only for so long
        reference = continued(folder, "reference")
        assert curve(folder)[:20] == pytest.approx(curve(reference)[:20], abs=1e-3)
        assert curve(folder, "train/ids") == curve(reference, "train/ids")
    else:
        assert_identical(folder, continued(folder, "reference"))


@pytest.mark.slow
def test_a_second_ctrl_c_ends_at_once(tmp_path):
    with started(sys.executable, TOY, "--out", tmp_path / "run", "--fault", "wait@7", "--workers", 1) as process:
        wait_until((tmp_path / "run.struck").exists)
        members = family(process)
        os.killpg(process.pid, signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        wait_until(lambda: all(map(is_gone, members)), 30)


def test_the_stop_file_stops_the_run_once(tmp_path):
    def build(config):
        task = toy.build(config)
        return replace(task, loss=lambda m, b: (toy.Faults.step == 3 and (tmp_path / "STOP").touch()) or toy.loss(m, b))

    with pytest.raises(Stopped, match="by the stop file"):
        toy.train(config := ToyConfig(out=tmp_path, steps=200, held=0, save_every=0), build)
    assert len(checkpoints(tmp_path)) == 1 and not (tmp_path / "STOP").exists()
    assert toy.train(config).step == 200


def test_a_time_limit_always_makes_progress(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a", steps=3))
    config = ToyConfig(out=tmp_path / "b", steps=3, time_limit="0.001s")
    for step in (1, 2, 3):
        with pytest.raises(Stopped, match=f"at step {step} by --time-limit"):
            toy.train(config)
    toy.train(replace(config, time_limit=None))
    assert_identical(config.out, tmp_path / "a")


def test_a_signal_before_training_leaves_nothing_behind(tmp_path):
    with pytest.raises(Stopped, match="before training began"):
        toy.train(ToyConfig(out=tmp_path / "run"), lambda _: signal.raise_signal(signal.SIGTERM))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_slice_of_the_fault_campaign():
    output = subprocess.run(
        [sys.executable, ROOT / "scripts" / "kill_at_random.py", "--trial", *map(str, range(3, 6))],
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stdout + output.stderr
    assert "every run ended bit-identical" in output.stdout
