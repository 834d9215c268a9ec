"""Weights & Biases and MLflow, through Accelerate's trackers. A resumed run continues the same tracked run.

A tracker that fails costs no step: the run warns and goes on without it, and the next start sends what it lacks.
"""

import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import MLflowTracker, WandBTracker

from trainer.errors import Stopped, require
from trainer.messages import say, warn
from trainer.process import progress
from trainer.process.host import until_the_end
from trainer.report.metrics import Record, values_in
from trainer.scoped import environment_defaults
from trainer.storage import disk

Json = dict[str, Any]
TRACKERS = "trackers.json"
_PROJECT, _EVERY_TAG = "accelerate-trainer", ""
# MLflow's own would hold up the run for a quarter of an hour.
_MLFLOW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


def require_trackers(names: tuple[str, ...]) -> None:
    for name in names:
        require(name, name, f"--trackers {name}")


class Trackers:
    def __init__(self, names: tuple[str, ...], folder: Path, settings: Json, records: list[Record], step: int) -> None:
        """`records` were logged before this start, which goes on from `step`."""
        self._folder, self._ids = folder.resolve(), _read_ids(folder / TRACKERS) if names else {}
        self._open: dict[str, Any] = {}
        # What a tracker already has. A resume repeats those steps exactly, so they are not sent twice.
        self._last_steps: dict[str, dict[str, int]] = {}
        self._failed: dict[str, Any] = {}
        self._mlflow_names: dict[str, str] = {}
        for name in names:
            with self._trying(name, "at the start"):
                start = {"wandb": self._start_wandb, "mlflow": self._start_mlflow}[name]
                knows_its_points, changes = start(settings), disk.read_json(folder / "config.json")["changes"]
                if self._has_abandoned_points(name, changes, step):
                    say(f"{name} has points from before this change and cannot drop them, so it gets a new run")
                    self._end(name, self._open.pop(name), "KILLED")
                    del self._ids[name]
                    knows_its_points = start(settings)
                self._ids[f"changes known to {name}"] = list(map(_mark_of, changes))
                for record in records if knows_its_points else ():
                    self._send(name, record["step"], values_in(record))
            disk.write_json(folder / TRACKERS, self._ids)

    def _has_abandoned_points(self, name: str, changes: list[Json], step: int) -> bool:
        known = self._ids.get(f"changes known to {name}", [_mark_of(own) for own in changes if own["step"] < step])
        last = max(self._last_steps[name].values(), default=-1)
        return any(change["step"] < last for change in changes if _mark_of(change) not in known)

    @contextmanager
    def _trying(self, name: str, when: str) -> Iterator[None]:
        try:
            with progress.waiting_for(f"the tracker {name}"):
                yield
        except Exception as error:  # each library has errors of its own
            warn(f"{name} failed {when} and gets no more points; metrics.jsonl has them all: {error}")
            if name in self._open:
                self._failed[name] = self._open.pop(name)

    def _start_wandb(self, settings: Json) -> bool:
        run_id = self._ids.setdefault("wandb", uuid.uuid4().hex[:12])
        project, name = os.environ.get("WANDB_PROJECT", _PROJECT), os.environ.get("WANDB_NAME", self._folder.name)
        tracker = WandBTracker(project, id=run_id, resume="allow", name=name, dir=self._folder)
        tracker.start()
        self._open["wandb"] = tracker
        tracker.store_init_configuration(settings)
        self._last_steps["wandb"] = {_EVERY_TAG: tracker.run.step - 1 if tracker.run.resumed else -1}
        return not tracker.run.offline

    def _start_mlflow(self, settings: Json) -> bool:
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
        self._last_steps["mlflow"] = {
            tag: max(point.step for point in client.get_metric_history(run_id, tag)) for tag in tags
        }
        return True

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name in list(self._open):
            with self._trying(name, f"at step {step}"):
                self._send(name, step, values)

    def _send(self, name: str, step: int, values: Mapping[str, float]) -> None:
        last = self._last_steps[name]
        named = {self._mlflow_name(tag) if name == "mlflow" else tag: value for tag, value in values.items()}
        if new := {tag: value for tag, value in named.items() if step > last.get(tag, last.get(_EVERY_TAG, -1))}:
            self._open[name].log(new, step=step)
            progress.made()

    def _mlflow_name(self, tag: str) -> str:
        """It takes letters, digits, spaces and `_-./`, in a name that is also a sound relative path."""
        if tag not in self._mlflow_names:
            parts = re.sub(r"[^\w\-. /]", "_", tag.replace("@", "_at_"))[:240].split("/")
            name = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
            is_taken = name in self._mlflow_names.values()
            self._mlflow_names[tag] = f"{name}_{zlib.crc32(tag.encode()):x}" if is_taken else name
        return self._mlflow_names[tag]

    def close(self, error: BaseException | None) -> None:
        """Also one that has failed, which would else mark the run as finished when Python ends."""
        is_stop = isinstance(error, Stopped | KeyboardInterrupt)
        status = "FINISHED" if error is None else "KILLED" if is_stop else "FAILED"
        for name, tracker in (self._open | self._failed).items():
            with self._trying(name, "at the end"):
                self._end(name, tracker, status)

    @staticmethod
    def _end(name: str, tracker: Any, status: str) -> None:
        if name == "wandb":
            tracker.run.finish(exit_code=int(status == "FAILED"))
        else:
            require("mlflow", "mlflow", "--trackers mlflow").end_run(status)


def _mark_of(change: Json) -> int:
    return zlib.crc32(json.dumps(change, sort_keys=True).encode())


def _read_ids(path: Path) -> Json:
    try:
        return dict(disk.read_json(path)) if path.exists() else {}
    except (ValueError, TypeError):
        warn(f"{path} is damaged, so each tracker begins a new run")
        return {}
