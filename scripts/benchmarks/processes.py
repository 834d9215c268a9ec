"""Times of whole processes, imports included."""

import itertools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import Figures, interleaved, print_ratios
from benchmarks.peers import PEERS
from benchmarks.tuned import KEEP_FREED_MEMORY
from trainer.report.metrics import latest, read_metrics

SCRIPTS = Path(__file__).resolve().parent.parent
_PACE = "perf/step_seconds"


def _timed(
    *words: Any, env: Mapping[str, str] | None = None, score: Callable[[str, Path], Figures] | None = None
) -> Figures:
    """`score` takes what the program printed, and its folder."""
    with tempfile.TemporaryDirectory() as scratch:
        command, began = [sys.executable, *map(str, words)], time.perf_counter()
        env = {**os.environ, **(env or {}), "PYTHONPATH": str(SCRIPTS)}
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        if score is None:
            return {"seconds": seconds}
        reached = score(done.stdout, Path(scratch))
        print(f"{reached['score']:.4f} in {seconds:.1f} s: {shlex.join(command[1:])}", file=sys.stderr, flush=True)
        return {"seconds": seconds} | reached


def _logged_score(_printed: str, folder: Path) -> Figures:
    logged = latest(records := read_metrics(folder / "run"))
    timed = [(0, 0.0), *((record["step"], record[_PACE]) for record in records if _PACE in record)]
    training = sum((step - before) * seconds for (before, _), (step, seconds) in itertools.pairwise(timed))
    return {"score": logged.get("val/accuracy", logged["val/loss"]), "training": training}


def recipe(*words: Any, env: Mapping[str, str] | None = None) -> Figures:
    """Its seconds, those of its steps alone, and its accuracy or else its loss in the one evaluation, at the end."""
    return _timed(SCRIPTS / "train.py", *words, "--out", "run", "--eval-every", 0, env=env, score=_logged_score)


def tuned_loop(kind: str, data: Path, steps: int, env: Mapping[str, str] | None = None) -> Figures:
    words = "-m", "benchmarks.whole_runs", f"tuned {kind}", data, steps
    return _timed(*words, env={**KEEP_FREED_MEMORY, **(env or {})}, score=lambda printed, _: {"score": float(printed)})


def start(data: Path, rounds: int) -> None:
    contenders = {name: partial(_timed, "-m", "benchmarks.whole_runs", name, data) for name in ("ours", *PEERS)}
    contenders["ours"]()  # fills the token cache
    print_ratios(interleaved(contenders, rounds), "seconds", "seconds to the end of the first step", 2)
