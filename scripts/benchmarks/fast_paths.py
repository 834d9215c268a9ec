"""What the fast paths save on any machine: the head's memory, the host's work to feed images, and compilations."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import trainer
from benchmarks import shapes
from benchmarks.lora import MODEL
from benchmarks.measuring import Figures, interleaved, isolated, median, print_ratios, print_table, ratio
from benchmarks.steps import run_ours
from benchmarks.turns import Clock, alone
from trainer.catalog import recipe_part
from trainer.private.compiler import compiled_graphs
from trainer.process import phases
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.image import augmentation
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.tabular.config import TabularConfig
from trainer.speed import head

_ROW = 128


def _with_head(config: Any, in_chunks: bool, clock: Clock) -> None:
    if not in_chunks:
        head._FEW_CLASSES = shapes.GPT2_VOCABULARY
    run_ours(config, clock)


def _write_for_the_head(folder: Path) -> None:
    shapes.write_llama(folder / "llama", shapes.GPT2_VOCABULARY, shapes.TINY_LLAMA)
    shapes.write_text(folder / "text.txt", shapes.GPT2_VOCABULARY, 200_000)
    shapes.write_chats(folder / "chats.jsonl", shapes.GPT2_VOCABULARY, 1000, (_ROW + 1, _ROW + 1), asked=0)


def head_memory(_data: Path, rounds: int) -> None:
    """The peak at 8,192 tokens a step less that at 4,096, with GPT-2's vocabulary."""
    with tempfile.TemporaryDirectory() as scratch:
        isolated(partial(_write_for_the_head, folder := Path(scratch)))
        lora = FinetuneConfig(model=str(folder / "llama"), data=str(folder / "chats.jsonl"), compile=False)
        text = LMConfig(data=str(folder / "text.txt"), tokenizer=lora.model, context=_ROW, compile=False)
        configs: dict[str, Any] = {"`lm`": text, "LoRA": lora, "`--method full`": replace(lora, method="full")}
        rows = [[name, *_head_figures(config, rounds)] for name, config in configs.items()]
    print_table(["", "MB for 4,096 more tokens", "with whole logits", "a step's time ÷ that with whole logits"], rows)


def _head_figures(config: Any, rounds: int) -> list[str]:
    def steps(in_chunks: bool, tokens: int) -> Callable[[], Figures]:
        return partial(alone, partial(_with_head, replace(config, batch_size=tokens // _ROW), in_chunks))

    ways = {"chunks": True, "whole": False}
    results = interleaved({f"{way} {n}": steps(ways[way], n) for way in ways for n in (4096, 8192)}, rounds)
    added = [median(results[f"{way} 8192"], "memory") - median(results[f"{way} 4096"], "memory") for way in ways]
    return [
        *(f"{memory:,.0f}" for memory in added),
        f"{ratio(results['chunks 4096'], results['whole 4096'], 'ms'):.2f}",
    ]


def _feed(config: ImageConfig, is_resident: bool) -> Figures:
    if not is_resident:
        augmentation.fits = lambda *_: False
    accelerator = trainer.make_accelerator(config)
    with trainer.Run(accelerator, recipe_part("image", "task").build, config) as run:
        run.restore(*accelerator.prepare(run.task.model, trainer.make_optimizer(run.task, run.config)))
        next(run.batches)
        began, images = time.process_time(), 0
        while images < 200_000:
            images += sum(len(batch["label"]) for _, batch in next(run.batches)[0])
        return {"rate": images / (time.process_time() - began)}


def feed(data: Path, rounds: int) -> None:
    """All that the process does for four epochs of CIFAR-10 in batches of 512, with no model running."""
    config = ImageConfig(data=str(data / "cifar10"), batch_size=512, compile=False)
    ways = {
        "kept on the device": partial(_feed, config, True),
        "an image at a time": partial(_feed, replace(config, workers=0), False),
    }
    results = interleaved({name: partial(isolated, way) for name, way in ways.items()}, rounds)
    print_ratios(results, "rate", "images a CPU-second", 0)


def _graphs_by_step(config: Any) -> list[str]:
    seen: list[int] = []
    with phases.listening(lambda phase: seen.append(compiled_graphs()) if phase == "optimizer" else None):
        trainer.train(recipe_part(config._recipe, "task").build, config)
    per_step = len(seen) / config.steps
    first, evaluated = seen[0], seen[math.ceil(per_step * (config.eval_every + 1))]
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return list(map(str, (first, evaluated - first, compiled_graphs() - evaluated, breaks)))


def _write_a_short_smollm(folder: Path) -> None:
    """Its first two blocks, since all share one compilation."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2).save_pretrained(folder)


def compilations(data: Path, _rounds: int) -> None:
    """Graphs over 200 steps of real data with `--compile`, and four evaluations."""
    common: dict[str, Any] = {"compile": True, "steps": 200, "eval_every": 50, "val_rows": 50}
    with tempfile.TemporaryDirectory() as model:
        isolated(partial(_write_a_short_smollm, Path(model)))
        text, chats = str(data / "tinyshakespeare.txt"), str(data / "gsm8k" / "train.jsonl")
        configs = {
            "`lm`": LMConfig(data=text, batch_size=8, **common),
            "`lm`, GPT-2's tokenizer": LMConfig(data=text, tokenizer="openai-community/gpt2", batch_size=2, **common),
            "`image`": ImageConfig(data=str(data / "cifar10"), batch_size=32, **common),
            "`tabular`": TabularConfig(data=str(data / "penguins.csv"), label="species", **common),
            "`finetune`": FinetuneConfig(model=model, data=chats, batch_size=2, **common),
        }
        rows = [[name, *isolated(partial(_graphs_by_step, config))] for name, config in configs.items()]
    print_table(["", "graphs to the first step", "in the first evaluation", "later", "graph breaks"], rows)
