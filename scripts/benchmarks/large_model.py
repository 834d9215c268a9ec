"""The memory that each of four processes adds for a Llama of 1.1 GB, phase by phase. Linux only.

Run as a module under the launcher, this file is also the job that is measured.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

import trainer
from benchmarks.measuring import free_port, isolated, print_table
from trainer.devices.device import peak_memory

PROCESSES = 4
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 20, "num_attention_heads": 16}
SCRIPTS, HOST = Path(__file__).parent.parent, torch.device("cpu")


def _llama(folder: Path | None = None) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    if folder is None:
        return LlamaForCausalLM(LlamaConfig(vocab_size=8192, **SIZES))
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _save_base(folder: Path) -> tuple[int, int]:
    """Returns the bytes in fp32 of the model, and of its largest block."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tiny = LlamaConfig(
        vocab_size=8192, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    LlamaForCausalLM(tiny).save_pretrained(folder.with_name("tiny"))
    model = _llama()
    sizes = [sum(parameter.nbytes for parameter in part.parameters()) for part in (model, model.model.layers[0])]
    model.to(torch.bfloat16).save_pretrained(folder)
    return sizes[0], sizes[1]


def _one_step(run: trainer.Run, accelerator: Any, model: Any, optimizer: Any, step: int) -> int:
    run.continues(step)
    micro_batches, count = next(run.batches)
    for index, batch in micro_batches:
        run.seed(step, index)
        with accelerator.accumulate(model):
            accelerator.backward((sums := run.task.loss(model, batch))["loss"])
        run.add(sums)
    if run.guard(accelerator.clip_grad_norm_(model.parameters(), 1.0)):
        optimizer.step()
    optimizer.zero_grad()
    return run.advance(count)


def _job(folder: Path, start: str, deferred: bool) -> None:
    import transformers

    transformers.logging.disable_progress_bar()

    def build(_: Any, base: Path | None = None) -> trainer.Task:
        with trainer.deferred_init() if deferred else nullcontext():
            model = _llama(base or (folder / "base" if start in ("pretrained", "resume", "whole") else None))
        rows = torch.randint(8192, (8, 16))
        return trainer.Task(model=model, train_data=rows, loss=lambda m, b: {"loss": m(b, labels=b).loss * len(b)})

    # A tiny model first, so that the libraries' code does not count as the large one's memory.
    trainer.train(
        partial(build, base=folder / "tiny"), trainer.Config(steps=1, batch_size=4, out=folder / f"tiny {start}")
    )
    config = trainer.Config(steps=1, batch_size=PROCESSES, out=folder / start, schedule="constant", warmup=0)
    if start == "resume":
        config.out, config.steps, config.allow_change = folder / "pretrained", 2, True
    if start == "--init-from":
        config.init_from = folder / "pretrained"
    accelerator, added = trainer.make_accelerator(config), {}
    before = psutil.Process().memory_info().rss

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        yield
        added[name] = peak_memory(HOST) - before

    with ExitStack() as stack:
        with phase("start"):
            run = stack.enter_context(trainer.Run(accelerator, build, config))
            model, optimizer = accelerator.prepare(run.task.model, trainer.make_optimizer(run.task, run.config))
            step = run.restore(model, optimizer)
        if start in ("pretrained", "resume"):
            with phase("step"):
                step = _one_step(run, accelerator, model, optimizer, step)
            with phase("export"):
                run.continues(step)
                run.finish(step)
    (folder / f"added-{os.environ['RANK']}.json").write_text(json.dumps(added))


def _launch(folder: Path, strategy: str, start: str, deferred: bool) -> dict[str, int]:
    """The most that any process added, in each phase."""
    file = SCRIPTS.parent / "accelerate_configs" / f"{strategy}.yaml"
    flags = ["--config_file", file, "--num_processes", PROCESSES, "--main_process_port", free_port()]
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, "--mixed_precision", "no"]
    job = ["-m", "benchmarks.large_model", folder, f"start={start}", int(deferred)]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(SCRIPTS)}
    ended = subprocess.run(list(map(str, command + job)), env=on_cpu, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr)
    found = [json.loads(path.read_text()) for path in folder.glob("added-*.json")]
    return {name: max(own[name] for own in found) for name in found[0]}


def _export(run: Path) -> int:
    load, before = trainer.load, psutil.Process().memory_info().rss
    load(run, "last").export("exported")
    return peak_memory(HOST) - before


def measure(_data: Path, _rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, block = isolated(partial(_save_base, folder / "base"))
        print(f"{model / 1e6:,.0f} MB of weights; the largest block has {block / 1e6:,.0f} MB\n")
        print_table(["phase", "MB added", "its share of the state", "1.3 shares and a block"], [])

        def row(name: str, added: int, bytes_a_parameter: int) -> None:
            share = model // 4 * bytes_a_parameter // PROCESSES
            sizes = " | ".join(f"{size / 1e6:,.0f}" for size in (added, share, 1.3 * share + block))
            print(f"| {name} | {sizes} |", flush=True)

        for strategy in ("fsdp", "deepspeed_zero3"):
            for start in ("from scratch", "pretrained", "--init-from", "resume"):
                added = _launch(folder, strategy, start, deferred=True)
                row(f"{strategy}, start: {start}", added["start"], 12 if start == "resume" else 4)
            row(f"{strategy}, a step", added["step"], 16)
            row(f"{strategy}, last checkpoint and model/", added["export"], 16)
            if strategy == "fsdp":
                row("trainer export, in one process", isolated(partial(_export, folder / "pretrained")), 4)
            for run in ("from scratch", "pretrained", "--init-from", *map(str, folder.glob("tiny *"))):
                shutil.rmtree(folder / run)
        row("fsdp, start: pretrained, without deferred_init", _launch(folder, "fsdp", "whole", False)["start"], 4)


if __name__ == "__main__":
    _job(Path(sys.argv[1]), sys.argv[2].removeprefix("start="), sys.argv[3] == "1")
