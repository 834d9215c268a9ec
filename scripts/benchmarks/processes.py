"""Times of whole processes, imports included."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.measuring import Figures, interleaved, print_ratios, spread
from benchmarks.peers import PEERS
from trainer.report.metrics import latest, read_metrics

SCRIPTS = Path(__file__).resolve().parent.parent


def _timed(*words: str | Path) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        env, began = os.environ | {"PYTHONPATH": str(SCRIPTS)}, time.perf_counter()
        done = subprocess.run([sys.executable, *words], cwd=scratch, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        loss = latest(read_metrics(Path(scratch, "runs", "lm"))).get("val/loss")
        return {"seconds": seconds, "loss": loss or (float(done.stdout) if "2,000 steps" in words else 0)}


def start(data: Path, rounds: int) -> None:
    contenders = {name: partial(_timed, "-m", "benchmarks.whole_runs", name, data) for name in ("ours", *PEERS)}
    contenders["ours"]()  # fills the token cache
    print_ratios(interleaved(contenders, rounds), "seconds", "seconds to the end of the first step", 2)


def time_to_loss(data: Path, rounds: int) -> None:
    settings = SCRIPTS / "configs" / "shakespeare-fast.toml"
    contenders = {
        "ours": partial(
            _timed, SCRIPTS / "train.py", "lm", "--config", settings, "--data", data / "tinyshakespeare.txt"
        ),
        "plain loop": partial(_timed, "-m", "benchmarks.whole_runs", "2,000 steps", data),
    }
    results = interleaved(contenders, rounds)
    print_ratios(results, "seconds", "seconds", 1)
    print("\nvalidation loss: " + "; ".join(f"{name} {spread(own, 'loss', 3)}" for name, own in results.items()))
