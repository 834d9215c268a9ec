"""Nothing waits for ever in silence, and nothing swallows a stop."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import toy
from harness import TOY, assert_identical, checkpoints, family, free_port, is_gone, launcher, started, wait_until
from toy import ToyConfig, regression

import trainer
from trainer import Config, Stopped, TrainerError
from trainer.checkpoint.uploads import Uploads
from trainer.data import workers
from trainer.process import watchdog
from trainer.process.host import owning_the_process


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return toy.train(ToyConfig(out=tmp_path_factory.mktemp("stalls") / "reference")).folder


@pytest.fixture(autouse=True)
def as_in_main():
    with owning_the_process():
        yield


def sleep():
    time.sleep(600)


def spin():
    while True:
        pass


def catch_everything(wait):
    with suppress(BaseException):
        wait()


def with_a_transform_that(waits, at=80):
    """The 80th example belongs to step 7."""

    def build(config):
        seen = []

        def transform(row):
            seen.append(row)
            if len(seen) == at:
                waits()
            return toy.augment(row)

        return replace(toy.build(config), transform=transform, val_transform=toy.augment)

    return build


STREAMED = {"stream": True, "rows": 300, "shuffle_window": 12}


@pytest.fixture(scope="module")
def streamed(tmp_path_factory):
    return toy.train(ToyConfig(out=tmp_path_factory.mktemp("stalls") / "streamed", **STREAMED)).folder


def with_a_stream_that(waits):
    """Its 80th row belongs to step 7."""

    class Waiting(toy.Rows):
        def __iter__(self):
            return (waits() if row["id"] == 79 else row for row in self.rows)

    return lambda config: replace(toy.build(config), train_data=Waiting(toy.make_rows(0, config.rows)))


@pytest.mark.slow
@pytest.mark.parametrize("waits", [sleep, spin])
def test_a_stalled_batch_is_named_and_the_run_ends_with_its_stack_and_a_checkpoint(waits, streamed, tmp_path, capsys):
    config = ToyConfig(out=tmp_path, stall_timeout="3s", **STREAMED)
    with pytest.raises(TrainerError, match=r"stalled in step 7, for --stall-timeout 3s: it waits for the next batch"):
        toy.train(config, with_a_stream_that(waits))
    said = capsys.readouterr().err
    assert "warning: the run has stood still" in said and f"in {waits.__name__}\n" in said
    assert checkpoints(tmp_path)[-1] == 6
    toy.train(config)
    assert_identical(tmp_path, streamed)


@pytest.mark.slow
@pytest.mark.parametrize("waits", [sleep, spin, lambda: catch_everything(sleep)], ids=["sleep", "spin", "caught"])
def test_a_stop_during_a_stalled_batch_saves_the_step_before(waits, streamed, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "CUT_SECONDS", 0)
    config = ToyConfig(out=tmp_path, **STREAMED)
    with pytest.raises(Stopped, match="at step 6 by the stop file, with a checkpoint"):
        toy.train(config, with_a_stream_that(lambda: (tmp_path / "STOP").touch() or waits()))
    toy.train(config)
    assert_identical(tmp_path, streamed)


def test_a_stop_during_a_stalled_transform_leaves_the_last_checkpoint(reference, tmp_path, monkeypatch):
    """Without workers it runs inside the step, after lines of the loop that a resume would repeat."""
    monkeypatch.setattr(watchdog, "STOP_SECONDS", 1)
    with pytest.raises(Stopped, match="in step 7, where the run had stalled"):
        toy.train(ToyConfig(out=tmp_path), with_a_transform_that(lambda: (tmp_path / "STOP").touch() or sleep()))
    assert checkpoints(tmp_path)[-1] == 5
    assert_identical(toy.train(ToyConfig(out=tmp_path)).folder, reference)


def test_a_stop_during_a_stalled_step_leaves_the_last_checkpoint(reference, tmp_path, monkeypatch):
    def loss(model, batch):
        if toy.Faults.step == 7:
            signal.raise_signal(signal.SIGTERM)
            sleep()
        return toy.loss(model, batch)

    monkeypatch.setattr(watchdog, "STOP_SECONDS", 1)
    with pytest.raises(
        Stopped, match=r"by SIGTERM in step 7, where the run had stalled: .*test_stalls.py:\d+ in sleep"
    ):
        toy.train(config := ToyConfig(out=tmp_path), lambda config: replace(toy.build(config), loss=loss))
    assert checkpoints(tmp_path) == [5]
    toy.train(config)
    assert_identical(tmp_path, reference)


def test_a_stop_waits_for_a_slow_disk(tmp_path, monkeypatch):
    fsync, slow = os.fsync, []

    def loss(model, batch):
        if toy.Faults.step == 2:
            slow.append(signal.raise_signal(signal.SIGTERM))
        return toy.loss(model, batch)

    monkeypatch.setattr(watchdog, "STOP_SECONDS", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (slow and (slow.pop() or time.sleep(3))) or fsync(descriptor))
    with pytest.raises(Stopped, match="at step 2 by SIGTERM, with a checkpoint"):
        toy.train(ToyConfig(out=tmp_path), lambda config: replace(toy.build(config), loss=loss))


def test_a_stalled_worker_shows_its_own_stack(tmp_path, capfd):
    with pytest.raises(TrainerError, match="waits for the next batch"):
        toy.train(ToyConfig(out=tmp_path, workers=1, stall_timeout="3s"), with_a_transform_that(sleep))
    assert "in sleep\n" in capfd.readouterr().err.partition("the loader worker with pid")[2]
    assert not multiprocessing.active_children()


def test_a_stall_while_the_workers_start_leaves_none_behind(tmp_path, monkeypatch):
    """They ignore SIGTERM, so Python's exit would wait for them for ever."""
    start = workers._Feed.start
    monkeypatch.setattr(workers._Feed, "start", lambda feed, jobs: start(feed, (sleep() for _ in jobs)))
    with pytest.raises(TrainerError, match="stalled in step 1") as kept:
        toy.train(ToyConfig(out=tmp_path, workers=1, stall_timeout="2s"))
    with suppress(KeyboardInterrupt), workers.starting_workers():
        multiprocessing.Process(target=time.sleep, args=(60,), daemon=True).start()
        raise KeyboardInterrupt
    assert kept.value and not multiprocessing.active_children()


def test_an_upload_that_stalls_beside_a_live_store_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "1")
    monkeypatch.setattr(Uploads, "_send_files", lambda *_: sleep())
    with pytest.raises(TrainerError, match="waits for a checkpoint to be uploaded"):
        toy.train(ToyConfig(out=tmp_path / "run", checkpoints=str(tmp_path / "store"), stall_timeout="3s"))


def test_long_work_is_no_stall(tmp_path):
    def build(config):
        until = time.monotonic() + 4
        while time.monotonic() < until:
            pass
        return regression()

    assert trainer.train(build, Config(out=tmp_path, steps=2, stall_timeout="3s")).step == 2


def test_a_server_that_stalls_is_named(tmp_path):
    released = threading.Event()

    class Silent(BaseHTTPRequestHandler):
        def do_HEAD(self):
            released.wait(60)

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Silent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/rows.jsonl"
        try:
            with pytest.raises(TrainerError, match=f"at its start.*waits for the server of {url}"):
                trainer.train(lambda _: trainer.source(url), Config(out=tmp_path, stall_timeout="2s"))
        finally:
            released.set()
            server.shutdown()


class Touchy:
    """Its first read meets a stop, and treats it as many datasets treat an unreadable file."""

    def __init__(self, catches):
        self.rows, self.catches = toy.make_rows(0, 60), catches

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        catches, self.catches = self.catches, None
        try:
            if catches:
                signal.raise_signal(signal.SIGTERM)
        except catches:
            return self.rows[1]
        return self.rows[index]


@pytest.mark.parametrize("catches", [ZeroDivisionError, Exception, BaseException])
def test_a_stop_while_a_dataset_is_fingerprinted_is_not_swallowed(catches, reference, tmp_path):
    config = ToyConfig(out=tmp_path / "run")
    with pytest.raises(Stopped, match="by SIGTERM before training began"):
        toy.train(config, lambda config: replace(toy.build(config), train_data=Touchy(catches)))
    toy.train(config, lambda config: replace(toy.build(config), train_data=Touchy(None)))
    assert_identical(config.out, reference)


def test_a_stop_that_is_turned_into_another_error_stays_a_stop(tmp_path):
    def build(config):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError("as a library's import would") from error

    with pytest.raises(Stopped):
        trainer.train(build, Config(out=tmp_path))


def test_a_library_that_takes_the_signal_does_not_swallow_it(tmp_path):
    def build(config):
        signal.signal(signal.SIGTERM, lambda *_: None)
        return toy.build(config)

    with pytest.raises(Stopped, match="by SIGTERM, with a checkpoint"):
        toy.train(ToyConfig(out=tmp_path / "run", steps=10**5, fault="SIGTERM@3"), build)


def test_a_pool_that_ends_its_processes_does_not_stop_the_run(tmp_path):
    def build(config):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(abs, [1])
            pool.apply_async(time.sleep, [60])
        return regression()

    assert trainer.train(build, Config(out=tmp_path, steps=3)).step == 3


def test_a_stop_that_comes_too_late_for_the_run_stops_the_program(reference, tmp_path, monkeypatch):
    from trainer.run import run

    write = run.write_final_model
    monkeypatch.setattr(run, "write_final_model", lambda *given: signal.raise_signal(signal.SIGTERM) or write(*given))
    with pytest.raises(Stopped, match="after the run's last step"):
        toy.train(ToyConfig(out=tmp_path))
    assert_identical(tmp_path, reference)


def test_a_check_does_not_take_a_stop_for_a_failure():
    def build(config):
        if config.out.name == "first":
            signal.raise_signal(signal.SIGTERM)
        return regression()

    with pytest.raises(Stopped):
        trainer.check(build)


@pytest.mark.slow
@pytest.mark.parametrize("number", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_stop_during_the_imports_is_answered(number, tmp_path):
    program = f"""
import signal, sys, time, trainer
class Hook:
    def find_spec(self, name, *_):
        if name == "torch":
            try:
                signal.raise_signal(signal.{number})
            except BaseException:
                time.sleep(600)
sys.meta_path.insert(0, Hook())
trainer.main(None)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 75 and "stopped by" in done.stderr and not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_suspended_rank_is_named_and_a_stop_is_answered(tmp_path):
    words = [TOY, "--out", tmp_path / "run", "--fault", "SIGSTOP@7:0", "--stall-timeout", 60, "--no-background-save"]
    with started(*launcher("ddp"), *words, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}) as process:
        notice = next(line for line in process.stdout if "stood still" in line)
        members = family(process)
        assert "rank 0 is suspended" in notice and "rank 1 waits for the other processes" in notice
        (tmp_path / "run" / "STOP").touch()
        assert "by the stop file in step 7, where the run had stalled" in process.communicate(timeout=200)[0]
        wait_until(lambda: all(map(is_gone, members)), 60)
    assert checkpoints(tmp_path / "run") == [5] and not (tmp_path / "run" / "STOP").exists()


@pytest.mark.slow
def test_a_process_that_never_starts_is_waited_for_aloud(tmp_path):
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
    }
    with started(sys.executable, TOY, "--out", tmp_path, "--stall-timeout", 2, env=env) as process:
        assert "processes to start" in process.communicate(timeout=200)[0] and process.returncode == 1
