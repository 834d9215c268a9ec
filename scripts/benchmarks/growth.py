"""What ten times the rows, columns, shards, steps or checkpoints cost, for a run, its resume and `trainer inspect`."""

import json
import os
import random
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import trainer
from benchmarks.measuring import Figures, isolated, print_table
from trainer.catalog import recipe_part
from trainer.cli.inspection import inspect_run
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.tabular.config import TabularConfig

_TINY: dict[str, Any] = {
    "steps": 4,
    "layers": 1,
    "width": 8,
    "context": 8,
    "batch_size": 2,
    "val_rows": 2,
    "optimizer": "adamw",
}


def _table(rows: int, columns: int) -> TabularConfig:
    draw = random.Random(0)
    lines = (",".join([f"{draw.random():.4f}" for _ in range(columns)] + [draw.choice("ab")]) for _ in range(rows))
    Path("table.csv").write_text("\n".join([",".join(f"c{n}" for n in range(columns)) + ",kind", *lines]))
    return TabularConfig(data="table.csv", label="kind", steps=4, width=8, batch_size=8, val_rows=8, eval_every=0)


def _text(shards: int = 1, rows: int = 40, **settings: Any) -> LMConfig:
    Path("shards").mkdir()
    for shard in range(shards):
        texts = (json.dumps({"text": f"{shard} times {row} is {shard * row}"}) + "\n" for row in range(rows))
        Path(f"shards/{shard:06d}.jsonl").write_text("".join(texts))
    return LMConfig(data="shards", **(_TINY | settings))


_SIZES: dict[str, tuple[int, Callable[[int], Any]]] = {
    "rows of a table": (20_000, lambda size: _table(size, 10)),
    "rows of text": (100_000, lambda size: _text(rows=size)),
    "columns": (1000, lambda size: _table(50, size)),
    "streamed shards": (500, lambda size: _text(shards=size, streaming=True)),
    "steps, each logged": (1000, lambda size: _text(steps=size, log_every=1, eval_every=0)),
    "checkpoints, all kept": (400, lambda size: _text(steps=size, save_every=1, keep=10**6)),
}


def _cost(name: str, size: int) -> Figures:
    os.environ["TRAINER_CACHE"] = "cache"
    trainer.train(recipe_part("lm", "task").build, LMConfig(out=Path("warm-up"), **_TINY))
    config = _SIZES[name][1](size)
    build, began = recipe_part(config._recipe, "task").build, time.perf_counter()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    trainer.train(build, config)
    trainer.train(build, replace(config, steps=config.steps + 1, allow_change=True))
    inspect_run(config.out)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"seconds": time.perf_counter() - began, "memory": memory / 1000}


def measure(_data: Path, _rounds: int) -> None:
    rows = []
    for name, (size, _) in _SIZES.items():
        small, large = (isolated(partial(_cost, name, own)) for own in (size, 10 * size))
        seconds = f"{small['seconds']:.1f} to {large['seconds']:.1f}", f"{large['seconds'] / small['seconds']:.1f}"
        rows.append([f"{size:,} to {10 * size:,} {name}", *seconds, f"{small['memory']:.0f} to {large['memory']:.0f}"])
    print_table(["", "seconds", "ratio", "MB added"], rows)
