"""--checkpoints URL, against a real S3 server."""

import itertools
import json
import random
import signal
import sys
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import jobs
import pytest
import s3
import samples
import torch
import toy
from harness import (
    TOY,
    TRAIN,
    assert_identical,
    checkpoints,
    cli,
    curve,
    events,
    free_port,
    launcher,
    run,
    started,
    wait_until,
    weights,
)
from toy import ToyConfig

import trainer
from trainer import InputError, Stopped, TrainerError
from trainer.report import tensorboard
from trainer.storage.lease import Lease
from trainer.storage.locations import remote

pytestmark = pytest.mark.slow
BASE = ToyConfig(micro_batch_size=2, same_bits=True, ema=0.9)
FLAGS = ["--micro-batch-size", 2, "--same-bits", "--ema", 0.9]


@pytest.fixture(scope="module")
def port():
    with s3.server() as found:
        yield found


@pytest.fixture
def bucket(port, monkeypatch):
    with closing(s3.Bucket(port)) as made:
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return toy.train(replace(BASE, out=tmp_path_factory.mktemp("reference"))).folder


def train(url, out, build=toy.build, **settings):
    return toy.train(replace(BASE, checkpoints=url, out=out, **settings), build)


def stop_at(step, url, out, **settings):
    with pytest.raises(Stopped):
        train(url, out, fault=f"SIGUSR1@{step}", **settings)
    out.with_suffix(".struck").unlink()


def at_each_step(look):
    def build(config):
        faults = toy.Faults(config)
        return replace(toy.build(config), loss=lambda model, batch: (look(toy.Faults.step), faults(model, batch))[1])

    return build


def test_a_run_goes_from_three_processes_to_two_to_one_and_loses_its_folder_each_time(bucket, reference, tmp_path):
    """The first job is killed in the middle of an upload. The second is on two machines with a disk each."""
    words, held = [TOY, *FLAGS, "--checkpoints", bucket.url, "--out", "run"], threading.Event()
    machines = [tmp_path / name for name in "abc"]
    for machine in machines:
        machine.mkdir()
    bucket.fault = lambda request: "00000010/rank-00001.safetensors" in request and not held.set() and "hang up"
    with started(*launcher("ddp", "--num_processes", 3), *words, "--fault", "wait@7", cwd=machines[0]):
        wait_until(lambda: bucket.steps() == [5])
        (machines[0] / "run.go").touch()
        wait_until(lambda: held.is_set() and "checkpoints/step-00000010/rank-00002.json" in bucket.names())
    bucket.fault = lambda request: None

    with ExitStack() as stack:
        port = free_port()
        launches = [launcher("multi_node", "--machine_rank", rank, "--main_process_port", port) for rank in (0, 1)]
        jobs = [
            stack.enter_context(started(*launch, *words, "--fault", "SIGUSR1@13:1", cwd=machine))
            for launch, machine in zip(launches, machines[1:], strict=True)
        ]
        output, _ = (job.communicate(timeout=300)[0] for job in jobs)
    assert "resumed from step 5" in output and "stopped at step 13" in output
    assert not [name for name in bucket.names() if "rank-00002" in name and "00000005" not in name]

    train(bucket.url, tmp_path / "last")
    assert_identical(tmp_path / "last", reference)
    assert [event.step for event in events(tmp_path / "last").Scalars("train/loss")] == list(range(1, 21))
    assert bucket.steps() == checkpoints(reference) and not checkpoints(tmp_path / "last")


def test_machines_without_a_shared_disk_finish_a_sharded_recipe(bucket, tmp_path):
    data = samples.text_file(tmp_path / "text.txt")
    words = ["lm", "--data", data, "--width", 16, "--layers", 2, "--steps", 4, "--batch-size", 4, "--save-every", 2]
    words += ["--micro-batch-size", 2, "--ema", 0.5, "--val-rows", 2, "--checkpoints", bucket.url, "--out", "run"]
    cli("train", *words, "--out", tmp_path / "first")
    expected = weights(tmp_path / "first")
    bucket.files.rm([f"{bucket.url}/model", f"{bucket.url}/checkpoints/step-00000004"], recursive=True)
    port = free_port()
    with ExitStack() as stack:
        machines = []
        for rank in (0, 1):
            (home := tmp_path / str(rank)).mkdir()
            flags = ["--num_machines", 2, "--machine_rank", rank, "--main_process_ip", "127.0.0.1"]
            command = [*launcher("fsdp", *flags, "--main_process_port", port), TRAIN, *words]
            machines.append(
                stack.enter_context(started(*command, cwd=home, env={"TRAINER_CACHE": str(home / "cache")}))
            )
        outputs = [machine.communicate(timeout=300)[0] for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0] and "resumed from step 2" in outputs[0], outputs
    torch.testing.assert_close(trainer.load(bucket.url).weights, expected, rtol=0, atol=1e-4)
    assert not list((tmp_path / "1" / "run").rglob("*"))


def test_a_kill_in_a_large_upload_leaves_parts_that_the_successor_clears_away(bucket, tmp_path):
    script = f"""
import torch, trainer
def build(config):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2000), torch.nn.Linear(2000, 4500))
    return trainer.Task(model=model, train_data=torch.ones(4, 4), loss=lambda m, b: {{"loss": m(b).square().sum()}})
trainer.main(build, trainer.Config(steps=1, batch_size=2, checkpoints={bucket.url!r}))
"""
    held = threading.Event()
    bucket.fault = lambda request: "partNumber=2" in request and not held.set() and time.sleep(1)
    with started(sys.executable, "-c", script, "--out", tmp_path / "first"):
        wait_until(held.is_set)
    assert bucket.half_uploads() and not bucket.steps()
    bucket.fault = lambda request: None
    run(sys.executable, "-c", script, "--out", tmp_path / "second")
    assert not bucket.half_uploads() and bucket.steps() == [1]
    torch.testing.assert_close(trainer.load(bucket.url, "last").weights, weights(tmp_path / "second"), rtol=0, atol=0)


def test_every_command_takes_the_url(bucket, tmp_path, capsys):
    data = samples.text_file(tmp_path / "text.txt")
    words = ["train", "lm", "--data", data, "--steps", 4, "--batch-size", 2, "--val-rows", 4, "--save-every", 2]
    cli(*words, "--width", 16, "--layers", 1, "--out", (local := tmp_path / "run"), "--checkpoints", bucket.url)

    def printed(*command):
        capsys.readouterr()
        cli(*command)
        return capsys.readouterr().out

    for command in (["evaluate", "--json"], ["predict", "the", "--max-tokens", 9, "--checkpoint", 2]):
        assert printed(command[0], bucket.url, *command[1:]) == printed(command[0], local, *command[1:]) != ""
    for where in (bucket.url, local):
        (report,) = json.loads(printed("inspect", where, "--json"))
        assert (report["run"], report["state"], report["step"]) == (str(where), "finished", 4)
        assert report["checkpoints"] == [{"step": 2, "damage": None}, {"step": 4, "damage": None}]
    cli("export", bucket.url, tmp_path / "export")
    assert printed("predict", tmp_path / "export", "the") == printed("predict", local, "the")
    for name, source in (("from-url", bucket.url), ("from-folder", local)):
        cli(*words, "--out", tmp_path / name, "--init-from", source)
    assert_identical(tmp_path / "from-url", tmp_path / "from-folder")

    again = [*words, "--width", 16, "--layers", 1, "--out", tmp_path / "elsewhere", "--checkpoints", bucket.url]
    assert "step 3 saw examples" in printed(*again, "--replay", 3)
    assert "has already finished" in printed(*again)
    assert_identical(tmp_path / "elsewhere", local)
    bucket.files.get(f"{bucket.url}/", str(tmp_path / "copy"), recursive=True)
    assert "resumed from step 4" in printed(*again[:-2], "--out", tmp_path / "copy", "--steps", 5, "--allow-change")


def test_a_second_job_is_refused_and_one_that_stood_still_writes_no_more(bucket, reference, tmp_path, capsys):
    words = [*FLAGS, "--checkpoints", bucket.url, "--out", tmp_path / "first", "--fault", "wait@7"]
    with started(sys.executable, TOY, *words) as first:
        wait_until(lambda: bucket.steps() == [5])
        with pytest.raises(InputError, match="another job is running on s3://"):
            train(bucket.url, tmp_path / "second")
        cli("inspect", bucket.url)
        assert "running" in capsys.readouterr().out and not (tmp_path / "second").exists()

        first.send_signal(signal.SIGSTOP)
        train(bucket.url, tmp_path / "second")
        assert_identical(tmp_path / "second", reference)
        bucket.requests.clear()
        (tmp_path / "first.go").touch()
        first.send_signal(signal.SIGCONT)
        assert "no longer holds the lease" in first.communicate(timeout=100)[0] and first.returncode == 1
    assert not [
        request for request in bucket.requests if request[:3] not in ("GET", "HEA") and ".leases" not in request
    ]


def test_of_many_jobs_that_start_at_once_one_gets_the_lease(bucket):
    for _ in ("an empty store", "a lease that was given back"):
        leases, won = [Lease(remote(bucket.url)) for _ in range(4)], []
        threads = [threading.Thread(target=lambda own=own, won=won: won.append(own.acquire(0))) for own in leases]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        assert sorted(won) == [False, False, False, True]
        for lease in leases:
            lease.release()


@pytest.mark.parametrize("fault", ["busy", "hang up", "slow"])
def test_a_store_that_fails_for_a_while_costs_no_step_and_keeps_few_files_waiting(fault, bucket, tmp_path, capsys):
    back, waiting = threading.Event(), []
    settings = {"save_every": 1, "eval_every": 2, "monitor": "max:loss", "patience": 99}  # the best is the first

    def look(step):
        if step == 1:
            bucket.fault = lambda request: back.wait() if fault == "slow" else None if back.is_set() else fault
        waiting.append(len(list((tmp_path / "run").glob(".scratch-uploads-*/step-*"))))
        if step == 18 and not back.is_set():
            assert not bucket.steps()
            back.set()

    train(bucket.url, tmp_path / "run", at_each_step(look), **settings)
    assert 4 <= max(waiting) <= 5 and "those that --keep would prune are left out" in capsys.readouterr().err
    assert bucket.steps() == [2, 19, 20]
    assert_identical(tmp_path / "run", train(None, tmp_path / "reference", **settings).folder)


def test_a_save_asks_nothing_about_the_checkpoints_that_stay(bucket, tmp_path):
    train(bucket.url, tmp_path, save_every=1, keep=99)
    assert bucket.steps() == list(range(1, 21))
    early, late = (sum(f"step-{step:08d}" in request for request in bucket.requests) for step in (2, 19))
    assert early == late


def test_a_store_that_refuses_a_fifth_of_all_requests_loses_nothing(bucket, reference, tmp_path):
    chance = random.Random(0)
    bucket.fault = lambda request: chance.random() < 0.2 and "busy"
    stop_at(7, bucket.url, tmp_path / "first")
    assert_identical(train(bucket.url, tmp_path / "second").folder, reference)


@pytest.mark.parametrize("cause", ["SlowDown|Unavailable", "no answer"])
def test_a_store_that_stays_down_ends_the_run_with_the_cause(cause, bucket, reference, tmp_path, monkeypatch, capsys):
    back = threading.Event()

    def look(step):
        if step == 7:
            wait_until(lambda: bucket.steps() == [5])
            monkeypatch.setenv("TRAINER_STORE_SECONDS", "3")  # only now, since a busy machine may take that long
            bucket.fault = hang if cause == "no answer" else lambda request: "busy"

    def hang(request):
        if "list-type" in request:  # the look at the lease, with which every write begins
            back.wait()

    with pytest.raises(TrainerError, match=rf"the store has failed for 3 s at s3://.*({cause}).*same command"):
        train(bucket.url, tmp_path / "run", at_each_step(look))
    assert "has not reached the store" in capsys.readouterr().err
    bucket.fault = lambda request: None
    back.set()
    monkeypatch.delenv("TRAINER_STORE_SECONDS")
    assert_identical(train(bucket.url, tmp_path / "run").folder, reference)


@pytest.mark.parametrize(
    ("url", "env", "message"),
    [
        ("{url}", {"AWS_ACCESS_KEY_ID": "another"}, "no access to s3://.*Check the credentials"),
        ("{url}", {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "Unable to locate credentials"),
        ("s3://never-made/run", {}, "Create the bucket"),
        ("{url}", {"AWS_ENDPOINT_URL": "http://me:{secret}@127.0.0.1:{closed}"}, "cannot reach s3://"),
        ("s3://key:{secret}@bucket/run", {}, "no password"),
        ("{url}?token={secret}", {}, "no query"),
        ("s3:/never-made/run", {}, "s3://never-made/run.*Create the bucket"),
        ("{url}", {"TRAINER_LEASE_SECONDS": "5s"}, "TRAINER_LEASE_SECONDS is '5s'"),
        ("s4://bucket/run", {}, "Protocol not known"),
    ],
)
def test_a_store_that_cannot_be_used_is_named_before_the_build(url, env, message, bucket, tmp_path, monkeypatch):
    known = {"url": bucket.url, "secret": s3.SECRET, "closed": free_port()}
    monkeypatch.setenv("TRAINER_STORE_SECONDS", "0.5")
    for name, value in env.items():
        monkeypatch.setenv(name, value.format_map(known)) if value else monkeypatch.delenv(name)
    with pytest.raises(InputError, match=message) as refusal:
        train(url.format_map(known), tmp_path / "run", build=None)
    assert s3.SECRET not in str(refusal.value) and not (tmp_path / "run").exists()


def test_an_export_from_the_store_has_all_the_tasks_assets(bucket, tmp_path):
    task = toy.regression(assets=lambda folder: (folder / "statistics.safetensors").write_bytes(b"own"))
    trainer.train(task, trainer.Config(out=tmp_path / "run", steps=1, checkpoints=bucket.url))
    assert (trainer.load(bucket.url).export(tmp_path / "export") / "statistics.safetensors").read_bytes() == b"own"


def test_no_secret_reaches_a_file_or_a_line(bucket, tmp_path, capsys):
    train(bucket.url, tmp_path, steps=2)
    local = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    everything = b"".join([*local, *map(bucket.files.cat_file, bucket.files.find(bucket.url))])
    assert s3.SECRET.encode() not in everything + "".join(capsys.readouterr()).encode()


def test_other_files_and_other_runs_are_refused_untouched(bucket, tmp_path):
    bucket.files.pipe_file(f"{bucket.name}/theirs/checkpoints/step-00000001/model.pt", b"theirs")
    with pytest.raises(InputError, match="not a run of this trainer"):
        train(f"s3://{bucket.name}/theirs", tmp_path / "run")
    assert len(bucket.files.find(bucket.name)) == 1

    stop_at(3, bucket.url, tmp_path / "run")
    stop_at(4, None, tmp_path / "other")
    for url, out, settings, message in [
        (bucket.url, "other", {}, "hold different runs"),
        (bucket.url, "new", {"lr": 0.5}, "--lr was 0.003"),
        (None, "run", {}, f"Add --checkpoints {bucket.url}"),
        (f"{bucket.url}-2", "run", {}, "is empty"),
        (str(tmp_path / "run" / "inner"), "run", {}, "lies in --out"),
    ]:
        with pytest.raises(InputError, match=message):
            train(url, tmp_path / out, **settings)
    assert bucket.steps() == [3] and checkpoints(tmp_path / "other") == [4]


def test_a_damaged_checkpoint_is_set_aside_and_the_only_sound_one_is_never_pruned(bucket, reference, tmp_path, capsys):
    stop_at(10, bucket.url, tmp_path / "first", background_save=False)
    file = f"{bucket.url}/checkpoints/step-00000010/rank-00000.safetensors"
    bucket.files.pipe_file(file, bucket.files.cat_file(file)[:-1] + b"?")
    sound = []
    bucket.fault = lambda request: request.startswith("DELETE") and sound.append(bucket.steps())
    train(bucket.url, tmp_path / "second", keep=1)
    assert "step-00000010 is damaged" in capsys.readouterr().err and all(sound)
    assert "checkpoints/damaged-step-00000010/manifest.json" in bucket.names()
    assert_identical(tmp_path / "second", reference)


def test_a_local_run_moves_to_a_store(bucket, reference, tmp_path, capsys):
    stop_at(6, None, tmp_path / "first")
    stop_at(8, bucket.url, tmp_path / "first")
    assert "resumed from step 6" in capsys.readouterr().out and not checkpoints(tmp_path / "first")
    assert_identical(train(bucket.url, tmp_path / "second").folder, reference)


def test_an_old_folder_catches_up_with_the_store(bucket, reference, tmp_path):
    stop_at(3, bucket.url, tmp_path / "first")
    stop_at(12, bucket.url, tmp_path / "second")
    assert_identical(train(bucket.url, tmp_path / "first").folder, reference)


def test_an_edited_loop_with_two_models_keeps_its_run_in_any_folder_that_fsspec_reaches(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "_LARGEST_FILE", 500)
    config = jobs.JobConfig(out=tmp_path / "first", checkpoints=str(tmp_path / "a store [1]"), keep=1)
    with pytest.raises(Stopped):
        jobs.OwnAverage().train(replace(config, stop_in=("top", 4)))
    jobs.OwnAverage().train(replace(config, out=tmp_path / "second"))
    jobs.OwnAverage().train(replace(config, out=tmp_path / "reference", checkpoints=None))
    for folder in ("second", "a store [1]"):
        assert_identical(tmp_path / folder, tmp_path / "reference")
        assert len(events(tmp_path / folder).Scalars("train/loss")) == len(curve(tmp_path / "reference"))
    assert checkpoints(tmp_path / "a store [1]") == checkpoints(tmp_path / "reference")


def test_a_mounted_store_is_not_taken_for_a_free_run_folder_nor_the_reverse(tmp_path, monkeypatch):
    def refused(message, url, out):
        def look(step):
            if step == 7:
                wait_until(lambda: (store / ".saved").exists())
                with pytest.raises(InputError, match=message):
                    train(url, out)
                raise ZeroDivisionError

        return at_each_step(look)

    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "3")
    store, local = tmp_path / "store", tmp_path / "local"
    with pytest.raises(ZeroDivisionError):
        train(str(store), tmp_path / "a", refused("keeps its checkpoints in", None, store))
    with pytest.raises(ZeroDivisionError):
        train(None, local, refused("another job is running", str(local), tmp_path / "b"))
    (store / "checkpoints" / "step-00000010").mkdir()  # as an upload begins
    assert trainer.load(store).step == 5


def test_a_scripts_own_setting_of_that_name_is_refused(tmp_path):
    @dataclass
    class Own(trainer.Config):
        checkpoints: int = 3

    with pytest.raises(trainer.InputError, match="give it another name"):
        trainer.train(toy.regression(), Own(out=tmp_path / "run", steps=1))


def test_a_url_as_the_run_folder_is_refused_with_the_flag_to_use(capsys):
    cli("train", "lm", "--out", "s3://bucket/run", code=2)
    assert "add --checkpoints URL" in capsys.readouterr().err


def test_a_store_without_conditional_writes_takes_a_run(bucket, reference, tmp_path):
    bucket.fault = lambda request: "unconditional"
    assert_identical(train(bucket.url, tmp_path / "run").folder, reference)


def test_a_failed_part_is_sent_again_without_the_right_to_abort(bucket, tmp_path):
    failures = [(500, "InternalError")]

    def fault(request):
        if request.startswith("DELETE") and "uploadId" in request:
            return 403, "AccessDenied"
        return failures.pop() if "partNumber=1" in request and failures else None

    bucket.fault, file = fault, tmp_path / "large"
    file.write_bytes(bytes(101 << 20))  # s3fs sends 100 MiB and more in parts
    (remote(bucket.url) / "large").upload(file)
    assert not failures and bucket.names() == {"large"}


def test_the_time_of_a_sound_transfer_does_not_count_as_failing(bucket, monkeypatch):
    monkeypatch.setenv("TRAINER_STORE_SECONDS", "2")
    transfers = [3, 0]

    def fault(request):
        if request.startswith("PUT") and transfers:
            time.sleep(transfers.pop())
            return 500, "InternalError"

    bucket.fault = fault
    (remote(bucket.url) / "file").write_bytes(b"a")
    assert not transfers and bucket.names() == {"file"}


def test_data_on_a_store_is_listed_and_read_through_dropped_connections(bucket):
    bucket.files.pipe(f"{bucket.name}/data/rows.jsonl", b'{"text": "a row"}\n' * 100)
    faults = itertools.cycle(["hang up", None, None, None, None, "busy", None, None, None, None, None])
    bucket.fault = lambda request: next(faults)
    assert len(list(trainer.source(f"s3://{bucket.name}/data"))) == 100
