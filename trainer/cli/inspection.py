"""`trainer inspect`: what state runs are in. It changes nothing, and does not import torch."""

import math
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import STATE, find_damage, folder_name, list_checkpoints
from trainer.cli.output import print_table, shown
from trainer.config import flag
from trainer.credentials import command_without_credentials, hide_credentials
from trainer.errors import InputError
from trainer.formats.checkpoints import upgrade_state
from trainer.messages import say
from trainer.report.metrics import Record, best_record, latest, loss_of_lines, monitored, read_metrics, validation_sets
from trainer.run.folder import RunFolder
from trainer.storage.disk import read_json
from trainer.storage.locations import Location


def inspect_run(path: Path) -> dict[str, Any]:
    given = RunFolder(path)
    folder = given.where_it_counts()
    if (record := folder.record()) is None:
        raise InputError(f"{folder.path} is not a run folder: it has no config.json of this trainer")
    command = shlex.join(command_without_credentials(shlex.split(record["launch"]["command"])))
    record = hide_credentials(record | {"launch": record["launch"] | {"command": command}})
    settings, lines = record["settings"], max(read_metrics(given.path), read_metrics(folder.path), key=len)
    damage = {step: find_damage(kept) for step, kept in list_checkpoints(folder.checkpoints).items() if kept.exists()}
    sound = [step for step, flaw in damage.items() if flaw is None]
    model_damage = folder.model_damage()
    if record.get("is_finished") or (folder.is_finished(settings["steps"], settings["patience"]) and not model_damage):
        state = "finished"
    elif folder.is_in_use():
        state = "running"
    elif folder.has_progress() and not sound:
        state = "no sound checkpoint"
    else:
        state = "stopped" if folder.stopped_mark.exists() else "interrupted"
    best, launch = best_record(lines, record), record["launch"]
    return {
        "run": str(given.path),
        "recipe": record["recipe"],
        "state": state,
        "step": max([line["step"] for line in lines] + sound, default=0),
        "steps": settings["steps"],
        "launch": launch,
        "last": {tag: value if math.isfinite(value) else None for tag, value in latest(lines).items()},
        "best": best,
        "checkpoints": [{"step": step, "damage": flaw} for step, flaw in damage.items()],
        "damage": _damage(folder, model_damage, lines, max(sound, default=None)),
        "set_aside": sorted(kept.name for kept in folder.checkpoints.glob("damaged-*")),
        "changes": record["changes"],
        "settings": settings,
        "resume": _resume_command(given.path, record) if state in ("stopped", "interrupted") else None,
    }


def _damage(folder: RunFolder, in_the_model: str | None, lines: list[Record], newest: int | None) -> list[str]:
    """To anything but the checkpoints."""
    found = [f"model/ is damaged: {in_the_model}"] if in_the_model else []
    if in_the_assets := folder.assets_damage():
        found.append(f"assets/ is damaged: {in_the_assets}")
    found = [f"{text}. The run's command writes it anew" for text in found]
    with suppress(FileNotFoundError):  # a running job has pruned it
        if newest is not None:
            expected = upgrade_state(read_json(folder.checkpoints / folder_name(newest) / STATE))["lines_before"]
            found += filter(None, [loss_of_lines(folder.path, lines, newest - 1, expected)])
    return found


def _resume_command(path: Location, record: dict[str, Any]) -> str:
    launch = record["launch"]
    began_in = Path(launch["directory"]) / record["settings"]["out"]
    moved = isinstance(path, Path) and began_in.resolve() != path.resolve() and "is_finished" not in record
    words = shlex.split(launch["command"]) + (["--out", str(path.resolve())] if moved else [])
    return f"cd {shlex.quote(launch['directory'])} && {shlex.join(words)}"


def print_runs(reports: list[dict[str, Any]]) -> None:
    columns = [_column(report) for report in reports]
    names = dict.fromkeys(name for report in reports for name in report["settings"] if name != "out")
    for name in names:
        if len({repr(report["settings"][name]) for report in reports if name in report["settings"]}) > 1:
            for column, report in zip(columns, reports, strict=True):
                column[flag(name)] = str(report["settings"].get(name, "-"))
    labels = dict.fromkeys(label for column in columns for label in column)
    print_table([[label, *(column.get(label, "-") for column in columns)] for label in labels])
    for report in reports:
        notes = [f"checkpoint {c['step']} is damaged: {c['damage']}" for c in report["checkpoints"] if c["damage"]]
        notes += report["damage"]
        notes += [f"{name} was set aside" for name in report["set_aside"]]
        notes += ["at step {step}, {setting} changed from {from} to {to}".format_map(c) for c in report["changes"]]
        notes += [f"to resume: {report['resume']}"] if report["resume"] else []
        for note in notes:
            say(f"{report['run']}: {note}")


def _column(report: dict[str, Any]) -> dict[str, str]:
    best, tag = report["best"], monitored(report["settings"]["monitor"], validation_sets(report["last"]))[0]
    verified = (f"{c['step']} {'damaged' if c['damage'] else 'sound'}" for c in report["checkpoints"])
    step, steps = report["step"], report["steps"]
    headline = ("perf/examples_per_second", "perf/tokens_per_second")
    return {
        "run": report["run"],
        "state": report["state"],
        "progress": f"{step}/{steps} ({step / steps:.0%})" if steps else f"{step} steps",
        "launch": "{device} × {processes}, {strategy}, {precision}".format_map(report["launch"]),
        "checkpoints": ", ".join(verified) or "none",
        "best": f"{tag} {shown(best[tag])} at step {best['step']}" if best else "-",
    } | {name: shown(value) for name, value in report["last"].items() if name[:5] != "perf/" or name in headline}
