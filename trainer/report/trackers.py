"""Weights & Biases and MLflow, through Accelerate's trackers. A resumed run continues the same tracked run.

A tracker that fails costs no step: the run warns and goes on without it, and the next start sends what it lacks.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import MLflowTracker, WandBTracker

from trainer.errors import Stopped, require
from trainer.messages import warn
from trainer.process import progress
from trainer.process.host import until_the_end
from trainer.report.metrics import Record, values_in
from trainer.scoped import environment_defaults
from trainer.storage import disk

TRACKERS = "trackers.json"
_PROJECT = "accelerate-trainer"
# MLflow's own would hold up the run for a quarter of an hour.
_MLFLOW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def require_trackers(names: tuple[str, ...]) -> None:
    for name in names:
        require(name, name, f"--trackers {name}")


class Trackers:
    def __init__(self, names: tuple[str, ...], folder: Path, settings: dict[str, Any], records: list[Record]) -> None:
        """`records` were logged before this start."""
        self._folder, self._ids = folder.resolve(), _read_ids(folder / TRACKERS) if names else {}
        self._open: dict[str, Any] = {}
        # What a tracker already has. A resume repeats those steps exactly, so they are not sent twice.
        self._sent: dict[str, Callable[[str, int], bool]] = {}
        self._failed: dict[str, Any] = {}
        for name in names:
            with self._trying(name, "at the start"):
                knows_its_points = {"wandb": self._start_wandb, "mlflow": self._start_mlflow}[name](settings)
                for record in records if knows_its_points else ():
                    self._send(name, record["step"], values_in(record))
            disk.write_json(folder / TRACKERS, self._ids)

    @contextmanager
    def _trying(self, name: str, when: str) -> Iterator[None]:
        try:
            with progress.waiting_for(f"the tracker {name}"):
                yield
        except Exception as error:  # each library has errors of its own
            warn(f"{name} failed {when} and gets no more points; metrics.jsonl has them all: {error}")
            if name in self._open:
                self._failed[name] = self._open.pop(name)

    def _start_wandb(self, settings: dict[str, Any]) -> bool:
        run_id = self._ids.setdefault("wandb", uuid.uuid4().hex[:12])
        project, name = os.environ.get("WANDB_PROJECT", _PROJECT), os.environ.get("WANDB_NAME", self._folder.name)
        tracker = WandBTracker(project, id=run_id, resume="allow", name=name, dir=self._folder)
        tracker.start()
        self._open["wandb"] = tracker
        tracker.store_init_configuration(settings)
        first_new = tracker.run.step if tracker.run.resumed else 0
        self._sent["wandb"] = lambda tag, step: step < first_new
        return not tracker.run.offline

    def _start_mlflow(self, settings: dict[str, Any]) -> bool:
        import mlflow

        until_the_end(environment_defaults(**_MLFLOW_RETRIES))
        known = self._ids.get("mlflow")
        tracker = MLflowTracker(_PROJECT, run_id=known, run_name=self._folder.name)
        tracker.start()
        self._open["mlflow"] = tracker
        run_id = self._ids["mlflow"] = tracker.active_run.info.run_id
        if known is None:  # MLflow refuses to change a parameter
            tracker.store_init_configuration(settings)
        client = mlflow.MlflowClient()
        tags = client.get_run(run_id).data.metrics
        last = {tag: max(point.step for point in client.get_metric_history(run_id, tag)) for tag in tags}
        self._sent["mlflow"] = lambda tag, step: step <= last.get(tag, -1)
        return True

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name in list(self._open):
            with self._trying(name, f"at step {step}"):
                self._send(name, step, values)

    def _send(self, name: str, step: int, values: Mapping[str, float]) -> None:
        if new := {tag: value for tag, value in values.items() if not self._sent[name](tag, step)}:
            self._open[name].log(new, step=step)
            progress.made()

    def close(self, error: BaseException | None) -> None:
        """Also one that has failed, which would else mark the run as finished when Python ends."""
        is_stop = isinstance(error, Stopped | KeyboardInterrupt)
        status = "FINISHED" if error is None else "KILLED" if is_stop else "FAILED"
        for name, tracker in (self._open | self._failed).items():
            with self._trying(name, "at the end"):
                if name == "wandb":
                    tracker.run.finish(exit_code=int(status == "FAILED"))
                else:
                    require("mlflow", "mlflow", "--trackers mlflow").end_run(status)


def _read_ids(path: Path) -> dict[str, str]:
    try:
        return dict(disk.read_json(path)) if path.exists() else {}
    except (ValueError, TypeError):
        warn(f"{path} is damaged, so each tracker begins a new run")
        return {}
