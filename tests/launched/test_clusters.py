"""Machines that come and go, containers, networks and shared disks."""

import errno
import fcntl
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import gated
import psutil
import pytest
import torch.distributed as dist
import toy
from harness import BIN, TOY, assert_follows, assert_identical, family, free_port, run, started, wait_until
from toy import ToyConfig

from trainer import InputError
from trainer.parallel import rendezvous
from trainer.process import launcher
from trainer.storage import shared_disk
from trainer.storage.shared_disk import Lock, comes_into_view


@pytest.mark.slow
def test_an_elastic_run_goes_on_as_nodes_join_and_leave(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    folder, port, nodes = tmp_path / "run", free_port(), ExitStack()
    gate = gated.Gate(folder)

    def node(is_host=False):
        settings = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=8"
        options = ["--nnodes", "1:2", "--max-restarts", 3, "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
        options += ["--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "run", "--rdzv-conf", settings]
        log = tmp_path / f"log-{len(list(tmp_path.glob('log-*')))}"
        log.touch()
        agent = nodes.enter_context(started(BIN / "torchrun", *options, *gated.COMMAND, "--out", folder, log=log))
        return SimpleNamespace(agent=agent, log=log)

    def sent_sigterm(to, times):
        wait_until(lambda: to.log.read_text().count("closing signal SIGTERM") >= times)

    with nodes:
        gate.allow(3)
        first = node(is_host=True)
        gate.wait_for(4, processes=1)
        second = node()
        sent_sigterm(first, 1)
        gate.allow(8)
        gate.wait_for(9, processes=2)

        second.agent.terminate()  # it leaves in good order, which the first counts as a restart
        sent_sigterm(second, 1)
        gate.allow(12)
        gate.wait_for(13, processes=1)

        before = first.log.read_text().count("closing signal SIGTERM")
        third = node()  # it has counted no restart
        sent_sigterm(first, before + 1)
        gate.allow(17)
        gate.wait_for(18, processes=2)

        for process in family(third.agent):
            process.kill()
        gate.allow(99)
        assert first.agent.wait(120) == 0, first.log.read_text()
    said = "".join(log.read_text() for log in tmp_path.glob("log-*"))
    assert all(f"resumed from step {step}" in said for step in (4, 9, 13)) and said.count("resumed from") == 4
    assert_follows(folder, toy.train(ToyConfig(out=tmp_path / "reference", **gated.SETTINGS)).folder)


@pytest.mark.parametrize("shares_its_store", [True, False])
@pytest.mark.parametrize(
    ("nodes", "is_elastic"), [("--nnodes 1:2", True), ("--nnodes=2:8", True), ("--nnodes 2", False)]
)
def test_an_elastic_launch_that_no_node_could_join_gets_the_remedy(
    nodes, is_elastic, shares_its_store, monkeypatch, capsys
):
    monkeypatch.setattr(launcher, "_find_launcher", lambda: (None, "torchrun", [*nodes.split(), "train.py", "1:2"]))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(shares_its_store))
    rendezvous._warn_if_none_can_join()
    assert ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in capsys.readouterr().err) == (is_elastic and shares_its_store)


def test_each_attempt_gets_a_name_of_its_own_whatever_the_store_still_holds():
    store, names = dist.HashStore(), []
    store.add("trainer/calls", 1)  # of a process that died before its answer came
    for size in (2, 4, 1, 3):
        with ThreadPoolExecutor(size) as pool:
            found = set(pool.map(rendezvous.name_this_attempt, [store] * size, reversed(range(size)), [size] * size))
        names += found
    assert len(names) == len(set(names)) == 4


@pytest.mark.parametrize(
    ("routes", "other", "chosen"),
    [
        ({"main": "10.0.0.2"}, "127.0.0.1", "ib0"),
        ({"main": "127.0.0.1", "10.0.0.7": "10.0.0.2"}, "10.0.0.7", "ib0"),
        ({"main": "127.0.0.1", "127.0.0.1": "127.0.0.1"}, "127.0.0.1", "lo"),
    ],
    ids=["another machine", "the main one, whose name means loopback", "two launchers on one machine"],
)
def test_gloo_takes_the_interface_that_leads_to_the_others(routes, other, chosen, monkeypatch):
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "10.0.0.2"}
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {n: [SimpleNamespace(address=a)] for n, a in interfaces.items()}
    )
    monkeypatch.setattr(rendezvous, "_address_towards", routes.__getitem__)
    monkeypatch.setenv("MASTER_ADDR", "main")
    (store := dist.HashStore()).set("address/1", other)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "the user's")
    rendezvous.choose_gloo_interface(store, 0, 2)
    assert os.environ.pop("GLOO_SOCKET_IFNAME") == "the user's"
    rendezvous.choose_gloo_interface(store, 0, 2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == chosen


@pytest.mark.parametrize(
    "options", ["-m ", "-u -m ", "-um ", "-m", "-u -X dev -W ignore -OO -m ", "-Xfrozen_modules=on -m "]
)
def test_a_launcher_is_known_behind_any_of_pythons_options(options):
    words = f"/usr/bin/python3.11 {options}torch.distributed.run train.py".split()
    assert launcher._without_the_interpreter(words) == ["torch.distributed.run", "train.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [["-u", "-m", "torch.distributed.run"], ["-c", "from torch.distributed.run import main; main()"]]
)
def test_a_launcher_may_be_a_containers_first_process(start, tmp_path):
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    if sys.platform != "linux" or subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("it needs root on Linux, for a namespace")
    options = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    assert "the model of step 2" in run(
        *container, sys.executable, *start, *options, TOY, "--steps", 2, "--out", tmp_path / "run"
    )


WITHOUT_FLOCK = f"""
import errno, fcntl, runpy, sys
from trainer.storage import shared_disk
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, shared_disk.LEASE_SECONDS = flock, 2
runpy.run_path({str(TOY)!r}, run_name="__main__")
"""


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(shared_disk, "LEASE_SECONDS", 2)


@pytest.mark.slow
@pytest.mark.parametrize("without_flock", [errno.ENOSYS], indirect=True)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_without_flock_a_live_job_keeps_its_folder_and_a_dead_one_loses_it(fate, without_flock, tmp_path):
    config = ToyConfig(out=tmp_path / "run", background_save=False)
    with started(sys.executable, "-c", WITHOUT_FLOCK, "--out", config.out, "--fault", "wait@7") as job:
        wait_until((config.out / "checkpoints" / "step-00000005").exists)
        with pytest.raises(InputError, match="another job is running"):
            toy.train(config)
        job.send_signal(fate)
        toy.train(config)
        if fate == signal.SIGSTOP:
            (tmp_path / "run.go").touch()
            job.send_signal(signal.SIGCONT)
            assert "another job has taken over" in job.communicate(timeout=60)[0]
    assert_identical(config.out, toy.train(ToyConfig(out=tmp_path / "reference")).folder)


@pytest.mark.slow
def test_without_flock_one_of_several_takes_over_a_dead_lease(without_flock, tmp_path):
    (tmp_path / "lock.lease").write_text("of a job that was killed")
    locks = [Lock(tmp_path / "lock") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda lock: lock.acquire(0), locks)) == [False, False, True]
    assert Lock(tmp_path / "lock").is_held_elsewhere()
    for lock in locks:
        lock.release()
    assert not Lock(tmp_path / "lock").is_held_elsewhere() and not (tmp_path / "lock.lease").exists()


def test_a_name_that_nfs_remembers_as_missing_is_looked_up_again(tmp_path, monkeypatch):
    (file := tmp_path / "run" / "file").parent.mkdir()
    file.touch()
    missing, scandir, exists = {file.parent, file}, os.scandir, Path.exists

    def opening(folder):
        missing.difference_update([name for name in missing if name.parent == folder and folder not in missing])
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", opening)
    monkeypatch.setattr(Path, "exists", lambda path: path not in missing and exists(path))
    monkeypatch.setattr(shared_disk, "LOOKUP_SECONDS", 0)
    assert not file.exists() and comes_into_view(file) and not comes_into_view(tmp_path / "other")


@pytest.mark.slow
def test_a_folder_of_the_same_name_on_each_machines_own_disk_is_refused(tmp_path):
    port, outputs = free_port(), []
    with ExitStack() as ranks:
        for rank in (0, 1):
            (tmp_path / str(rank) / "run").mkdir(parents=True)
            env = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            env = {name: str(value) for name, value in env.items()}
            outputs.append(
                ranks.enter_context(started(sys.executable, TOY, "--out", "run", env=env, cwd=tmp_path / str(rank)))
            )
        assert re.search(r"rank 1 cannot see --out \S*/run\.", outputs[0].communicate(timeout=120)[0])
