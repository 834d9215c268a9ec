"""Tells whether a folder of assets or a model still holds what was written. This module does not import torch."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from trainer.checkpoint.manifest import describe_file
from trainer.storage.disk import read_json
from trainer.storage.locations import Place

SUMMARY = "training.json"
CHECKSUMS = "xxh3_64"
"""In a model file's metadata, a JSON text with each tensor's checksum. Whoever saves the file anew drops it."""
MODEL_REMEDY = "If it is a run's model/, give that run's command again, which writes it anew; else export it again"
LONGEST_HEADER = 100_000_000  # the limit of the safetensors format
Inventory = dict[str, Any]
_TEXTS = (".json", ".txt", ".jinja")
_NEEDED = ("recipe.json", "reference/adapter.safetensors")
_BLOCK_BYTES = 16 << 20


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
    return re.fullmatch(r"(.*/)?(adapter_model|model(-\d+-of-\d+)?)\.safetensors", name) is not None


def differences(folder: Place, inventory: Inventory) -> Iterator[Flaw]:
    for name, written in inventory.items():
        if not (folder / name).is_file():
            yield Flaw(f"{name} is missing", True)
        elif describe_file(folder / name) != written:
            yield Flaw(f"{name} is not what was written", _is_broken(folder / name))


def read_summary(model: Place) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        summary = read_json(model / SUMMARY)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return summary if isinstance(summary, dict) and {"format", "step"} <= summary.keys() else None


def model_flaws(model: Place, reads_the_weights: bool, rank: int = 0, ranks: int = 1) -> Iterator[Flaw]:
    """Several processes may share the work."""
    if (summary := read_summary(model)) is None:
        yield Flaw(f"{SUMMARY} is {'damaged' if (model / SUMMARY).exists() else 'missing'}", True)
        return
    # An older model has no inventory. A foreign one's names must not lead outside the folder.
    files = summary.get("files") or {path.name: {} for path in model.glob("*") if _is_weights(path.name)}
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


def _is_broken(path: Place) -> bool:
    if not (content := path.read_bytes()).strip(b"\0") or (path.name.endswith(_TEXTS) and b"\0" in content):
        return True
    try:
        return path.name.endswith(".json") and json.loads(content) is None
    except ValueError:
        return True


def _tensor_damage(path: Place, reads_the_weights: bool) -> str | None:
    size = path.stat().st_size
    with path.open("rb") as file:

        def read(start: int, count: int) -> bytearray:
            file.seek(start)
            file.readinto(block := bytearray(count))
            return block

        if size < 8 or size < (first := 8 + int.from_bytes(read(0, 8), "little")) or first > LONGEST_HEADER:
            return "is cut short, or its header is damaged"
        try:
            header = json.loads(read(8, first - 8))
            checksums = json.loads((header.pop("__metadata__", None) or {}).get(CHECKSUMS, "{}"))
            offsets = {name: entry["data_offsets"] for name, entry in header.items()}
            ranges = {name: range(start, stop, _BLOCK_BYTES) for name, (start, stop) in offsets.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            return "has a damaged header"
        if first + max((own.stop for own in ranges.values()), default=0) > size:
            return "is cut short"
        for name in checksums.keys() & ranges.keys() if reads_the_weights else ():
            checksum = xxhash.xxh3_64()
            for start in ranges[name]:
                checksum.update(read(first + start, min(_BLOCK_BYTES, ranges[name].stop - start)))
            if checksum.hexdigest() != checksums[name]:
                return f"has a damaged tensor, {name}"
    return None
