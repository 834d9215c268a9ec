"""recipe.json: what a recipe learnt from its data and needs again to predict."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import ADAPTER_CONFIG, FORMAT, RECIPE, refuse_newer
from trainer.config import settings
from trainer.errors import InputError
from trainer.formats.records import upgrade_recipe
from trainer.sources.options import DataConfig, TextDataConfig
from trainer.storage import disk
from trainer.storage.locations import Location
from trainer.task import Earlier

_PATHS, _IN_THIS_FOLDER = ("model", "tokenizer", "arch"), "(in this folder)"


def write_recipe(folder: Path, config: DataConfig, **learnt: Any) -> None:
    general = {field.name for field in fields(TextDataConfig)} - {"header"}  # the columns' names depend on it
    own = {name: value for name, value in settings(config).items() if name not in general}
    disk.write_json(folder / RECIPE, {"format": FORMAT, "recipe": config._recipe, "settings": own} | learnt)


def read_recipe(folder: Location) -> dict[str, Any]:
    try:
        recipe = dict(disk.read_json(folder / RECIPE))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {folder / RECIPE}: {error}. Restore that file") from error
    refuse_newer(folder, recipe.get("format"))
    recipe = upgrade_recipe(recipe)
    for name in (name for name in _PATHS if recipe["settings"].get(name) == _IN_THIS_FOLDER):
        is_a_base = name == "model" and (folder / ADAPTER_CONFIG).exists()
        recipe["settings"][name] = adapters_base(folder) if is_a_base else str(folder.absolute())
        if is_a_base and not os.path.isabs(recipe["settings"][name]):  # its owner has named the base's place on the Hub
            recipe["settings"]["revision"] = disk.read_json(folder / ADAPTER_CONFIG).get("revision")
    return recipe


def adapters_base(folder: Location) -> str | None:
    name: str | None = disk.read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    return name


def take_out_local_paths(assets: Path) -> None:
    """An export gets published. It has all that those folders gave, but for an adapter's base, which peft names."""
    recipe, is_an_adapter = disk.read_json(assets / RECIPE), (assets / ADAPTER_CONFIG).exists()
    own = recipe["settings"]
    local = [name for name in _PATHS if os.path.isabs(own.get(name) or "")]
    own |= dict.fromkeys(local, _IN_THIS_FOLDER)
    if not is_an_adapter and "model" in local and "revision" in own:
        own["revision"] = None
    if not is_an_adapter and own.get("objective") == "dpo" and (local or recipe.get("started_from")):
        own["objective"] = "sft"  # its reference stays behind
        del own["beta"]
    if own.get("reward"):  # a path, of code or a run that stays behind
        own["reward"] = None
    if "started_from" in recipe:
        recipe["started_from"] = None
    disk.write_json(assets / RECIPE, recipe)


def inherited(config: DataConfig, earlier: Earlier | None) -> dict[str, Any] | None:
    """With --init-from, the vocabulary or classes must be those of the weights. This gives their recipe.json."""
    if config.init_from is None or earlier is None:
        return None
    recipe = read_recipe(earlier.assets)
    if recipe["recipe"] != config._recipe:
        raise InputError(f"--init-from {config.init_from} was trained by {recipe['recipe']}, not by {config._recipe}")
    return recipe
