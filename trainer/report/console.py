"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from trainer.messages import say, speaks
from trainer.report.metrics import validation_sets, validation_tag


def short(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.1f}{letter}"
    return f"{number:.3g}"


def figures(values: Mapping[str, float], prefix: str) -> str:
    chosen = sorted((tag for tag in values if tag.startswith(prefix)), key=lambda tag: tag != f"{prefix}loss")
    texts = (f"{values[tag]:,}" if isinstance(values[tag], int) else f"{values[tag]:.4f}" for tag in chosen)
    return "  ".join(f"{tag.removeprefix(prefix)} {text}" for tag, text in zip(chosen, texts, strict=True))


class Console:
    def __init__(self, step: int, steps: int) -> None:
        self._steps = steps
        self._bar: Any = None
        if speaks() and sys.stdout.isatty():
            from rich import progress

            self._bar = progress.Progress(
                progress.MofNCompleteColumn(),
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.description}", markup=False),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                refresh_per_second=4,
            )
            self._bar.console.soft_wrap = True
            self._line = self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._line, completed=step)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name in validation_sets(values):
            say(f"step {step}  {f'validation {name}'.strip()}  {figures(values, validation_tag(name, ''))}")
        if "perf/step_seconds" not in values:
            return
        unit = "tokens" if "perf/tokens_per_second" in values else "examples"
        parts = [f"loss {values['train/loss']:.4f}" if "train/loss" in values else "no loss"]
        parts += [f"lr {values['train/lr']:.2e}"] if "train/lr" in values else []
        parts.append(f"{short(values[f'perf/{unit}_per_second'])} {unit}/s")
        if self._bar:
            self._bar.update(self._line, description="  ".join(parts))
        else:
            left = timedelta(seconds=round((self._steps - step) * values["perf/step_seconds"]))
            say(f"step {step}/{self._steps}  {'  '.join(parts)}  {left} left")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
