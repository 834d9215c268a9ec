"""A run's JSON files, from any release, with the entries of today's. This module does not import torch."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.formats import splits
from trainer.rules import Rules

Json = dict[str, Any]
# A run that release 1 began keeps its defaults. For a newer setting, this has the value that does as it did.
_RELEASE_1_DEFAULTS: dict[str, Json] = {
    "lm": {"optimizer": "adamw"},
    "image": {"optimizer": "adamw", "width": 48},
    "tabular": {
        "steps": 1000,
        "batch_size": 32,
        "lr": 1e-3,
        "schedule": "cosine",
        "weight_decay": 0.1,
        "ema": 0.0,
        "eval_every": 100,
        "final": "last",
        "arch": "mlp",
        "dropout": 0.1,
    },
}
_SETTINGS_SINCE_RELEASE_2: dict[str, Json] = {
    "tabular": {"final": "last", "arch": "mlp"},
    "finetune": {"objective": "sft", "quantize": None},
}
_SETTINGS_SINCE_RELEASE_3: dict[str | None, Json] = {
    None: {"group_by_length": False, "batch_tokens": None, "cooldown": None},
    "lm": {"within_documents": False},
    "finetune": {"lora_alpha": None, "rslora": False, "dora": False, "train_whole": []},
}


def upgrade_record(record: Json) -> Json:
    """config.json. A run from before there were fast paths goes on without them, since they round otherwise."""
    older: Json = {"order": 1, "defaults": 1, "choices": {"adds_fast_paths": False}}
    older["trains_with_assets"] = bool(record["recipe"])
    newer_settings = _SETTINGS_SINCE_RELEASE_3[None] | _SETTINGS_SINCE_RELEASE_3.get(record["recipe"], {})
    return _completed(record, older) | {"settings": _completed(record["settings"], newer_settings)}


def _completed(entries: Json, missing: Json) -> Json:
    return entries | {key: value for key, value in missing.items() if key not in entries}


def lineage(record: Json | None) -> Json:
    """The entries by which config.json remembers the release that began its run. `record` is None for a new one."""
    return {"order": record["order"], "defaults": record["defaults"]} if record else {"order": 2, "defaults": 3}


def rules_of(record: Json | None) -> Rules:
    if not record:
        return Rules()
    decisions = dict(record.get("decisions", {}))
    return (
        Rules(decisions=decisions) if record["defaults"] >= 3 else Rules(False, False, False, False, splits, decisions)
    )


def stored_defaults(record: Json, given: set[str]) -> Json:
    """Those with which the stored run began, where they are not today's. `given` are the command's settings."""
    if record["defaults"] == 1:
        return _RELEASE_1_DEFAULTS.get(record["recipe"], {})
    # Release 2 kept release 1's batch size for a command that split the batch itself.
    if (record["defaults"], record["recipe"]) == (2, "tabular") and {"micro_batch_size", "grad_accum"} <= given:
        return {"batch_size": record["settings"]["batch_size"]}
    return {}


def upgrade_recipe(recipe: Json) -> Json:
    """recipe.json."""
    recipe = recipe | {"settings": _SETTINGS_SINCE_RELEASE_2.get(recipe["recipe"], {}) | recipe["settings"]}
    if recipe["recipe"] == "image" and "mirrored" not in recipe["input"]:
        recipe["input"] = recipe["input"] | {"mirrored": False, "augments_by_epoch": False}
    return recipe


def upgrade_summary(summary: Json, model: Any) -> Json:
    """training.json of the folder `model`. Release 1 listed no files."""
    if summary.get("files"):
        return summary
    weights = (path.name for path in model.glob("*model.safetensors"))
    return summary | {
        "files": {name: {} for name in weights if name in ("model.safetensors", "adapter_model.safetensors")}
    }


def adapter_names_for(model_names: Iterable[str]) -> dict[str, str]:
    """For assets without adapter_names.json: the name in peft's file for each of the model's."""
    return {name: re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name) for name in model_names}


def adapter_names_in(file_names: Iterable[str]) -> dict[str, str]:
    """The same for a model without adapter_names.json, from the names in its file."""
    return {re.sub(r"(\.(?:lora_[AB]|modules_to_save))\.", r"\1.default.", name): name for name in file_names}


def unfinished_checkpoints(checkpoints: Any) -> Iterator[Any]:
    """Release 2 marked those that it wrote before the end of a step. No resume may start from one."""
    mark = ".scratch-provisional-"
    for path in checkpoints.glob(f"{mark}step-*"):
        if (checkpoint := checkpoints / path.name.removeprefix(mark)).exists():
            yield checkpoint
