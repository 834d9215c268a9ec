"""Tells whether a folder of assets or a model still holds what was written. This module does not import torch."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainer.checkpoint.manifest import describe_file
from trainer.checkpoint.raw_tensor_file import DamagedFile, RawTensorFile
from trainer.formats.records import upgrade_summary
from trainer.messages import say
from trainer.storage.disk import read_json, unused_name
from trainer.storage.locations import Location

SUMMARY = "training.json"
Inventory = dict[str, Any]
_TEXTS = (".json", ".txt", ".jinja")
_NEEDED = ("recipe.json", "reference/adapter.safetensors")


class Flaw(NamedTuple):
    text: str
    is_damage: bool
    """Else it may be someone's edit."""


def inventory_of(folder: Path, with_weights: bool = True) -> Inventory:
    """Weights carry checksums of their own, which spares a large model a second reading."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {name: describe_file(path) if with_weights or not _is_weights(name) else {} for name, path in files.items()}


def _is_weights(name: str) -> bool:
    """Those that the trainer writes. A task's assets may have any name."""
    return (
        re.fullmatch(r"(.*/)?(adapter_model|(diffusion_pytorch_)?model(-\d+-of-\d+)?)\.safetensors", name) is not None
    )


def differences(folder: Location, inventory: Inventory) -> Iterator[Flaw]:
    for name, written in inventory.items():
        if not (folder / name).is_file():
            yield Flaw(f"{name} is missing", True)
        elif describe_file(folder / name) != written:
            yield Flaw(f"{name} is not what was written", _is_broken(folder / name))


def read_summary(model: Location) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        summary = read_json(model / SUMMARY)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    is_sound = isinstance(summary, dict) and {"format", "step"} <= summary.keys()
    return upgrade_summary(summary, model) if is_sound else None


def model_flaws(model: Location, reads_the_weights: bool, rank: int = 0, ranks: int = 1) -> Iterator[Flaw]:
    """Several processes may share the work."""
    if (summary := read_summary(model)) is None:
        yield Flaw(f"{SUMMARY} is {'damaged' if (model / SUMMARY).exists() else 'missing'}", True)
        return
    files = summary["files"]  # a foreign model's names must not lead outside the folder
    names = sorted((name for name in files if ".." not in name and not Path(name).is_absolute()), key=_is_weights)
    for name in names[rank::ranks]:
        if not (path := model / name).is_file():
            yield Flaw(f"{name} is missing", (_is_weights(name) and "/" not in name) or name in _NEEDED)
        elif _is_weights(name):
            if damage := _tensor_damage(path, reads_the_weights):
                yield Flaw(f"{name} {damage}", True)
        elif describe_file(path) != files[name]:
            is_damage = _is_broken(path)
            yield Flaw(f"{name} {'is damaged' if is_damage else 'is not what was written'}", is_damage)


def _is_broken(path: Location) -> bool:
    if not (content := path.read_bytes()).strip(b"\0") or (path.name.endswith(_TEXTS) and b"\0" in content):
        return True
    try:
        return path.name.endswith(".json") and json.loads(content) is None
    except ValueError:
        return True


def _tensor_damage(path: Location, reads_the_weights: bool) -> str | None:
    try:
        file = RawTensorFile(path)
        for name in file.checksums.keys() & file.entries.keys() if reads_the_weights else ():
            for _ in file.blocks(name):
                pass
    except DamagedFile as damage:
        return damage.flaw
    return None


def set_aside_if_touched(model: Path, successor: Path | None) -> None:
    """Before `model` is replaced. What someone has added or edited, such as a card, belongs with the old weights."""
    summary = read_summary(model) or {"files": {}}
    for path in (path for path in model.rglob("*") if path.is_file() and path.name != ".DS_Store"):
        name = path.relative_to(model).as_posix()
        twin = successor / name if successor and (successor / name).is_file() else None
        if name == SUMMARY or (_is_weights(name) and (twin or name in summary["files"])):
            continue
        is_ours = describe_file(path) in (summary["files"].get(name), twin and describe_file(twin))
        if not is_ours and not (twin and _is_broken(path)):
            model.rename(aside := unused_name(model, f"-of-step-{summary['step']}" if "step" in summary else "-old"))
            say(f"{model / name} is not as the run wrote it, so that model is kept in {aside}")
            return
