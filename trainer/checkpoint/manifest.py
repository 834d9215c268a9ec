"""Finding checkpoints, and telling sound ones from damaged ones. This module does not import torch."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.storage.disk import read_json, remove_folder, unused_name
from trainer.storage.lease import LEASES
from trainer.storage.locations import Location, RemotePath

FORMAT = 3
MANIFEST = "manifest.json"
STATE = "state.json"
RECIPE = "recipe.json"
ADAPTER_CONFIG = "adapter_config.json"
_OUR_FILES = re.compile(r"manifest\.json|state\.json|rank-\d+\.(json|safetensors)|\.scratch-.*|\.DS_Store|\.nfs.*")
_BLOCK_BYTES = 16 << 20


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def rank_files(rank: int) -> tuple[str, str]:
    return f"rank-{rank:05d}.safetensors", f"rank-{rank:05d}.json"


def _step_folders(root: Location) -> dict[int, Location]:
    """By step, oldest first."""
    named = {int(path.name[5:]): path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)}
    return {step: named[step] for step in sorted(named)}


def list_checkpoints(root: Location) -> dict[int, Location]:
    """By step, oldest first. On a disk a checkpoint exists once it has its name, and on a store with its manifest."""
    folders = _step_folders(root)
    if isinstance(root, Path) and not (root.parent / LEASES).exists():  # as a mounted store or its copy has
        return folders
    return {step: folder for step, folder in folders.items() if (folder / MANIFEST).exists()}


def remove_checkpoint(folder: Location) -> None:
    """What someone else has put into it stays, under another name where the folder can have one."""
    ours = [path for path in folder.iterdir() if _OUR_FILES.fullmatch(path.name)]
    if isinstance(folder, RemotePath):
        for path in sorted(ours, key=lambda path: path.name != MANIFEST):
            path.unlink()
        if not folder.entries():
            folder.remove_tree()
    elif len(ours) == len(list(folder.iterdir())):
        remove_folder(folder)
    else:
        folder.rename(kept := unused_name(folder.with_name(f"left-in-{folder.name}")))
        for path in ours:
            (kept / path.name).unlink()


def clear_half_uploads(root: Location) -> None:
    if isinstance(root, RemotePath):
        for folder in _step_folders(root).values():
            if not (folder / MANIFEST).exists():
                remove_checkpoint(folder)
        for large_files in (root, root.with_name("model")):
            large_files.abort_uploads()


def make_manifest(step: int, processes: int, files: dict[str, Any], tensors: Any) -> dict[str, Any]:
    manifest = {"format": FORMAT, "step": step, "processes": processes, "files": files}
    return manifest | {"tensors": tensors, "tensors_sha256": _checksum_of(tensors)} if tensors else manifest


def _checksum_of(index: Any) -> str:
    return hashlib.sha256(json.dumps(index, separators=(",", ":")).encode()).hexdigest()


def describe_file(path: Location) -> dict[str, Any]:
    size, checksum = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            file.readinto(block := bytearray(min(_BLOCK_BYTES, size - start)))
            checksum.update(block)
    return {"bytes": size, "sha256": checksum.hexdigest()}


def refuse_newer(path: Location, version: Any) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}. Upgrade accelerate-trainer"
        )


def find_damage(folder: Location, rank: int = 0, ranks: int = 1) -> str | None:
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
        if "tensors" in manifest and _checksum_of(manifest["tensors"]) != manifest["tensors_sha256"]:
            return f"the list of tensors in {MANIFEST} does not match its checksum"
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
