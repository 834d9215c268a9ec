"""--find-lr: the loss under a rate that rises from step to step. It drives the real loop, in a temporary folder."""

import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from trainer.config import Config
from trainer.errors import TrainerError
from trainer.messages import quiet, say
from trainer.report.metrics import read_metrics
from trainer.task import Build, Loop
from trainer.training.own_schedule import following_rates

_LOWEST, _HIGHEST, _STEPS = 1e-7, 10.0, 120
_SMOOTHED_STEPS, _ROWS, _COLUMNS = 9, 12, 60


class _Done(BaseException):
    """Ends the loop. It is no Exception, so that a user's loop does not catch it."""


def rate_at(step: int) -> float:
    return float(_LOWEST * (_HIGHEST / _LOWEST) ** (step / _STEPS))


def find_rate(build: Build, config: Config, loop: Loop) -> None:
    say(f"trying rates from {_LOWEST:g} up, for {_STEPS} steps at most")
    losses = _smoothed(_losses(build, config, loop))
    if len(losses) < _SMOOTHED_STEPS:
        raise TrainerError("the loss is not finite even at the lowest rates. --check looks for the cause")
    lowest = int(losses.argmin())
    top = losses[0] + (losses[0] - losses[lowest]) or losses.max()
    heights = np.minimum((losses - losses[lowest]) / ((top - losses[lowest]) or 1), 1)
    # At the lowest loss the rate is on the edge of diverging, and a long run needs a margin.
    suggested = float(f"{rate_at(lowest) / 10:.0e}")
    say(_as_text(heights, losses[lowest], top))
    picture = Path(f"{Path(config.out).resolve()}-lr.png")
    picture.parent.mkdir(parents=True, exist_ok=True)
    _as_picture(heights, losses[lowest], top, suggested).save(picture)
    say(f"the curve is in {picture}")
    noise = losses[: len(losses) // 4].std()
    if losses[: len(losses) // 4].mean() - losses[lowest] <= 4 * noise:
        say("the loss falls no further than its noise, so no rate stands out. Try a larger --batch-size, or --check")
    else:
        say(f"the loss is lowest, {losses[lowest]:.4g}, at {rate_at(lowest):.1e}. A tenth of that: --lr {suggested:g}")


def _losses(build: Build, config: Config, loop: Loop) -> list[float]:
    losses: list[float] = []

    def rate(step: int) -> float:
        losses[:] = [line["train/loss"] for line in read_metrics(Path(out)) if line.get("train/loss") is not None]
        smooth = _smoothed(losses)
        has_diverged = step > _SMOOTHED_STEPS and smooth[-2:].min() > smooth[0] + max(abs(smooth[0]), 1e-3)
        if len(losses) < step or step > _STEPS or has_diverged:
            raise _Done
        return rate_at(step)

    endless: Any = {"steps": 10**9, "epochs": None, "log_every": 1, "eval_every": 0, "save_every": 0, "save_minutes": 0}
    with tempfile.TemporaryDirectory() as out, following_rates(rate), quiet(), suppress(_Done):
        own = replace(config._kept_in(Path(out)), trackers=(), time_limit=None, max_bad_steps=2, **endless)
        loop(build, replace(own, compile=bool(config.compile)))
    return losses


def _smoothed(losses: list[float]) -> np.ndarray:
    """A median, which a spike does not spread to the rates below it."""
    reach = _SMOOTHED_STEPS // 2
    return np.array([np.median(losses[max(at - reach, 0) : at + reach + 1]) for at in range(len(losses))])


def _decades(steps: int) -> list[tuple[float, str]]:
    """Each power of ten, with its share of the way."""
    powers = range(round(math.log10(_LOWEST)), math.floor(math.log10(rate_at(steps - 1))) + 1)
    return [(_share_of(10.0**power, steps), f"1e{power}") for power in powers]


def _share_of(rate: float, steps: int) -> float:
    return math.log(rate / _LOWEST) / math.log(rate_at(steps - 1) / _LOWEST)


def _as_text(heights: np.ndarray, low: float, high: float) -> str:
    columns = np.interp(np.linspace(0, len(heights) - 1, _COLUMNS), np.arange(len(heights)), heights)
    rows, labels = np.round(columns * (_ROWS - 1)), {_ROWS - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    lines = [f"{labels.get(row, ''):>9} |" + "".join(" *"[int(at == row)] for at in rows) for row in range(_ROWS)]
    axis = ""
    for share, name in _decades(len(heights)):
        axis = axis.ljust(round(share * (_COLUMNS - 1))) + name + " "
    return "\n".join(line.rstrip() for line in [*reversed(lines), f"{'':>9} +{'-' * _COLUMNS}", f"{'rate':>9}  {axis}"])


def _as_picture(heights: np.ndarray, low: float, high: float, suggested: float) -> Image.Image:
    picture, (left, top, right, bottom) = Image.new("RGB", (720, 400), "white"), (70, 20, 700, 360)
    draw = ImageDraw.Draw(picture)
    for share, name in _decades(len(heights)):
        draw.line([(x := left + share * (right - left), top), (x, bottom)], "gainsboro")
        draw.text((x, bottom + 8), name, "black", anchor="mt")
    for y, text in ((top, f"{high:.4g}"), ((top + bottom) / 2, "loss"), (bottom, f"{low:.4g}")):
        draw.text((left - 8, y), text, "black", anchor="rm")
    draw.text(((left + right) / 2, bottom + 24), "learning rate", "black", anchor="mt")
    draw.line([(x := left + max(_share_of(suggested, len(heights)), 0) * (right - left), top), (x, bottom)], "crimson")
    points = zip(
        np.linspace(left, right, len(heights)).tolist(), (bottom - heights * (bottom - top)).tolist(), strict=True
    )
    draw.line(list(points), "steelblue", 2)
    return picture
