"""metrics.jsonl: one object a line, and each (step, tag) once."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trainer.report.directions import direction_of
from trainer.storage import disk
from trainer.storage.locations import Location

METRICS = "metrics.jsonl"
Record = dict[str, Any]


def read_metrics(folder: Location) -> list[Record]:
    """The whole lines. A kill or a full disk can leave half of one."""
    if not (folder / METRICS).exists():
        return []
    records = []
    for line in (folder / METRICS).read_bytes().splitlines():
        try:
            record = json.loads(line.rpartition(b"\0")[2])
        except (ValueError, RecursionError):
            continue
        is_sound = isinstance(record, dict) and all(isinstance(value, int | float | None) for value in record.values())
        if is_sound and isinstance(record.get("step"), int):
            records.append(record)
    return records


def values_in(record: Record) -> dict[str, float]:
    return {tag: math.nan if value is None else value for tag, value in record.items() if tag != "step"}


def loss_of_lines(folder: Location, records: list[Record], step: int, expected: int) -> str | None:
    """`expected` lines were there when the checkpoint of this step was taken."""
    if (lost := expected - sum(record["step"] <= step for record in records)) <= 0:
        return None
    return (
        f"{folder / METRICS} has lost {lost:,} of its {expected:,} lines up to step {step}. Training does not depend "
        "on them, and TensorBoard's files have the same points. To have them here, put back a copy while no job runs"
    )


def latest(records: list[Record], step: int | None = None) -> dict[str, float]:
    """The last value of each tag, up to `step`, but for those of a validation set that has since left the run."""
    wanted = [record for record in records if step is None or record["step"] <= step]
    values = {tag: value for record in wanted for tag, value in values_in(record).items()}
    gone = tuple(f"val/{name}/" for name in set(validation_sets(values)) - set(_last_sets(wanted)))
    return {tag: value for tag, value in values.items() if not tag.startswith(gone)}


def _last_sets(records: list[Record]) -> list[str]:
    return next(filter(None, map(validation_sets, reversed(records))), [])


def validation_tag(set_name: str, metric: str) -> str:
    return f"val/{set_name}/{metric}" if set_name else f"val/{metric}"


def validation_sets(tags: Iterable[str]) -> list[str]:
    """The names of the sets that these tags report on. A task's only set has the empty name."""
    found = (re.fullmatch(r"val/(?:([^/]+)/)?count", tag) for tag in tags)
    return list(dict.fromkeys(match[1] or "" for match in found if match))


def monitored(monitor: str, sets: Sequence[str]) -> tuple[str, int]:
    """The tag that --monitor names, and the sign that makes lower better. A name alone is the first set's."""
    name = monitor.rpartition(":")[2].removeprefix("val/")
    set_name, _, metric = name.partition("/")
    if not metric or set_name not in sets:
        set_name, metric = sets[0] if sets else "", name
    return validation_tag(set_name, metric), 1 if direction_of(monitor) == "min" else -1


def best_record(records: list[Record], run: dict[str, Any]) -> Record | None:
    """`run` is its config.json. Figures from before an edit of the task do not count."""
    tag, sign = monitored(run["settings"]["monitor"], _last_sets(records))
    edited_at = max((change["step"] for change in run["changes"] if change.get("is_an_edit")), default=-1)
    records = [record for record in records if record["step"] > edited_at]
    return min((r for r in records if r.get(tag) is not None), key=lambda record: sign * record[tag], default=None)


def rewind(folder: Path, step: int, lines: int | None, evaluation_owed: bool) -> tuple[list[Record], bool]:
    """Forget what was logged after the checkpoint, since it will be logged again.

    Returns what stays, and whether a line of the checkpoint's own step went.
    """
    records = read_metrics(folder)
    own = [record for record in records if record["step"] == step]
    kept = [line for line in own if not (evaluation_owed and validation_sets(line))] if lines is None else own[:lines]
    records = [record for record in records if record["step"] < step] + kept
    write_all(folder, records)
    return records, len(kept) < len(own)


def write_all(folder: Path, records: list[Record]) -> None:
    disk.write_text(folder / METRICS, "".join(map(_line, records)))


def append(folder: Path, record: Record) -> None:
    with (folder / METRICS).open("a", encoding="utf-8") as file:
        file.write(_line(record))


def _line(record: Record) -> str:
    """JSON has no NaN, so a value that is not finite is written as null."""
    return json.dumps({tag: v if v is None or math.isfinite(v) else None for tag, v in record.items()}) + "\n"
