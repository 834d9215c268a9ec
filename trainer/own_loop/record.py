"""The record of a script's run, which `trainer inspect` and `trainer.load` read, and a resume is held to."""

import os
from typing import Any

from accelerate import Accelerator

from trainer.checkpoint.named_state import NamedState
from trainer.devices.precision import precision_of
from trainer.errors import InputError
from trainer.own_loop.loader import ResumableLoader
from trainer.parallel.models import strategy_of
from trainer.process.launcher import command_line
from trainer.run.changes import shown
from trainer.run.folder import RunFolder
from trainer.run.record import new_record

# Scripts often scale these by the number of processes.
_OF_THE_LAUNCH = ("lr", "batch_size", "gradient_accumulation_steps")


def settings_of(accelerator: Accelerator, state: NamedState, loader: ResumableLoader) -> dict[str, Any]:
    """As the script has built them, before a checkpoint is loaded."""
    found = loader.settings() | {"gradient_accumulation_steps": accelerator.gradient_accumulation_steps}
    for optimizer in state.optimizers:
        groups = optimizer.plain.param_groups
        for key in ("lr", "initial_lr", "weight_decay", "momentum", "betas"):
            if values := [group[key] for group in groups if group.get(key) is not None]:
                found[f"{optimizer.name or 'the optimizer'}'s {key}"] = ", ".join(dict.fromkeys(map(_in_words, values)))
    return found


def _in_words(value: Any) -> str:
    return " ".join(map(_in_words, value)) if isinstance(value, tuple | list) else f"{float(value):g}"


def begin_record(folder: RunFolder, accelerator: Accelerator, settings: dict[str, Any]) -> None:
    """A changed rate would be overwritten by the checkpoint's, and other batches would not go on from its position."""
    launch = {
        "device": accelerator.device.type,
        "processes": accelerator.num_processes,
        "strategy": strategy_of(accelerator),
        "precision": precision_of(accelerator),
        "command": command_line(),
        "directory": os.getcwd(),
    }
    if earlier := folder.record() if folder.has_progress() else None:
        may_differ = _OF_THE_LAUNCH if earlier["launch"]["processes"] != launch["processes"] else ()
        before = earlier["data"]
        names = [name for name in settings if before.get(name) != settings[name] and not name.endswith(may_differ)]
        if names:
            told = "; ".join(
                f"{name} was {shown(before.get(name))} and is now {shown(settings[name])}" for name in names
            )
            raise InputError(
                f"{folder.path} holds a run with other settings: {told}. Nothing was changed. Go back to them, or give "
                f"another folder. A new run can start from trainer.load({str(folder.path)!r}).weights"
            )
    plain = {"out": str(folder.path), "steps": None, "warmup": None, "monitor": "loss", "patience": None}
    facts: dict[str, Any] = {
        "recipe": None,
        "settings": plain,
        "changes": [],
        "data": settings,
        "launch": launch,
        "is_finished": False,
    }
    folder.replace_record(new_record(folder) | facts)
