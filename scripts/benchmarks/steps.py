"""Steady-state speed: ours with its defaults, guards and logging on, beside the peers."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import trainer
from benchmarks import workloads
from benchmarks.measuring import Clock, Done, Figures, interleaved, isolated, median, print_ratios, print_table, spread
from benchmarks.peers import DEVICE, PEERS, Work, trainer_arguments
from trainer.backends import cpu_linear
from trainer.backends.cpu import usable_cores
from trainer.data.batches import open_data
from trainer.data.indexed import IndexedOrder
from trainer.recipes.configs import FinetuneConfig, ImageConfig, LMConfig, recipe_module
from trainer.report.metrics import read_metrics
from trainer.report.speed import peak_memory

LORA_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _figures(clock: Clock, batch_size: int) -> Figures:
    figures = {"ms": 1000 * clock.seconds / clock.steps, "rate": batch_size * clock.steps / clock.seconds}
    return figures | {"targets": clock.units / clock.seconds, "memory": peak_memory(DEVICE) / 2**20}


def _time_peer(name: str, make: Callable[[], Work], workers: int, warm: int, steps: int) -> Figures:
    work, clock = make(), Clock(warm, steps)

    def loss(model: Any, batch: Any) -> Any:
        clock.tick()
        return work.loss(model, batch)

    with suppress(Done):
        PEERS[name](replace(work, loss=loss), workers)
    return _figures(clock, work.batch_size)


def _time_ours(build: Any, config: Any, warm: int, steps: int, tf32: bool = True) -> Figures:
    clock, flops = Clock(warm, steps), []

    def timed(config: Any) -> trainer.Task:
        task = (build or recipe_module(config._recipe).build)(config)
        flops.append(task.flops or math.nan)

        def loss(model: Any, batch: Any) -> Any:
            if not tf32:
                torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
            clock.tick(batch["targets"].numel() if task.count else 0)
            return task.loss(model, batch)

        return replace(task, loss=loss)

    with suppress(Done):
        trainer.train(timed, replace(config, steps=10**6))
    figures = _figures(clock, config.batch_size)
    waits = [line["perf/data_wait"] for line in read_metrics(config.out) if "perf/data_wait" in line]
    return figures | {"gflops": figures["targets"] * flops[0] / 1e9} | ({"wait": 100 * waits[-1]} if waits else {})


def ours(config: Any, warm: int, steps: int, build: Any = None, tf32: bool = True) -> Callable[[], Figures]:
    return partial(isolated, partial(_time_ours, build, config, warm, steps, tf32))


def peers(make: Callable[[], Work], warm: int, steps: int) -> dict[str, Callable[[], Figures]]:
    """Each with the worker count that was fastest for it in a shorter trial."""
    chosen: dict[str, Callable[[], Figures]] = {}
    for name in PEERS:
        counts = sorted({0, 1, min(8, usable_cores())})
        best = min(counts, key=lambda n: isolated(partial(_time_peer, name, make, n, warm, steps // 2))["ms"])
        chosen[f"{name}, {best} worker(s)"] = partial(isolated, partial(_time_peer, name, make, best, warm, steps))
    return chosen


def _summed_loss(model: Any, batch: Any) -> dict[str, Any]:
    return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="sum")}


def mlp_task(rows: int, _config: Any) -> trainer.Task:
    work = workloads.mlp(Path(), rows)
    return trainer.Task(model=work.model, train_data=work.data, loss=_summed_loss)


def mlp(data: Path, rounds: int) -> None:
    contenders = {"ours": ours(trainer.Config(), 100, 1500, partial(mlp_task, 50_000))}
    print_ratios(interleaved(contenders | peers(partial(workloads.mlp, data), 100, 1500), rounds), "ms", "ms a step", 2)


def _cifar_config(data: Path, **changes: Any) -> ImageConfig:
    return ImageConfig(data=str(data / "cifar10"), log_every=10, **changes)


def cifar(data: Path, rounds: int) -> None:
    contenders = {"ours": ours(_cifar_config(data), 4, 20)} | peers(partial(workloads.cifar, data), 4, 20)
    print_ratios(interleaved(contenders, rounds), "rate", "images a second", 0, ("wait", "% waiting for data"))


def compiled(data: Path, rounds: int) -> None:
    contenders = {"compiled": ours(_cifar_config(data, compile=True), 4, 30), "eager": ours(_cifar_config(data), 4, 30)}
    print_ratios(interleaved(contenders, rounds), "rate", "images a second", 0)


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
    return replace(LMConfig(data=str(data / "tinyshakespeare.txt"), context=64, batch_size=12), **changes)


def gpt(data: Path, rounds: int) -> None:
    rates = {"torch.mm": partial(isolated, partial(_matmul, torch.mm))}
    if DEVICE.type == "cpu" and cpu_linear.is_faster():
        rates["oneDNN"] = partial(isolated, partial(_matmul, cpu_linear.product))
    before = interleaved(rates, 1)
    contenders = {"ours": ours(_gpt_config(data), 10, 80)} | peers(partial(workloads.gpt, data), 10, 80)
    results = interleaved(contenders, rounds)
    print_ratios(results, "ms", "ms a step", 1, ("gflops", "model GFLOP/s"))
    for name, after in interleaved(rates, 1).items():
        best = max(result["gflops"] for result in before[name] + after)
        print(
            f"\nbest rate of {name}: {best:.0f} GFLOP/s; ours is {median(results['ours'], 'gflops') / best:.2f} of it"
        )


def _time_trainer_lora(examples: list[np.ndarray], warm: int, steps: int) -> Figures:
    import peft
    import transformers

    clock = Clock(warm, steps)
    base = transformers.AutoModelForCausalLM.from_pretrained(LORA_MODEL, dtype="float32")
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear")
    )
    model.register_forward_pre_hook(
        lambda _, __, given: clock.tick(int((given["labels"] >= 0).sum())), with_kwargs=True
    )
    rows = [
        {"input_ids": np.where(e < 0, ~e, e).tolist(), "labels": np.where(e < 0, -100, e).tolist()} for e in examples
    ]
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(LORA_MODEL))
    arguments = trainer_arguments(Work(model, rows, 8, F.mse_loss), 0, train_sampling_strategy="sequential")
    with suppress(Done):
        transformers.Trainer(model, arguments, collator, rows).train()
    return _figures(clock, 8)


def _examples_in_our_order(config: FinetuneConfig, steps: int) -> list[np.ndarray]:
    rows: Any = open_data(recipe_module("finetune").build(config))[0]
    batches = itertools.islice(IndexedOrder(len(rows), config.seed).batches(None, config.batch_size), steps)
    return [example.copy() for indices, _ in batches for example in rows.rows(indices)]


def lora(data: Path, rounds: int) -> None:
    config = FinetuneConfig(model=LORA_MODEL, data=str(data / "gsm8k" / "train.jsonl"))
    peer = partial(_time_trainer_lora, isolated(partial(_examples_in_our_order, config, 8)), 1, 4)
    results = interleaved({"ours": ours(config, 1, 4), "transformers.Trainer": partial(isolated, peer)}, rounds)
    print_ratios(results, "targets", "target tokens a second", 0, ("memory", "peak MB"))


def scaling(_data: Path, rounds: int) -> None:
    sizes = {"base": (500_000, 1000), "ten times the data": (5_000_000, 1000), "ten times the steps": (500_000, 10_000)}
    contenders = {name: ours(trainer.Config(), 100, n, partial(mlp_task, rows)) for name, (rows, n) in sizes.items()}
    rows = [
        [name, spread(own, "ms", 2), spread(own, "memory"), f"{sizes[name][0] * (16 * 4 + 8) / 2**20:.0f}"]
        for name, own in interleaved(contenders, rounds).items()
    ]
    print_table(["", "ms a step", "peak MB", "of which the data"], rows)


def precisions(data: Path, rounds: int) -> None:
    """A GPT large enough to keep a GPU busy; on a CPU, the small one."""
    large = {"layers": 12, "heads": 12, "width": 768, "context": 512} if DEVICE.type == "cuda" else {}
    config = _gpt_config(data, **large)
    contenders = {
        "bf16, compiled": ours(replace(config, precision="bf16", compile=True), 10, 50),
        "bf16": ours(replace(config, precision="bf16"), 10, 50),
        "fp32 with TF32": ours(config, 10, 50),
        "fp32 without TF32": ours(config, 10, 50, tf32=False),
    }
    print_ratios(interleaved(contenders, rounds), "targets", "tokens a second", 0, ("gflops", "model GFLOP/s"))
