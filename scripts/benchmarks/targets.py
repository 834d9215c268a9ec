"""How good a model the recipes' defaults give, and how soon, beside peers that are tuned. Each round is a seed."""

import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import lora, steps, tables, tuned
from benchmarks.measuring import Figures, isolated, median, print_table, ratio, spread
from benchmarks.peers import DEVICE
from benchmarks.processes import recipe, tuned_loop
from trainer.devices.cpu import is_native

Row = tuple[str, str]
# Ours and the tuned loop's: budgets that just reach 85% on CIFAR-10, and a loss of 1.88 on Shakespeare.
_IMAGE_STEPS, _LM_STEPS = (860, 1700), (270, 2000)
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TRAINER_ONEDNN": "0",
}


def _seeds(words: list[Any], steps: int, rounds: int, env: dict[str, str] | None = None) -> list[Figures]:
    return [recipe(*words, "--steps", steps, "--seed", seed, env=env) for seed in range(rounds)]


def _scores(results: list[Figures], form: str) -> str:
    scores = [result["score"] for result in results]
    return f"{statistics.mean(scores):{form}} ({', '.join(format(score, form) for score in scores)})"


def _race(ours: list[Figures], theirs: Figures, budgets: tuple[int, int], form: str) -> str:
    return (
        f"{median(ours, 'seconds') / theirs['seconds']:.2f} of the tuned loop's: {spread(ours, 'seconds', 1)} s for "
        f"{budgets[0]} steps to {_scores(ours, form)}, against {theirs['seconds']:.1f} s for {budgets[1]:,} to "
        f"{theirs['score']:{form}}"
    )


def _image_race(data: Path, rounds: int) -> Iterator[Row]:
    words = ["image", "--data", data / "cifar10"]
    recipe(*words, "--steps", 1, "--val-rows", 1)  # fills the cache
    isolated(partial(_decode_for_the_tuned_loop, data))
    theirs = tuned_loop("image", data, _IMAGE_STEPS[1])
    ours = _seeds(words, _IMAGE_STEPS[0], rounds)
    yield "`image` on CIFAR-10: time to 85%", _race(ours, theirs, _IMAGE_STEPS, ".2%")


def _image_accuracy(data: Path, rounds: int) -> Iterator[Row]:
    results = _seeds(["image", "--data", data / "cifar10"], 2000, rounds)
    yield "`image` on CIFAR-10, 2,000 steps of 128", _scores(results, ".2%")


def _decode_for_the_tuned_loop(data: Path) -> None:
    for split in ("train", "test"):
        tuned.cifar_pixels(data, split)


def _lm(data: Path, rounds: int) -> Iterator[Row]:
    words = ["lm", "--data", data / "tinyshakespeare.txt", "--context", 64, "--batch-size", 12]
    yield "`lm` on Shakespeare, 2,000 steps of 12×64", f"loss {_scores(_seeds(words, 2000, rounds), '.3f')}"
    ways: dict[str, dict[str, str]] = {"": {}} | (
        {", held to AVX2": _AVX2} if DEVICE.type == "cpu" and is_native("bf16") else {}
    )
    for way, env in ways.items():
        theirs = tuned_loop("lm", data, _LM_STEPS[1], env)
        yield f"the same: time to 1.88{way}", _race(_seeds(words, _LM_STEPS[0], rounds, env), theirs, _LM_STEPS, ".3f")


def _steps(data: Path, rounds: int) -> Iterator[Row]:
    for kind in ("lm", "image"):
        results = steps.against_the_tuned_loop(kind, data, rounds)
        theirs = results.pop("tuned")
        for name, own in results.items():
            work = f"a step of `{kind}`" + ("" if name == "ours" else f", {name}")
            yield work, f"{ratio(own, theirs, 'ms'):.2f} of the tuned loop's: {spread(own, 'ms', 1)} ms"


def _lora(data: Path, rounds: int) -> Iterator[Row]:
    results = lora.compare(data, rounds)
    ours = results.pop("ours")
    against = (
        f"{ratio(ours, theirs, 'rate'):.2f} times {name}'s in {ratio(ours, theirs, 'memory'):.2f} of its memory"
        for name, theirs in results.items()
    )
    yield (
        "LoRA on SmolLM2-135M, tokens a second",
        f"{spread(ours, 'rate')} in {median(ours, 'memory'):,.0f} MB: {'; '.join(against)}",
    )


def _print_rows(rows: Iterable[Row]) -> None:
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def measure(data: Path, rounds: int) -> None:
    """Each row is printed as soon as it is known."""
    print_table(["work", "result"], [])
    for part in (_image_race, _lm, _steps, _lora):
        _print_rows(part(data, rounds))
    rows, results = tables.compare(data, rounds)
    _print_rows([(f"`tabular`: error on {len(results)} tables, a geometric mean", tables.summary(results))])
    _print_rows(_image_accuracy(data, rounds))  # last, as it takes as long as the others together
    print()
    tables.report(rows, results)


def steps_alone(data: Path, rounds: int) -> None:
    print_table(["work", "result"], list(_steps(data, rounds)))


def time_to_loss(data: Path, rounds: int) -> None:
    print_table(["work", "result"], list(_lm(data, rounds)))
