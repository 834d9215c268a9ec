"""metrics.jsonl: one object a line, and each (step, tag) once."""

import json
import math
from pathlib import Path
from typing import Any

from trainer.checkpoint import disk

METRICS = "metrics.jsonl"
Record = dict[str, Any]


def read_metrics(folder: Path) -> list[Record]:
    """The whole lines. A kill or a full disk can leave half of one."""
    if not (folder / METRICS).exists():
        return []
    records = []
    for line in (folder / METRICS).read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records


def latest(records: list[Record], step: int | None = None) -> dict[str, float]:
    """The last value of each tag, up to `step`."""
    wanted = (record for record in records if step is None or record["step"] <= step)
    pairs = (pair for record in wanted for pair in record.items())
    return {tag: math.nan if value is None else value for tag, value in pairs if tag != "step"}


def monitored(monitor: str) -> tuple[str, int]:
    """The tag that --monitor names, and the sign that makes lower better."""
    direction, _, name = monitor.rpartition(":")
    name = name.removeprefix("val/")
    return f"val/{name}", 1 if direction == "min" or (direction != "max" and name == "loss") else -1


def best_record(records: list[Record], monitor: str) -> Record | None:
    tag, sign = monitored(monitor)
    return min((r for r in records if r.get(tag) is not None), key=lambda record: sign * record[tag], default=None)


def rewind(folder: Path, step: int, evaluation_owed: bool) -> list[Record]:
    """Forget what was logged after the checkpoint, since it will be logged again. Returns what stays."""
    records = [record for record in read_metrics(folder) if record["step"] <= step]
    if evaluation_owed:
        records = [record for record in records if record["step"] < step or "val/count" not in record]
    disk.write_text(folder / METRICS, "".join(map(_line, records)))
    return records


def append(folder: Path, record: Record) -> None:
    with (folder / METRICS).open("a", encoding="utf-8") as file:
        file.write(_line(record))


def _line(record: Record) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    return json.dumps({tag: v if v is None or math.isfinite(v) else None for tag, v in record.items()}) + "\n"
