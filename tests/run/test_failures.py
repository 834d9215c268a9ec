"""Bad numbers, and a machine that fails."""

import errno
import os
import resource
import signal
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
import toy
from harness import TOY, assert_identical, checkpoints, curve, lines, run, started, wait_until, weights
from toy import ToyConfig

import trainer
from trainer import InputError, Stopped, TrainerError
from trainer.checkpoint import writer


def sgd(model, config):
    return torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)


@pytest.mark.parametrize("fault", ["nan-input", "nan-loss", "nan-gradient", "nan-buffer"])
@pytest.mark.parametrize(
    ("optimizer", "waits"), [(None, True), (None, False), (sgd, True)], ids=["fused", "gpu", "own"]
)
def test_a_bad_step_changes_nothing_and_is_counted(fault, optimizer, waits, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trainer.training.guard.waiting_is_free", lambda _: waits)
    config = ToyConfig(out=tmp_path, steps=4, save_every=1, keep=9, grad_accum=2, fault=f"{fault}@3")
    result = toy.train(config, lambda config: replace(toy.build(config), optimizer=optimizer))
    before, after, later = (trainer.load(tmp_path, step).weights for step in (2, 3, 4))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(value.isfinite().all() for value in later.values())
    assert not torch.equal(later["head.bias"], after["head.bias"])
    assert [line["step"] for line in lines(tmp_path) if "train/loss" in line] == [1, 2, 4]
    assert result.metrics["train/skipped_steps"] == 1 and "step 3 was skipped" in capsys.readouterr().err


def test_a_bad_loss_under_fp16_is_skipped_too(tmp_path):
    config = ToyConfig(out=tmp_path, steps=4, save_every=1, keep=9, precision="fp16", fault="nan-loss@3")
    assert toy.train(config).metrics["train/skipped_steps"] == 1
    torch.testing.assert_close(trainer.load(tmp_path, 3).weights, trainer.load(tmp_path, 2).weights, rtol=0, atol=0)


def test_bad_steps_in_a_row_fail_the_run_with_their_numbers(tmp_path):
    with pytest.raises(TrainerError, match=r"steps 7, 8, 9\. .*--replay 7") as failure:
        toy.train(ToyConfig(out=tmp_path, max_bad_steps=3, fault="nan-input@2,3,7,8,9"))
    assert failure.value.exit_code == 1 and checkpoints(tmp_path) == [5] and not (tmp_path / "model").exists()


def test_a_short_run_of_nothing_but_bad_steps_fails(tmp_path):
    with pytest.raises(TrainerError, match="steps 1, 2"):
        toy.train(ToyConfig(out=tmp_path, steps=2, fault="nan-input@1,2"))


def test_weights_that_overflow_are_not_saved(tmp_path):
    with pytest.raises(TrainerError, match="not finite after step 1"):
        toy.train(ToyConfig(out=tmp_path, steps=1, lr=1e39, held=0))
    assert checkpoints(tmp_path) == []


def test_a_batch_with_no_targets_divides_by_nothing(tmp_path):
    def build(config):
        return replace(toy.build(config), train_data=[{"id": 0, "tokens": [1]}, {"id": 1, "tokens": [1, 2]}])

    result = toy.train(ToyConfig(out=tmp_path, steps=4, batch_size=1), build)
    assert result.metrics["train/empty_steps"] == 2 and len(curve(tmp_path)) == 2
    assert all(value.isfinite().all() for value in weights(tmp_path).values())


@pytest.mark.slow
def test_a_disk_that_takes_no_more_gives_the_cause_and_the_run_resumes(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a", steps=40))
    with pytest.raises(Stopped):
        toy.train(config := ToyConfig(out=tmp_path / "b", steps=40, fault="SIGUSR1@3"))
    limited = ["bash", "-c", 'ulimit -f 100; exec "$@"', "-", sys.executable, TOY, "--out", config.out, "--steps", 40]
    output = run(*limited, code=1)
    assert "cannot write the checkpoint of step 5" in output and "too large" in output and "Traceback" not in output
    assert len(curve(config.out)) <= 10, "the failure must surface before the next save"
    assert os.listdir(config.out / "checkpoints") == ["step-00000003"]
    toy.train(config)
    assert_identical(config.out, tmp_path / "a")


def test_a_full_disk_under_the_logs_gives_the_cause(tmp_path):
    def build(config):
        def loss(model, batch):
            if toy.Faults.step == 7:
                (tmp_path / "metrics.jsonl").unlink()
                (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
            return toy.loss(model, batch)

        return replace(toy.build(config), loss=loss)

    with pytest.raises(TrainerError, match="No space left on device"):
        toy.train(ToyConfig(out=tmp_path, background_save=False), build)
    assert checkpoints(tmp_path) == [5]


def test_a_disk_that_turns_read_only_gives_the_cause(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(writer, "write_tensors", refuse)
    with pytest.raises(TrainerError, match=r"step 5 .*Read-only file system"):
        toy.train(ToyConfig(out=tmp_path))


def test_running_out_of_memory_advises_a_smaller_micro_batch(tmp_path):
    def build(config):
        return replace(
            toy.build(config), loss=lambda m, b: torch.empty(2**60 // 8) if toy.Faults.step == 7 else toy.loss(m, b)
        )

    with pytest.raises(TrainerError, match=r"out of memory.*--micro-batch-size 6"):
        toy.train(ToyConfig(out=tmp_path), build)
    assert checkpoints(tmp_path) == [5]


def fill_shared_memory():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))


@pytest.mark.parametrize(
    ("extra", "said"), [(fill_shared_memory, "cannot get shared memory"), (threading.Lock, "cannot send its batch")]
)
def test_a_batch_that_a_worker_cannot_send_is_named(extra, said, tmp_path):
    def collate(rows):
        own = extra() if torch.utils.data.get_worker_info() else None
        return torch.stack([row[0] for row in rows]), torch.stack([row[1] for row in rows]), own

    task = partial(toy.regression, collate=collate, loss=lambda model, batch: {"loss": model(batch[0]).sum()})
    with pytest.raises(TrainerError, match=f"{said}.*--workers"):
        trainer.train(task(), trainer.Config(out=tmp_path, steps=2, workers=1))
    assert trainer.train(task(), trainer.Config(out=tmp_path, steps=2, workers=0)).step == 2


def test_a_dead_worker_is_named(tmp_path):
    def dying(row):
        if row["id"] == 7 and torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.augment(row)

    with pytest.raises(TrainerError, match=r"loader worker died.*--workers 0"):
        toy.train(ToyConfig(out=tmp_path, workers=1), lambda config: replace(toy.build(config), transform=dying))


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_kill_leaves_no_stale_lock(tmp_path, capsys):
    from harness import cli

    config = ToyConfig(out=tmp_path / "run")
    with started(
        sys.executable, TOY, "--out", config.out, "--fault", "wait@7", "--workers", 1, "--no-background-save"
    ) as first:
        wait_until((tmp_path / "run.struck").exists)
        with pytest.raises(InputError, match="another job is running"):
            toy.train(config)
        cli("inspect", config.out)
        assert "running" in capsys.readouterr().out
        first.kill()
        first.wait()
        assert toy.train(config).step == 20
