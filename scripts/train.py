"""Train a recipe: accelerate launch [launcher flags] scripts/train.py RECIPE [flags]"""

import sys

from trainer.cli.commands import train_recipe
from trainer.cli.script import exit_after

if __name__ == "__main__":
    exit_after(lambda: train_recipe(sys.argv[1:], "train.py"))
