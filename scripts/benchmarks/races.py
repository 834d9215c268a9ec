"""A recipe's plain command on a GPU, beside what an expert would run. A CPU rehearses them, tiny and in fp32."""

import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import expert, lora, shapes, tuned
from benchmarks.measuring import Figures, interleaved, isolated, median, print_table, ratio, spread
from benchmarks.peers import DEVICE
from benchmarks.processes import SCRIPTS, recipe
from benchmarks.steps import TURNS_A_ROUND, run_ours
from benchmarks.turns import Clock, Contender, alone, taking_turns
from trainer.devices.device import device_name, free_memory
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.gpt import GPT
from trainer.report.flops import peak_rate

IS_REHEARSAL = DEVICE.type == "cpu"
_WARM, _STEPS = (2, 2) if IS_REHEARSAL else (10, 10)
_OURS, _FREE = "ours", "ours, `--no-deterministic`"


def _has_a_large_card() -> bool:
    return not IS_REHEARSAL and bool(isolated(partial(free_memory, DEVICE)) > 64 * 2**30)


def _race_steps(config: Any, loop: Callable[..., None], rounds: int, in_full: bool, **more: Contender) -> None:
    """`loop` takes whether it is deterministic, and the clock."""
    peer, free_peer = "tuned loop", "tuned loop, not deterministic"
    contenders: dict[str, Contender] = {_OURS: partial(run_ours, config), peer: partial(loop, True)}
    if in_full:
        contenders |= {_FREE: partial(run_ours, replace(config, deterministic=False)), free_peer: partial(loop, False)}
    results = taking_turns(contenders | more, _WARM, _STEPS, TURNS_A_ROUND * rounds)
    peak, ours = isolated(_peak_rate), results[_OURS]
    rows = []
    for name, own in results.items():
        share = f"{1e9 * median(ours, 'gflops') * ratio(ours, own, 'ms') / peak:.1%}" if peak else ""
        against = results[free_peer if name in (_FREE, free_peer) else peer]
        rows.append(
            [name, spread(own, "ms", 2), f"{ratio(own, against, 'ms'):.2f}", share, f"{own[-1]['memory']:,.0f}"]
        )
    print_table(["", "ms a step", "÷ the tuned loop at the same determinism", "MFU", "peak MB"], rows)
    if in_full:
        costs = ratio(ours, results[_FREE], "ms"), ratio(results[peer], results[free_peer], "ms")
        print(
            "\nWith determinism our step takes {:.2f} of its time without, and the tuned loop's {:.2f}.".format(*costs)
        )


def _peak_rate() -> float | None:
    return peak_rate(device_name(DEVICE), "bf16")


def _gpt_loop(config: LMConfig, vocabulary: int, as_one_graph: bool, is_deterministic: bool, clock: Clock) -> None:
    expert.choose_kernels(is_deterministic)
    padded = vocabulary + -vocabulary % 64
    model = GPT(padded, config.layers, config.heads, config.width, config.context, 0.0).to(DEVICE)
    batches = tuned.windows_of(torch.randint(vocabulary, (10**6,), device=DEVICE), config.context, config.batch_size)
    expert.train(model, batches, expert.token_loss, config.optimizer != "adamw", as_one_graph, clock)


def gpt2(_data: Path, rounds: int, in_full: bool = True) -> None:
    """GPT-2 124M's shape, with AdamW."""
    sizes: dict[str, Any] = {"layers": 12, "heads": 12, "width": 768, "context": 1024}
    sizes = {"layers": 1, "context": 32} if IS_REHEARSAL else sizes
    with tempfile.TemporaryDirectory() as scratch:
        isolated(partial(shapes.write_tokenizer, tokenizer := Path(scratch, "tokenizer"), shapes.GPT2_VOCABULARY))
        shapes.write_text(text := Path(scratch, "text.txt"), shapes.GPT2_VOCABULARY, 10**6)
        config = LMConfig(data=str(text), tokenizer=str(tokenizer), optimizer="adamw", lr=6e-4, **sizes)
        config = replace(config, batch_size=16 if _has_a_large_card() else 4)
        print(f"GPT-2 124M, {config.batch_size} × {config.context:,} tokens a step:\n")
        _race_steps(config, partial(_gpt_loop, config, shapes.GPT2_VOCABULARY, False), rounds, in_full)


def _race_a_small_model(config: Any, loop: Callable[..., None], rounds: int, in_full: bool) -> None:
    """Ours is a long run, which compiles. A short one does not."""
    config = replace(config, batch_size=4) if IS_REHEARSAL else config
    more = {"ours, `--no-compile`": partial(run_ours, replace(config, compile=False))} if in_full else {}
    _race_steps(config, partial(loop, config), rounds, in_full, **more)


def _small_gpt_loop(config: LMConfig, is_deterministic: bool, clock: Clock) -> None:
    _gpt_loop(config, 66, True, is_deterministic, clock)


def small_lm(data: Path, rounds: int, in_full: bool = True) -> None:
    print("The default `lm`, beside a loop that is captured whole:\n")
    _race_a_small_model(LMConfig(data=str(data / "tinyshakespeare.txt")), _small_gpt_loop, rounds, in_full)


def _image_loop(data: Path, config: ImageConfig, is_deterministic: bool, clock: Clock) -> None:
    expert.choose_kernels(is_deterministic)
    expert.train(tuned.image_model(), tuned.image_batches(data, config.batch_size), tuned.image_loss, True, True, clock)


def small_image(data: Path, rounds: int) -> None:
    print("The default `image`, beside a loop that is captured whole:\n")
    _race_a_small_model(ImageConfig(data=str(data / "cifar10")), partial(_image_loop, data), rounds, True)


def _race_lora(lengths: tuple[int, int], batch_size: int, rounds: int, in_full: bool) -> None:
    """One after the other, so that each has the whole card."""
    if not IS_REHEARSAL and not all(map(importlib.util.find_spec, ("trl", "liger_kernel"))):
        raise SystemExit("this race needs its peer: pip install trl liger-kernel")
    vocabulary, sizes = (2000, shapes.TINY_LLAMA) if IS_REHEARSAL else (128_256, shapes.LLAMA_3_1B)
    batch_size = batch_size if _has_a_large_card() else batch_size // 4
    context = 1024 if lengths[1] <= 1024 else 4096
    with tempfile.TemporaryDirectory() as scratch:
        isolated(partial(shapes.write_llama, model := Path(scratch, "llama"), vocabulary, sizes))
        shapes.write_chats(chats := Path(scratch, "chats.jsonl"), vocabulary, 40 * batch_size, lengths, asked=1 / 3)
        config = FinetuneConfig(model=str(model), data=str(chats), batch_size=batch_size, context=context)
        examples = isolated(partial(lora.examples_in_our_order, config, 32))
        packs = max(1, round(batch_size * sum(lengths) / 2 / context))
        contenders: dict[str, Contender] = {
            _OURS: partial(run_ours, config, counted="inputs"),
            "TRL": partial(lora.trl_packed, str(model), examples, packs, context),
        }
        if in_full:
            contenders[_FREE] = partial(run_ours, replace(config, deterministic=False), counted="inputs")
        results = interleaved({name: partial(alone, own, _WARM, _STEPS) for name, own in contenders.items()}, rounds)
    print(f"LoRA on Llama 3.2 1B's shape, {batch_size} chats of {lengths[0]:,} to {lengths[1]:,} tokens a step:\n")
    print_table(
        ["", "tokens a second", "÷ TRL's", "peak MB", "÷ TRL's"], [_lora_row(name, results) for name in results]
    )


def _lora_row(name: str, results: dict[str, list[Figures]]) -> list[str]:
    own, peer = results[name], results["TRL"]
    return [name, *(cell for key in ("rate", "memory") for cell in (spread(own, key), f"{ratio(own, peer, key):.2f}"))]


def lora_short(_data: Path, rounds: int, in_full: bool = True) -> None:
    _race_lora((100, 300), 64, rounds, in_full)


def lora_long(_data: Path, rounds: int) -> None:
    _race_lora((1000, 3000), 8, rounds, True)


def cifar(data: Path, _rounds: int) -> None:
    """The accuracy means something on the real data only."""
    words = ["image", "--data", data / "cifar10", "--config", SCRIPTS / "configs" / "cifar10-fast.toml"]
    words += ["--steps", 4, "--batch-size", 16, "--width", 16, "--val-rows", 16, "--no-compile"] if IS_REHEARSAL else []
    results = {_OURS: recipe(*words), _FREE: recipe(*words, "--no-deterministic")}
    rows = [[name, f"{r['score']:.2%}", f"{r['training']:.1f}", f"{r['seconds']:.1f}"] for name, r in results.items()]
    print_table(["`cifar10-fast.toml`", "accuracy", "seconds of training", "of the whole process"], rows)


def most_telling(data: Path, rounds: int) -> None:
    for race in (gpt2, small_lm, lora_short):
        race(data, rounds, in_full=False)
        print(flush=True)
