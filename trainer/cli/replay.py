"""--replay: the examples that a step saw, found without training and without touching the run."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from trainer.checkpoint.manifest import STATE, find_damage, list_checkpoints
from trainer.checkpoint.reader import Checkpoint
from trainer.config import Config
from trainer.data.examples import Job, make_examples
from trainer.data.indexed import Rows
from trainer.data.mixture import Mixture
from trainer.data.orders import training_jobs
from trainer.data.records import Tally
from trainer.errors import InputError
from trainer.formats.records import rules_of
from trainer.formats.streams import stream_reader
from trainer.messages import say
from trainer.process.host import restoring, until_the_end
from trainer.report.console import figures
from trainer.report.metrics import read_metrics
from trainer.rules import following
from trainer.run.changes import allowed_changes
from trainer.run.folder import RunFolder
from trainer.seeding import borrowed_globals
from trainer.sources.rows import WHERE
from trainer.storage import disk
from trainer.task import Build
from trainer.training.setup import Setup, set_up


@restoring()
def replay(build: Build, config: Config, step: int) -> None:
    folder = RunFolder(config.checkpoints or config.out).where_it_counts()
    until_the_end(following(rules_of(folder.begun())))
    config = replace(folder.with_its_warmup(config), micro_batch_size=None, grad_accum=None)
    setup = set_up(build, config, folder.earlier(config.init_from), as_stream=stream_reader(folder.begun()))
    allowed_changes(folder, setup.config, setup.fingerprints())  # with other settings it would show other examples
    if not 1 <= step <= (setup.config.steps or 0):
        raise InputError(f"--replay {step} is outside the run, whose steps are 1 to {setup.config.steps}")
    if setup.config.batch_tokens:
        job, _ = next(islice(training_jobs(setup.task, setup.train, setup.config, None), step - 1, None))
    else:
        _refuse_uneven_steps(setup.config.batch_size, folder)
        job = _job_of(step, setup, folder)
    first, size, skipped = job.first, len(job.items), Tally(setup.config.skip_bad_rows, quiet=True)
    with borrowed_globals():
        examples = make_examples(setup.task, setup.train, setup.config, training=True).examples(job, skipped)

    logged = next((line for line in read_metrics(folder.path) if line["step"] >= step and "train/loss" in line), None)
    say(f"step {step} saw examples {first:,} to {first + size - 1:,} of the run")
    if logged:
        means = {tag: value for tag, value in logged.items() if value is not None}
        say(f"logged at step {logged['step']}: {figures(means, 'train/')}")
    for number, (item, example) in enumerate(zip(job.items, examples, strict=True)):
        say(f"\n[{number}]{_origin(setup.train, item)}\n{(setup.task.show or describe)(example)}")
    for cause in skipped.causes:
        say(f"\nreplaced by another example: {cause}")
    if all(pictures := [_picture(example) for example in examples]):
        say(f"\nthe images, as the model saw them, are in {_contact_sheet(pictures, step)}")


def _refuse_uneven_steps(batch_size: int, folder: RunFolder) -> None:
    for step, path in list(list_checkpoints(folder.checkpoints).items())[-1:]:
        drawn = None if find_damage(path) else disk.read_json(path / STATE)["parts"]["data"]["position"]["examples"]
        if drawn not in (None, _place_of(step + 1, batch_size, folder)[0]):
            raise InputError(
                f"this run's loop drew {drawn:,} examples in {step} steps, and --replay can follow only one batch a "
                "step. Log the examples from the loop"
            )


def _place_of(step: int, batch_size: int, folder: RunFolder) -> tuple[int, int]:
    """Examples before the step, and in it. The batch size may have been changed along the way."""
    changes = [c for c in (folder.record() or {}).get("changes", []) if c["setting"] == "--batch-size"]
    size, done, examples = changes[0]["from"] if changes else batch_size, 0, 0
    for change in changes:
        if change["step"] < step:
            size, done, examples = change["to"], change["step"], examples + (change["step"] - done) * size
    return examples + (step - 1 - done) * size, size


def _job_of(step: int, setup: Setup, folder: RunFolder) -> Job:
    """A stream or a mixture is followed from the last checkpoint before the step, with each step's own settings."""
    done = step - 1
    position: Any = {"examples": _place_of(step, setup.config.batch_size, folder)[0]}
    if not isinstance(setup.train, Rows):
        kept = reversed(list_checkpoints(folder.checkpoints).items())
        done, path = next(((at, path) for at, path in kept if at < step and not find_damage(path)), (0, None))
        checkpoint = path and Checkpoint(path)
        position = checkpoint and checkpoint.decode(checkpoint.state["parts"]["data"]["position"])
    changes = (folder.record() or {}).get("changes", [])
    for end in sorted({change["step"] for change in changes if done < change["step"] < step} | {step}):
        data, later = setup.train, (c["from"] for c in changes if c["setting"] == "the mixture" and c["step"] >= end)
        if isinstance(data, Mixture):
            data = replace(data, shares=next(later, data.shares))
            if gone := [name for name, share in data.shares.items() if share and name not in data.sources]:
                raise InputError(f"step {end} drew from {gone[0]!r}. Put that source back, with a weight of 0")
        config = replace(setup.config, batch_size=_place_of(end, setup.config.batch_size, folder)[1])
        job, position = next(islice(training_jobs(setup.task, data, config, position), end - done - 1, None))
        done = end
    return job


def _origin(data: Any, item: Any) -> str:
    if isinstance(data, Mixture):
        return f" {item.source}{_origin(data.sources[item.source], item.item)}"
    indexed = isinstance(data, Rows)
    row = item if not indexed else None if data.may_draw else data.row(int(item))
    where = row.get(WHERE) if isinstance(row, dict) else None
    return (f" row {item}" if indexed else "") + (f" ({where})" if where else "")


def describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return "\n".join(f"{key}: {describe(item)}" for key, item in value.items() if key != WHERE)
    if isinstance(value, tuple):
        return " | ".join(map(describe, value))
    if isinstance(value, Image.Image):
        return f"image {value.width}×{value.height} {value.mode}"
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if value.size <= 64:
            return np.array2string(value, precision=4, max_line_width=120)
        return f"{value.dtype}{list(value.shape)} from {value.min():.4g} to {value.max():.4g}, mean {value.mean():.4g}"
    text = str(value)
    return text if len(text) <= 2000 else f"{text[:2000]}… ({len(text):,} characters)"


def _picture(value: Any) -> Image.Image | None:
    """The first thing in an example that has the shape of an image."""
    if isinstance(value, Mapping | tuple):
        return next(filter(None, map(_picture, value.values() if isinstance(value, Mapping) else value)), None)
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    if not isinstance(value, Tensor | np.ndarray) or value.ndim != 3:
        return None
    pixels = value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value
    pixels = pixels.transpose(1, 2, 0) if pixels.shape[0] in (1, 3) else pixels
    if pixels.shape[2] not in (1, 3):
        return None
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64))
        pixels = ((pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)).astype(np.uint8)
    return Image.fromarray(pixels.repeat(3 // pixels.shape[2], 2))


def _contact_sheet(pictures: list[Any], step: int) -> Path:
    side, columns = 96, math.ceil(math.sqrt(len(pictures)))
    sheet = Image.new("RGB", (columns * side, math.ceil(len(pictures) / columns) * side))
    for number, picture in enumerate(pictures):
        corner = (number % columns * side, number // columns * side)
        sheet.paste(picture.resize((side - 2, side - 2)), corner)
        ImageDraw.Draw(sheet).text(corner, str(number), "yellow", stroke_width=1, stroke_fill="black")
    sheet.save(path := Path(tempfile.mkdtemp(prefix="trainer-replay-")) / f"step-{step}.png")
    return path
