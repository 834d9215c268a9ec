"""The recipes by name. They are imported when they are asked for, so nothing below them knows any of them."""

from importlib import import_module
from typing import Any

from trainer.errors import InputError

RECIPES = ("lm", "image", "tabular", "finetune")


def recipe_part(recipe: str | None, part: str) -> Any:
    """Its `config`, `task`, `predictor` or `export` module. Only the first does not import torch."""
    if recipe not in RECIPES:
        raise InputError(f"this release has no recipe {recipe}. Upgrade accelerate-trainer")
    return import_module(f"trainer.recipes.{recipe}.{part}")


def recipe_configs() -> dict[str, Any]:
    return {recipe: recipe_part(recipe, "config").CONFIG for recipe in RECIPES}
