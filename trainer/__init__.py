"""A PyTorch trainer whose loop fits on one screen and whose runs cannot be lost."""

from typing import TYPE_CHECKING

from trainer.first_use import import_on_first_use

__version__ = "3.0.0"

__all__ = [
    "Checkpoints",
    "Config",
    "InputError",
    "Result",
    "Run",
    "Stopped",
    "Task",
    "TrainerError",
    "check",
    "deferred_init",
    "learning_rate",
    "linear_cross_entropy",
    "load",
    "main",
    "make_accelerator",
    "make_optimizer",
    "mix",
    "source",
    "train",
]

# Names are imported on first use, so that `--help` and bad flags answer without loading torch.
if TYPE_CHECKING:
    from trainer.cli.checks import check
    from trainer.cli.script import main
    from trainer.config import Config
    from trainer.data.mixture import mix
    from trainer.errors import InputError, Stopped, TrainerError
    from trainer.loop import train
    from trainer.own_loop.checkpoints import Checkpoints
    from trainer.predict.trained import load
    from trainer.run.launch import make_accelerator
    from trainer.run.run import Run
    from trainer.sources.public import source
    from trainer.speed.head import linear_cross_entropy
    from trainer.task import Result, Task
    from trainer.training.deferred_init import deferred_init
    from trainer.training.optim import learning_rate, make_optimizer
else:
    __getattr__ = import_on_first_use(__name__, __file__)
