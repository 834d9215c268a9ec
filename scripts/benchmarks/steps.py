"""Steady-state speed: ours with its defaults, guards and logging on, beside the peers."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import trainer
from benchmarks import tuned, workloads
from benchmarks.measuring import Figures, interleaved, isolated, median, print_ratios, print_table, ratio, spread
from benchmarks.peers import DEVICE, PEERS, Work
from benchmarks.turns import Clock, Contender, taking_turns
from trainer.catalog import recipe_part
from trainer.data.batches import Batches
from trainer.devices import cpu_linear
from trainer.devices.cpu import usable_cores
from trainer.private.tensors import onednn_linear
from trainer.process.allocator import keep_freed_memory
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.lm.config import LMConfig
from trainer.report.metrics import latest, read_metrics

TURNS_A_ROUND = 8
# These peers compute in fp32 and do not compile. benchmarks/races.py has those that do.
_AS_THE_PEERS: dict[str, Any] = {"optimizer": "adamw", "precision": "fp32", "compile": False}


def _peer(name: str, make: Callable[[], Work], workers: int, clock: Clock) -> None:
    work = make()

    def loss(model: Any, batch: Any) -> Any:
        clock.tick(batch[1].numel())
        return work.loss(model, batch)

    PEERS[name](replace(work, loss=loss), workers)


def _tuned(kind: str, data: Path, optimizer: str, clock: Clock) -> None:
    keep_freed_memory(sharded=False)
    model = tuned.image_model() if kind == "image" else workloads.gpt(data).model.to(DEVICE)
    batches = tuned.image_batches(data) if kind == "image" else tuned.text_batches(data)

    def loss(model: Any, batch: Any) -> Any:
        clock.tick(batch[1].numel())
        return (tuned.image_loss if kind == "image" else workloads.mean_loss)(model, batch)

    tuned.train(model, batches, tuned.optimizers(model, 3e-3, optimizer == "fast-muon"), 10**6, loss)


def _without_onednn(contender: Contender, clock: Clock) -> None:
    os.environ["TRAINER_ONEDNN"] = "0"
    contender(clock)


def against_the_tuned_loop(kind: str, data: Path, rounds: int) -> dict[str, list[Figures]]:
    """Both with the recipe's default optimizer. They are close, so it takes more turns to tell them apart."""
    ours = partial(run_ours, replace((_cifar_config if kind == "image" else _gpt_config)(data), optimizer=None))
    contenders: dict[str, Contender] = {"ours": ours, "tuned": partial(_tuned, kind, data, "fast-muon")}
    if kind == "lm" and DEVICE.type == "cpu" and cpu_linear.is_faster():
        contenders["without oneDNN"] = partial(_without_onednn, ours)
    warm, steps = (6, 5) if kind == "image" else (10, 20)
    return taking_turns(contenders, warm, steps, 3 * TURNS_A_ROUND * rounds)


def run_ours(config: Any, clock: Clock, build: Any = None, tf32: bool = True, counted: str | None = None) -> None:
    """It ticks at each fetch, since a compiled or replayed loss runs no Python. `counted` names a batch's tokens."""
    fetch = Batches.__next__

    def fetch_and_tick(batches: Batches) -> Any:
        if not tf32:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        lazy, count = fetch(batches)
        micro_batches = list(lazy)
        clock.tick(sum(batch[counted].numel() for _, batch in micro_batches) if counted else count)
        return iter(micro_batches), count

    def build_and_report(config: Any, *earlier: Any) -> trainer.Task:
        task = (build or recipe_part(config._recipe, "task").build)(config, *earlier)
        clock.more = lambda figures: (
            {"gflops": figures["rate"] * (task.flops or math.nan) / 1e9} | _wait(config, figures)
        )
        return task

    Batches.__next__ = fetch_and_tick  # type: ignore[assignment, method-assign]
    trainer.train(build_and_report, replace(config, steps=10**6))


def _wait(config: Any, figures: Figures) -> Figures:
    """From the run's own log, whose clock also ran during the others' turns."""
    logged = latest(read_metrics(config.out))
    return {"wait": 1e5 * logged.get("perf/data_wait", 0) * logged.get("perf/step_seconds", 0) / figures["ms"]}


def _against_peers(
    first: dict[str, Contender], make: Callable[[], Work], warm: int, steps: int, rounds: int
) -> dict[str, list[Figures]]:
    """Each peer gets the worker count that was fastest for it in a trial."""
    contenders = dict(first)
    for name in PEERS:
        counts = sorted({0, 1, min(8, usable_cores())})
        tried: dict[str, Contender] = {f"{name}, {n} worker(s)": partial(_peer, name, make, n) for n in counts}
        trial = taking_turns(tried, warm, steps, TURNS_A_ROUND)
        best = min(trial, key=lambda label: ratio(trial[label], next(iter(trial.values())), "ms"))
        contenders[best] = tried[best]
    return taking_turns(contenders, warm, steps, TURNS_A_ROUND * rounds)


def _summed_loss(model: Any, batch: Any) -> dict[str, Any]:
    return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


def mlp_task(rows: int, _config: Any) -> trainer.Task:
    work = workloads.mlp(Path(), rows)
    return trainer.Task(model=work.model, train_data=work.data, loss=_summed_loss)


def mlp(data: Path, rounds: int) -> None:
    ours = partial(run_ours, trainer.Config(), build=partial(mlp_task, 50_000))
    print_ratios(_against_peers({"ours": ours}, partial(workloads.mlp, data), 100, 200, rounds), "ms", "ms a step", 2)


def _cifar_config(data: Path, **changes: Any) -> ImageConfig:
    return ImageConfig(data=str(data / "cifar10"), log_every=5, **_AS_THE_PEERS | changes)


def cifar(data: Path, rounds: int) -> None:
    first: dict[str, Contender] = {
        "ours": partial(run_ours, _cifar_config(data)),
        "tuned loop": partial(_tuned, "image", data, "adamw"),
    }
    results = _against_peers(first, partial(workloads.cifar, data), 6, 5, rounds)
    print_ratios(results, "rate", "images a second", 0, ("wait", "% waiting for data"))


def compiled(data: Path, rounds: int) -> None:
    ways = {name: partial(run_ours, _cifar_config(data, compile=name == "compiled")) for name in ("compiled", "eager")}
    print_ratios(taking_turns(ways, 6, 5, TURNS_A_ROUND * rounds), "rate", "images a second", 0)


def _matmul(multiply: Callable[..., Any]) -> Figures:
    """The best of 60 products of 2048²."""
    matrix, best = torch.randn(2048, 2048, device=DEVICE), math.inf
    torch.backends.cuda.matmul.allow_tf32 = True
    for _ in range(60):
        began = time.perf_counter()
        float(multiply(matrix, matrix)[0, 0])
        best = min(best, time.perf_counter() - began)
    return {"gflops": 2 * 2048**3 / best / 1e9}


def _gpt_config(data: Path, **changes: Any) -> LMConfig:
    config = LMConfig(data=str(data / "tinyshakespeare.txt"), context=64, batch_size=12, **_AS_THE_PEERS)
    return replace(config, **changes)


def gpt(data: Path, rounds: int) -> None:
    rates = {"torch.mm": partial(isolated, partial(_matmul, torch.mm))}
    if DEVICE.type == "cpu" and cpu_linear.is_faster():
        rates["oneDNN"] = partial(isolated, partial(_matmul, onednn_linear))
    before = interleaved(rates, 1)
    first: dict[str, Contender] = {
        "ours": partial(run_ours, _gpt_config(data)),
        "tuned loop": partial(_tuned, "lm", data, "adamw"),
    }
    results = _against_peers(first, partial(workloads.gpt, data), 10, 20, rounds)
    print_ratios(results, "ms", "ms a step", 1, ("gflops", "model GFLOP/s"))
    for name, after in interleaved(rates, 1).items():
        best = max(result["gflops"] for result in before[name] + after)
        print(
            f"\nbest rate of {name}: {best:.0f} GFLOP/s; ours is {median(results['ours'], 'gflops') / best:.2f} of it"
        )


def scaling(_data: Path, rounds: int) -> None:
    turns, steps = TURNS_A_ROUND * rounds, 200
    rows = {"base": 500_000, "ten times the data": 5_000_000, "ten times the steps": 500_000}
    warm = dict.fromkeys(rows, 100) | {"ten times the steps": 100 + 9 * (100 + turns * steps)}
    contenders = {
        name: partial(run_ours, trainer.Config(), build=partial(mlp_task, size)) for name, size in rows.items()
    }
    results = taking_turns(contenders, warm, steps, turns)
    held = {name: f"{size * (16 * 4 + 8) / 2**20:.0f}" for name, size in rows.items()}
    table = [
        [name, spread(own, "ms", 2), f"{ratio(own, results['base'], 'ms'):.2f}", f"{own[-1]['memory']:.0f}", held[name]]
        for name, own in results.items()
    ]
    print_table(["", "ms a step", "÷ base", "peak MB", "of which the data"], table)


def precisions(data: Path, rounds: int) -> None:
    """A GPT large enough to keep a GPU busy; on a CPU, the small one."""
    large = {"layers": 12, "heads": 12, "width": 768, "context": 512} if DEVICE.type != "cpu" else {}
    config = _gpt_config(data, **large)
    contenders: dict[str, Contender] = {
        "bf16, compiled": partial(run_ours, replace(config, precision="bf16", compile=True)),
        "bf16": partial(run_ours, replace(config, precision="bf16")),
        "fp32 with TF32": partial(run_ours, config),
        "fp32 without TF32": partial(run_ours, config, tf32=False),
    }
    results = taking_turns(contenders, 10, 20, TURNS_A_ROUND * rounds)
    print_ratios(results, "rate", "tokens a second", 0, ("gflops", "model GFLOP/s"))
