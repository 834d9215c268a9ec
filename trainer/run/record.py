"""What each start notes in the run's config.json."""

import platform
import uuid
from importlib import metadata
from typing import Any

from trainer import __version__
from trainer.checkpoint.manifest import FORMAT
from trainer.config import Config, settings
from trainer.credentials import hide_credentials
from trainer.data import SOURCE
from trainer.formats.records import lineage
from trainer.messages import say
from trainer.run.branch import IS_NEW
from trainer.run.changes import shown
from trainer.run.folder import RunFolder

_LIBRARIES = ("torch", "accelerate", "datasets", "safetensors", "numpy", "pillow", "transformers", "peft", "deepspeed")


def write_record(
    folder: RunFolder, config: Config, step: int, changes: list[dict[str, Any]], facts: dict[str, Any]
) -> None:
    earlier = folder.record() or {}
    # An edit is found by the checkpoint's witness, and so anew at each start from there.
    kept = [
        change for change in earlier.get("changes", []) if not (change.get("is_an_edit") and change["step"] >= step)
    ]
    for change in changes:
        say(f"changed at step {step}: {change['setting']} from {shown(change['from'])} to {shown(change['to'])}")
    of_the_first_start = ["init_from"] + ["branch_from"] * (not earlier.get(IS_NEW))
    record = new_record(folder) | {
        "recipe": config._recipe,
        "settings": settings(config) | {name: earlier["settings"].get(name) for name in of_the_first_start if step},
        "changes": hide_credentials(kept) + [{"step": step} | change for change in changes],
    }
    # A source that left the mixture keeps its place, so it must be the same if it comes back.
    sources = {key: value for key, value in earlier.get("data", {}).items() if key.startswith(SOURCE)}
    assets = {"assets": earlier["assets"]} if "assets" in earlier else {}
    folder.replace_record(record | assets | facts | {"data": (sources if step else {}) | facts["data"]})


def new_record(folder: RunFolder) -> dict[str, Any]:
    """The entries that every run's has."""
    name = (folder.record() or {}).get("id") or uuid.uuid4().hex
    ours = {"made_by": "accelerate-trainer", "format": FORMAT, "id": name}
    return ours | lineage(folder.begun()) | {"versions": _versions()}


def _versions() -> dict[str, str]:
    versions = {"accelerate-trainer": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
