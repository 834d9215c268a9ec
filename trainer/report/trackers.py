"""Weights & Biases and MLflow, through Accelerate's trackers. A resumed run continues the same tracked run."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import MLflowTracker, WandBTracker

from trainer.checkpoint import disk
from trainer.errors import require
from trainer.messages import warn

TRACKERS = "trackers.json"
_PROJECT = "accelerate-trainer"


def require_trackers(names: tuple[str, ...]) -> None:
    for name in names:
        require(name, name, f"--trackers {name}")


class Trackers:
    def __init__(self, names: tuple[str, ...], folder: Path, settings: dict[str, Any]) -> None:
        self._folder = folder.resolve()
        self._ids: dict[str, str] = disk.read_json(folder / TRACKERS) if (folder / TRACKERS).exists() else {}
        self._open: dict[str, Any] = {}
        # What a tracker already has. A resume repeats those steps exactly, so they are not sent twice.
        self._sent: dict[str, Any] = {}
        for name in names:
            {"wandb": self._start_wandb, "mlflow": self._start_mlflow}[name](settings)
            disk.write_json(folder / TRACKERS, self._ids)

    def _start_wandb(self, settings: dict[str, Any]) -> None:
        run_id = self._ids.setdefault("wandb", uuid.uuid4().hex[:12])
        project, name = os.environ.get("WANDB_PROJECT", _PROJECT), os.environ.get("WANDB_NAME", self._folder.name)
        tracker = self._open["wandb"] = WandBTracker(project, id=run_id, resume="allow", name=name, dir=self._folder)
        tracker.start()
        tracker.store_init_configuration(settings)
        first_new = tracker.run.step if tracker.run.resumed else 0
        self._sent["wandb"] = lambda tag, step: step < first_new

    def _start_mlflow(self, settings: dict[str, Any]) -> None:
        import mlflow

        known = self._ids.get("mlflow")
        tracker = self._open["mlflow"] = MLflowTracker(_PROJECT, run_id=known, run_name=self._folder.name)
        tracker.start()
        run_id = self._ids["mlflow"] = tracker.active_run.info.run_id
        if known is None:  # MLflow refuses to change a parameter
            tracker.store_init_configuration(settings)
        client = mlflow.MlflowClient()
        tags = client.get_run(run_id).data.metrics
        last = {tag: max(point.step for point in client.get_metric_history(run_id, tag)) for tag in tags}
        self._sent["mlflow"] = lambda tag, step: step <= last.get(tag, -1)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                if new := {tag: value for tag, value in values.items() if not self._sent[name](tag, step)}:
                    tracker.log(new, step=step)
            except Exception as error:
                warn(f"{name} failed at step {step} and gets no more points; metrics.jsonl has them all: {error}")
                del self._open[name]

    def close(self) -> None:
        for tracker in self._open.values():
            tracker.finish()
