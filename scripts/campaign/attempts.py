"""One start of a job, as a launcher would make it. Its processes are forked from one that has done the imports."""

import functools
import json
import multiprocessing
import os
import random
import runpy
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from campaign.faults import FAULTS, Scene

PRELOADED = [
    *("torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp", "datasets", "sklearn.datasets", "peft"),
    *("sklearn.metrics", "transformers.models.llama.modeling_llama", "trainer.loop", "trainer.cli.commands"),
]
# Some of these last under a millisecond, so the moment is drawn by counting function calls inside them.
PHASES = {
    "start-up": [("trainer.run.run", "Run.__init__"), ("trainer.run.run", "Run.restore")],
    "loading": [("trainer.data.batches", "Batches.wait_for_the_next"), ("trainer.data.batches", "Batches.__next__")],
    "a step": [
        ("accelerate", "Accelerator.backward"),
        ("trainer.run.run", "Run.guard"),
        ("trainer.run.run", "Run.log"),
    ],
    "evaluation": [("trainer.run.run", "Run.evaluate")],
    "saving": [("trainer.checkpoint.writer", "Writer._write")],
    "pruning": [("trainer.checkpoint.store", "prune")],
    "export": [("trainer.run.run", "write_final_model")],
}
_SECONDS, _SECONDS_AFTER_A_FAILURE = 180, 20


@dataclass(frozen=True)
class Launch:
    strategy: str
    processes: int

    def __str__(self) -> str:
        return "one process" if self.processes == 1 else f"{self.strategy} on {self.processes}"


@dataclass(frozen=True)
class Plan:
    fault: str
    phase: str
    call: int
    rank: int
    seed: float


@dataclass
class Attempt:
    codes: list[int | None]
    """None for a process that had to be ended."""
    output: str


def _watch_the_phases(plan: Plan | None, scene: Scene, calls: Counter[str]) -> None:
    """Without a plan, the calls are only counted."""
    rank_pid = os.getpid()  # a forked worker makes some calls before it drops the hook

    def watched(work: Callable[..., Any], phase: str) -> Callable[..., Any]:
        def count(*_: Any) -> None:
            calls[phase] += 1
            if plan and plan.call == calls[phase] and os.getpid() == rank_pid:
                what = FAULTS[plan.fault].strike(scene, random.Random(plan.seed))
                if what and not scene.struck.exists():
                    scene.struck.write_text(what)

        @functools.wraps(work)
        def watching(*args: Any, **kwargs: Any) -> Any:
            outer = sys.getprofile()
            sys.setprofile(count)
            try:
                return work(*args, **kwargs)
            finally:
                sys.setprofile(outer)

        return watching

    os.register_at_fork(after_in_child=lambda: sys.setprofile(None))
    for phase, places in PHASES.items():
        for module, name in places if plan is None or plan.phase == phase else ():
            *owners, last = name.split(".")
            owner = functools.reduce(getattr, owners, import_module(module))
            setattr(owner, last, watched(getattr(owner, last), phase))


def _rank_main(words: list[str], env: dict[str, str], scene: Scene, plan: Plan | None, counts: bool, out: Any) -> None:
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(out.fileno(), descriptor)
    multiprocessing.set_start_method("fork", force=True)
    calls: Counter[str] = Counter()
    if plan or counts:
        _watch_the_phases(plan, scene, calls)
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).parent))
    try:
        runpy.run_path(words[0], run_name="__main__")
    finally:
        if counts:
            (scene.folder / f"calls-{env.get('RANK', 0)}.json").write_text(json.dumps(calls))


def _rank_settings(launch: Launch) -> list[dict[str, str]]:
    if launch.processes == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(launch.processes))
    shared |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"} if launch.strategy == "FSDP" else {}
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(launch.processes)]


def attempt(words: list[str], launch: Launch, scene: Scene, plan: Plan | None = None, counts: bool = False) -> Attempt:
    context = multiprocessing.get_context("forkserver")
    reading, writing = context.Pipe(duplex=False)  # not a file, which a full disk would take along
    chunks: list[bytes] = []
    reader = threading.Thread(
        target=lambda: chunks.extend(iter(lambda: os.read(reading.fileno(), 1 << 16), b"")), daemon=True
    )
    ranks = []
    for rank, env in enumerate(_rank_settings(launch)):
        own = plan if plan and plan.rank == rank else None
        env |= {"TRAINER_CACHE": str(scene.cache)}
        ranks.append(context.Process(target=_rank_main, args=(words, env, scene, own, counts, writing)))
        ranks[-1].start()
    writing.close()
    reader.start()
    codes = _wait_for(ranks)
    reader.join(5)
    return Attempt(codes, b"".join(chunks).decode(errors="replace"))


def _wait_for(ranks: list[Any]) -> list[int | None]:
    """Like a launcher, it ends the rest a while after one has failed."""
    deadline = time.monotonic() + _SECONDS
    while None in (codes := [rank.exitcode for rank in ranks]) and time.monotonic() < deadline:
        if any(codes):
            if all(_is_suspended(rank.pid) for rank in ranks if rank.exitcode is None):
                break
            deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
        time.sleep(0.02)
    for rank in ranks:
        with suppress(psutil.Error):
            for child in psutil.Process(rank.pid).children(recursive=True) if rank.exitcode is None else ():
                child.kill()
        rank.kill()
        rank.join()
    return codes


def _is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False
