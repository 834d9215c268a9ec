"""Finding checkpoints, and telling sound ones from damaged ones. This module does not import torch."""

import hashlib
import re
from pathlib import Path
from typing import Any

from trainer.checkpoint.disk import read_json
from trainer.errors import InputError

FORMAT = 2
MANIFEST = "manifest.json"
STATE = "state.json"
RECIPE = "recipe.json"


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def rank_files(rank: int) -> tuple[str, str]:
    return f"rank-{rank:05d}.safetensors", f"rank-{rank:05d}.json"


def list_checkpoints(root: Path) -> dict[int, Path]:
    """By step, oldest first."""
    named = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return dict(sorted((int(path.name[5:]), path) for path in named))


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def refuse_newer(path: Path, version: Any) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}. Upgrade accelerate-trainer"
        )


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with the checkpoint, if anything. Several processes may share the work."""
    try:
        manifest = read_json(folder / MANIFEST)
        refuse_newer(folder, manifest["format"])
        files, processes = manifest["files"], manifest["processes"]
        # The names are ours, never the manifest's: it cannot lead outside the folder.
        names = [STATE, *(name for index in range(min(processes, len(files))) for name in rank_files(index))]
        if manifest["format"] not in range(1, FORMAT + 1) or processes < 1 or sorted(files) != sorted(names):
            return f"{MANIFEST} does not list the files of a checkpoint"
        if folder.name.startswith("step-") and folder.name != folder_name(manifest["step"]):
            return f"{MANIFEST} is that of step {manifest['step']}"
        expected = {name: (files[name]["bytes"], files[name]["sha256"]) for name in sorted(names, key=_suffix_first)}
    except FileNotFoundError:
        return f"{MANIFEST} is missing"
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError, NotADirectoryError):
        return f"{MANIFEST} is not a readable manifest"
    for name, (size, checksum) in list(expected.items())[rank::ranks]:
        path = folder / name
        if not path.is_file():
            return f"{name} is missing"
        if path.stat().st_size != size:
            return f"{name} has {path.stat().st_size:,} bytes instead of {size}"
        if describe_file(path)["sha256"] != checksum:
            return f"{name} does not match its checksum"
    return None


def _suffix_first(name: str) -> tuple[str, str]:
    """Sorts the large files together, so that each process gets its share of them."""
    return Path(name).suffix, name
