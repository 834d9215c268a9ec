"""Hands each figure to every place that shows it. Only the main process has one."""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from PIL.Image import Image

from trainer.config import Config, settings
from trainer.errors import InputError
from trainer.report import metrics
from trainer.report.console import Console
from trainer.report.tensorboard import TensorBoard
from trainer.report.trackers import Trackers


def loggable(tag: str, value: Any) -> Any:
    """Every process calls this, since under FSDP each holds only its part of a figure such as a gradient's norm."""
    if isinstance(value, int | str | Image):
        return value
    try:
        return float(value.full_tensor() if hasattr(value, "full_tensor") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot log {tag!r}: {error}. Give one number, a text or a PIL image") from error


class Reporter:
    def __init__(self, config: Config, step: int, evaluation_owed: bool) -> None:
        self._folder = folder = Path(config.out)
        records = metrics.rewind(folder, step, evaluation_owed)
        with ExitStack() as stack:
            # An owed evaluation may have been logged by an attempt that was then killed, so its step is purged too.
            purge_from = step + (not evaluation_owed)
            self._tensorboard = stack.enter_context(closing(TensorBoard(folder / "tensorboard", purge_from)))
            for record in records:
                if record["step"] >= purge_from:
                    self._tensorboard.log(
                        step, {k: math.nan if v is None else v for k, v in record.items() if k != "step"}
                    )
            self._tensorboard.log(step, {"config": json.dumps(settings(config), indent=1, ensure_ascii=False)})
            self._trackers = stack.enter_context(closing(Trackers(config.trackers, folder, settings(config))))
            self.console = stack.enter_context(closing(Console(step, config.steps or 0)))
            self.close = stack.pop_all().close

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Numbers go everywhere; texts and images to TensorBoard."""
        numbers = {tag: value for tag, value in values.items() if isinstance(value, int | float)}
        if numbers:
            metrics.append(self._folder, {"step": step} | numbers)
            self._trackers.log(step, numbers)
            self.console.log(step, numbers)
        self._tensorboard.log(step, values)
