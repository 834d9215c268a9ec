"""recipe.json: what a recipe learnt from its data and needs again to predict."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import FORMAT, RECIPE, refuse_newer
from trainer.config import settings
from trainer.errors import InputError
from trainer.formats.records import upgrade_recipe
from trainer.sources.options import DataConfig, TextDataConfig
from trainer.storage import disk
from trainer.storage.locations import Location
from trainer.task import Earlier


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
    return upgrade_recipe(recipe)


def inherited(config: DataConfig, earlier: Earlier | None) -> dict[str, Any] | None:
    """With --init-from, the vocabulary or classes must be those of the weights. This gives their recipe.json."""
    if config.init_from is None or earlier is None:
        return None
    recipe = read_recipe(earlier.assets)
    if recipe["recipe"] != config._recipe:
        raise InputError(f"--init-from {config.init_from} was trained by {recipe['recipe']}, not by {config._recipe}")
    return recipe
