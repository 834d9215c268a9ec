"""Kills training runs with SIGKILL at random moments, and checks that each still ends bit-identical to its reference.

The runs are the `lm` recipe with dropout, a weight average and loader workers: indexed and streamed, in one process
and in two. They are forked from a process that has already imported torch, so that a restart takes a moment.
"""

import argparse
import functools
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from trainer.recipes.lm.config import LMConfig

# Some of these last under a millisecond, so the moment is drawn by counting function calls inside them.
PHASES = {
    "start-up": [("trainer.run.run", "Run.__init__"), ("trainer.run.run", "Run.restore")],
    "training": [("trainer.recipes.lm.task", "loss"), ("trainer.run.run", "Run.guard"), ("trainer.run.run", "Run.log")],
    "evaluation": [("trainer.run.run", "Run.evaluate")],
    "saving": [("trainer.checkpoint.writer", "Writer._write")],
    "pruning": [("trainer.checkpoint.store", "prune")],
    "export": [("trainer.run.run", "write_final_model")],
}
BY_THE_CLOCK = "by the clock"


@dataclass
class Plan:
    phase: str
    call: int | None = None
    """The function call, counted inside the phase, at which to die; None only counts them."""
    rank: int = 0


def rank_main(config: LMConfig, rank: int, ranks: int, port: int, plan: Plan | None, tally: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    log = os.open(tally.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    multiprocessing.set_start_method("fork", force=True)
    os.register_at_fork(after_in_child=lambda: sys.setprofile(None))  # loader workers are not the target
    calls: Counter[str] = Counter()

    def watched(work: Callable[..., Any], phase: str) -> Callable[..., Any]:
        def count(*_: Any) -> None:
            calls[phase] += 1
            if plan and plan.call == calls[phase]:
                os.kill(os.getpid(), signal.SIGKILL)

        @functools.wraps(work)
        def watching(*args: Any, **kwargs: Any) -> Any:
            outer = sys.getprofile()
            sys.setprofile(count)
            try:
                return work(*args, **kwargs)
            finally:
                sys.setprofile(outer)

        return watching

    for phase, places in PHASES.items():
        for module, name in places if plan and plan.rank == rank and plan.phase in (phase, "all") else ():
            *owners, last = name.split(".")
            owner = functools.reduce(getattr, owners, import_module(module))
            setattr(owner, last, watched(getattr(owner, last), phase))

    from trainer.loop import train
    from trainer.recipes.lm.task import build

    train(build, config)
    if rank == 0:
        tally.write_text(json.dumps(calls))


def attempt(config: LMConfig, ranks: int, plan: Plan | None, seconds: float | None = None) -> bool:
    """Whether the attempt was killed. As under a launcher, the other rank goes when one dies."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context, tally = multiprocessing.get_context("forkserver"), config.out.with_suffix(".calls")
    children = [
        context.Process(target=rank_main, args=(config, rank, ranks, port, plan, tally)) for rank in range(ranks)
    ]
    for child in children:
        child.start()
    deadline = time.monotonic() + (seconds or 300)
    while not any(codes := [child.exitcode for child in children]) and None in codes and time.monotonic() < deadline:
        time.sleep(0.002)
    for child in children:
        child.kill()
        child.join()
    if codes == [0] * ranks:
        return False
    if -signal.SIGKILL in codes or (seconds and not any(codes)):
        return True
    sys.exit(f"a run failed or hung by itself:\n{tally.with_suffix('.log').read_text()[-3000:]}")


def outcome(folder: Path) -> tuple[Any, ...]:
    """The weights, the curves, and the steps that TensorBoard shows."""
    from safetensors.numpy import load_file
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    weights = {name: value.tobytes() for name, value in load_file(folder / "model" / "model.safetensors").items()}
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curves = [{tag: value for tag, value in line.items() if not tag.startswith("perf/")} for line in lines]
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it reports each purge
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    return weights, curves, [[(p.step, p.value) for p in board.Scalars(tag)] for tag in ("train/loss", "val/loss")]


def torment(config: LMConfig, ranks: int, kills: int, draw: random.Random, struck: Counter[str]) -> int:
    """Kill runs of this kind so many times. Returns how many runs that took."""
    attempt(replace(config, out=config.out.with_name("warm-up")), ranks, None)
    began = time.monotonic()
    attempt(config, ranks, Plan("all"))
    seconds, calls = time.monotonic() - began, json.loads(config.out.with_suffix(".calls").read_text())
    reference, runs, goal = outcome(config.out), 0, struck.total() + kills
    while struck.total() < goal:
        runs += 1
        victim = replace(config, out=config.out.with_name(f"run-{runs}"))
        while struck.total() < goal and not (victim.out / "model").exists():
            # The phase that has had the fewest, so that the brief ones get their share.
            phase = min([*PHASES, BY_THE_CLOCK], key=lambda name: (struck[name], draw.random()))
            victim = replace(victim, workers=draw.choice([0, 1]))
            if phase == BY_THE_CLOCK:
                struck[phase] += attempt(victim, ranks, None, draw.uniform(0.01, seconds / 2))
            else:
                rank = 0 if phase in ("pruning", "export") else draw.randrange(ranks)
                reach = calls[phase] if phase in ("start-up", "export") else calls[phase] // 2
                struck[phase] += attempt(victim, ranks, Plan(phase, draw.randint(1, reach), rank))
        attempt(victim, ranks, None)
        if outcome(victim.out) != reference:
            sys.exit(f"a run differs from its reference:\n{victim.out.with_suffix('.log').read_text()[-3000:]}")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw, struck = random.Random(options.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(OMP_NUM_THREADS="1", TRAINER_CACHE=f"{scratch}/cache")
        preload = ["torch._dynamo", "torch.distributed.tensor", "trainer.loop", "trainer.recipes.lm.task"]
        multiprocessing.set_forkserver_preload(preload)
        data = Path(scratch, "numbers.jsonl")
        data.write_text("".join(json.dumps({"text": f"{n} squared is {n * n}"}) + "\n" for n in range(120)))
        base = LMConfig(data=str(data), layers=1, width=16, context=16, dropout=0.2, ema=0.9, shuffle_window=50)
        base = replace(base, steps=36, batch_size=8, micro_batch_size=2, log_every=2, eval_every=12, save_every=5)
        for streaming in (False, True):
            for ranks in (1, 2):
                kind = f"{'streamed' if streaming else 'indexed'}, {ranks} process(es)"
                (folder := Path(scratch, f"{streaming}-{ranks}")).mkdir()
                kills, config = -(-options.kills // 4), replace(base, out=folder / "reference", streaming=streaming)
                print(f"{kind}: {kills} kills in {torment(config, ranks, kills, draw, struck)} runs", flush=True)
    print(f"{struck.total()} kills: " + ", ".join(f"{count} {phase}" for phase, count in struck.items()))
    print("every run ended bit-identical to its reference")


if __name__ == "__main__":
    main()
