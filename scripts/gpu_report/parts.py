"""Each part runs its processes, and returns its section of the page."""

import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gpu_report import stand_ins
from gpu_report.running import ROOT, Session, table
from trainer.checkpoint.manifest import list_checkpoints
from trainer.devices.device import default_device
from trainer.report.metrics import latest, read_metrics

IS_REHEARSAL = default_device().type == "cpu"
RECIPES = ("lm", "lstm", "image", "tabular", "finetune")
RACES = ("gpt2", "lm", "image", "lora-short", "lora-long", "cifar")
MODES = {name: ["--precision", name, "--no-compile"] for name in ("fp32", "bf16", "fp16")}
MODES["compiled"] = ["--precision", "fp32" if IS_REHEARSAL else "bf16", "--compile"]


def tests(file: str, selection: str, session: Session) -> str:
    simulation = os.pathsep.join([str(ROOT / "tests" / "gpu" / "simulation"), os.environ.get("PYTHONPATH", "")])
    results = session.scratch / "results.xml"
    options = ["-m", "gpu", "-k", selection, "-p", "no:cacheprovider", "--basetemp", session.scratch / "tests"]
    env = {"PYTHONPATH": simulation} if IS_REHEARSAL else {}
    outcome = session.python("-m", "pytest", ROOT / "tests" / "gpu" / file, *options, "--junit-xml", results, env=env)
    if not results.exists():
        return f"They did not finish: {outcome.failure}"
    cases = list(ElementTree.parse(results).iter("testcase"))
    others = [
        [f"`{case.get('name')}`", ending.tag, (ending.get("message") or "").partition("\n")[0][:200]]
        for case in cases
        for ending in case
        if ending.tag in ("failure", "error", "skipped")
    ]
    session.was_skipped = all(case.find("skipped") is not None for case in cases)
    passed = f"{len(cases) - len(others)} of {len(cases)} tests of tests/gpu/{file} passed."
    return f"{passed}\n\n{table(['test', 'outcome', 'cause'], others)}" if others else passed


def _command(recipe: str, session: Session, steps: int) -> list[Any]:
    data, model = session.data, session.scratch / "llama"
    if recipe == "finetune" and not model.exists():
        stand_ins.write_language_model(model)
    own: dict[str, list[Any]] = {
        "lm": ["lm", "--data", data / "tinyshakespeare.txt", "--dropout", 0.1],
        "lstm": ["lm", "--data", data / "tinyshakespeare.txt", "--dropout", 0.1, "--arch", "lstm"],
        "image": ["image", "--data", data / "cifar10"],
        "tabular": ["tabular", "--data", data / "penguins.csv", "--label", "species"],
        "finetune": ["finetune", "--data", data / "gsm8k" / "train.jsonl", "--model", model, "--lr", 3e-3],
    }
    # A CPU without instructions for half precision takes a hundred times as long.
    small = ["--batch-size", 4, "--val-rows", 8, *([] if recipe == "finetune" else ["--width", 16])]
    sizes = small if IS_REHEARSAL else ["--val-rows", 256]
    return ["-m", "trainer", "train", *own[recipe], *sizes, "--steps", steps, "--log-every", steps // 4]


def recipe_in_each_mode(recipe: str, session: Session) -> str:
    steps, rows = 20 if IS_REHEARSAL else 200, []
    for mode, flags in MODES.items():
        if failure := session.python(*_command(recipe, session, steps), *flags, "--out", mode).failure:
            rows.append([mode, f"failed: {failure}"])
            continue
        last = latest(read_metrics(session.scratch / mode))
        session.has_failed |= not math.isfinite(last["val/loss"])
        counted = (last["perf/examples_per_second"], last["perf/peak_memory_mb"], last.get("train/skipped_steps", 0))
        rows.append([mode, f"{last['val/loss']:.4f}", *(f"{figure:,.0f}" for figure in counted)])
    header = ["", "validation loss", "examples a second", "peak MB", "skipped steps"]
    return f"{steps} steps on {_data_in_words(session)}. The rate is of the last quarter.\n\n{table(header, rows)}"


def kill_and_resume(recipes: Sequence[str], flags: list[str], session: Session) -> str:
    rows = [[recipe, _killed_and_resumed(recipe, flags, session)] for recipe in recipes]
    session.has_failed |= not all(row[1].startswith("identical") for row in rows)
    said = (
        f"`kill -9` after the first checkpoint, and the same command again, with {' '.join(flags) or 'the defaults'}."
    )
    return f"{said}\n\n{table(['', 'final weights, against an uninterrupted run'], rows)}"


def _killed_and_resumed(recipe: str, flags: list[str], session: Session) -> str:
    command = [*_command(recipe, session, 120), *flags, "--save-every", 20, "--out"]
    whole, killed = session.scratch / f"{recipe}-whole", session.scratch / f"{recipe}-killed"
    outcomes = [
        session.python(*command, whole),
        session.python(*command, killed, kill_if=lambda: bool(list_checkpoints(killed / "checkpoints"))),
        session.python(*command, killed),
    ]
    if failure := next(filter(None, (outcome.failure for outcome in outcomes)), None):
        return f"failed: {failure}"
    if not (resumed := re.search(r"resumed from step \d+", outcomes[-1].output)):
        return "the run had finished before the kill"
    return f"{'identical' if _weights(whole) == _weights(killed) else 'DIFFERENT'}; {resumed[0]}"


def _weights(run: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted((run / "model").glob("*.safetensors"))]


def benchmark(name: str, session: Session) -> str:
    outcome = session.python(ROOT / "scripts" / "benchmark.py", name, "--data", session.data, "--rounds", 1)
    figures = "\n".join(line for line in outcome.output.splitlines() if not line.startswith(("#", "Warning")))
    figures = f"On {_data_in_words(session)}. {figures.partition('Traceback')[0].strip()}"
    return f"{figures}\n\nIt failed: {outcome.failure}" if outcome.failure else figures


def _data_in_words(session: Session) -> str:
    return "the benchmarks' real data" if session.real_data else "generated data"


PARTS: dict[str, Callable[[Session], str]] = {
    "races": partial(benchmark, "races"),
    "tests": partial(tests, "test_gpu.py", ""),
    "tests-recipes": partial(tests, "test_gpu_recipes.py", ""),
    "tests-finetune": partial(tests, "test_gpu_finetune.py", ""),
    "tests-speed": partial(tests, "test_gpu_speed.py", ""),
    "tests-examples": partial(tests, "test_gpu_examples.py", ""),
    "tests-two-gpus": partial(tests, "test_gpu_launches.py", "not deepspeed"),
    "tests-deepspeed": partial(tests, "test_gpu_launches.py", "deepspeed"),
    "tests-scaling": partial(tests, "test_gpu_scaling.py", ""),
    **{recipe: partial(recipe_in_each_mode, recipe) for recipe in RECIPES},
    "resume": partial(kill_and_resume, RECIPES, []),
    "resume-compiled": partial(kill_and_resume, ("lm", "image", "finetune"), ["--compile"]),
    **{f"race-{name}": partial(benchmark, f"race-{name}") for name in RACES},
    **{f"speed-{name}": partial(benchmark, name) for name in ("mlp", "gpt", "cifar", "lora", "precision")},
}
