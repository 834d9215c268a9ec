"""recipe.json: what a recipe learnt from its data and needs again to predict."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from trainer.checkpoint import disk
from trainer.checkpoint.manifest import FORMAT, MANIFEST, refuse_newer
from trainer.config import settings
from trainer.errors import InputError
from trainer.recipes.configs import RecipeConfig
from trainer.run.folder import RunFolder
from trainer.sources.options import DataConfig

RECIPE = "recipe.json"


def write_recipe(folder: Path, config: RecipeConfig, **learnt: Any) -> None:
    general = {field.name for field in fields(DataConfig)}
    own = {name: value for name, value in settings(config).items() if name not in general}
    disk.write_json(folder / RECIPE, {"format": FORMAT, "recipe": config._recipe, "settings": own} | learnt)


def read_recipe(folder: Path) -> dict[str, Any]:
    try:
        recipe = dict(disk.read_json(folder / RECIPE))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {folder / RECIPE}: {error}. Restore that file") from error
    refuse_newer(folder, recipe["format"])
    return recipe


def find_assets(path: Path) -> Path | None:
    """The folder with the recipe.json of a run, a checkpoint in a run, or an exported model."""
    run = path.resolve().parent.parent if (path / MANIFEST).exists() else path
    return next((folder for folder in (run / "assets", run / "model", run) if (folder / RECIPE).exists()), None)


def own_assets(out: Path | str) -> Path | None:
    """Those of the run that this command resumes."""
    return find_assets(Path(out)) if RunFolder(out).has_progress() else None


def inherited_assets(config: RecipeConfig) -> Path | None:
    """With --init-from, the vocabulary or classes must be those of the weights. A resume has its own copy."""
    if config.init_from is None:
        return None
    assets = own_assets(config.out) or find_assets(Path(config.init_from))
    if assets is not None and (other := read_recipe(assets)["recipe"]) != config._recipe:
        raise InputError(f"--init-from {config.init_from} was trained by {other}, not by {config._recipe}")
    return assets
