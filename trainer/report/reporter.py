"""Hands each figure to every place that shows it. Only the main process has one."""

import io
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from PIL.Image import open as open_image
from torch import Tensor

from trainer.config import Config, settings
from trainer.errors import InputError
from trainer.messages import warn
from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks
from trainer.report import metrics
from trainer.report.audio import Audio, as_audio
from trainer.report.console import Console
from trainer.report.histograms import Histogram, histograms_of
from trainer.report.tensorboard import TensorBoard, read_back
from trainer.report.trackers import Trackers


def one_by_one(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of a list of images, sounds or texts get numbered tags."""
    for tag, value in values.items():
        if audio := as_audio(value):
            yield tag, audio
        elif isinstance(value, list | tuple) and not any(isinstance(item, Number) for item in value):
            yield from one_by_one({f"{tag}/{number}": item for number, item in enumerate(value)})
        else:
            yield tag, value


def loggable(tag: str, value: Any) -> Any:
    """A number, a text, an image, a sound or a histogram. Every process calls this, since each may hold only a part."""
    if isinstance(value, int | str | Image | Audio | Histogram):
        return value
    if hasattr(value, "savefig"):  # matplotlib's, which need not be installed
        value.savefig(png := io.BytesIO(), format="png")
        if pyplot := sys.modules.get("matplotlib.pyplot"):  # which would keep every figure of the run alive
            pyplot.close(value)
        return open_image(png)
    try:
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        if isinstance(whole, Tensor | np.ndarray) and math.prod(whole.shape) != 1:
            tensor = torch.as_tensor(whole.copy() if isinstance(whole, np.ndarray) else whole).to_dense()
            return histograms_of({tag: Piece.of(tensor)}, Ranks(alone=True)).get(tag)
        return float(whole.item() if hasattr(whole, "item") else whole)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot log {tag!r}: {error}. Give a number, a text, a tensor, a PIL image, a matplotlib figure, or "
            "a sound as (samples, rate)"
        ) from error


class Reporter:
    def __init__(
        self, folder: Path, config: Config, step: int, lines: int | None, lines_before: int, evaluation_owed: bool
    ) -> None:
        """The checkpoint knew of so many `lines` of this step, if it says, and of `lines_before` it."""
        self._folder = folder
        records, forgot_of_this_step = metrics.rewind(folder, step, lines, evaluation_owed)
        self._lines = Counter(record["step"] for record in records if record["step"] == step)
        self.lines = len(records)
        if loss := metrics.loss_of_lines(folder, records, step, lines_before + (lines or 0)):
            warn(loss)
        with ExitStack() as stack:
            # TensorBoard forgets whole steps only, so what stays of this one is logged again.
            purge_from = step if forgot_of_this_step or evaluation_owed or step == 0 else step + 1
            drawn, media = read_back(folder / "tensorboard", step)
            lost = next((record["step"] for record in records if record["step"] not in drawn), purge_from)
            if lost < purge_from:
                purge_from = lost
                warn(f"{folder / 'tensorboard'} has lost step {lost}, so its curves are drawn again from there")
            self._tensorboard = stack.enter_context(closing(TensorBoard(folder / "tensorboard", purge_from)))
            if 0 < purge_from <= step:
                self._tensorboard.log_again(step, media)
            for record in records:
                if record["step"] >= purge_from:
                    self._tensorboard.log(record["step"], metrics.values_in(record))
            self._tensorboard.log(step, {"config": json.dumps(settings(config), indent=1, ensure_ascii=False)})
            self._tensorboard.log_settings(step, settings(config))
            self._trackers = Trackers(config.trackers, folder, settings(config), records, step)
            self.console = stack.enter_context(closing(Console(step, config.steps or 0)))
            self._open = stack.pop_all()

    def close(self, error: BaseException | None) -> None:
        with self._open:
            self._trackers.close(error)

    def draw(self, step: int, values: Mapping[str, float]) -> None:
        """In TensorBoard alone."""
        self._tensorboard.log(step, values)

    def lines_of(self, step: int) -> int:
        return self._lines[step]

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Numbers go everywhere; texts, images and histograms to TensorBoard."""
        numbers = {tag: value for tag, value in values.items() if isinstance(value, int | float)}
        if numbers:
            metrics.append(self._folder, {"step": step} | numbers)
            self._lines, self.lines = Counter({step: self._lines[step] + 1}), self.lines + 1
            self._trackers.log(step, numbers)
            self.console.log(step, numbers)
        self._tensorboard.log(step, {tag: value for tag, value in values.items() if value is not None})
