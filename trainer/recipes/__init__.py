"""Ready-made tasks. Each recipe is a package, and importing its config does not import torch.

`task.build(config, earlier)` learns from the data what a predictor needs, and returns the task that trains it.
`predictor.load(config, assets)` brings that predictor back, and `task.task_for(predictor, config)` gives it data.
"""

from importlib import import_module
from typing import Any

from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.tabular.config import TabularConfig

CONFIGS = {str(kind._recipe): kind for kind in (LMConfig, ImageConfig, TabularConfig, FinetuneConfig)}


def recipe_module(recipe: str | None, part: str = "task") -> Any:
    return import_module(f"trainer.recipes.{recipe}.{part}")
