"""--init-from: the first weights come from another run."""

from pathlib import Path

import torch
from torch import Tensor

from trainer.checkpoint.export import SUMMARY, checkpoint_weights, read_model
from trainer.checkpoint.manifest import MANIFEST, find_damage, list_checkpoints
from trainer.checkpoint.reader import Checkpoint
from trainer.errors import InputError
from trainer.messages import say
from trainer.run.folder import RunFolder
from trainer.task import RecipeTask, Task
from trainer.training.learner import refuse_other_names


def open_checkpoint(folder: Path) -> Checkpoint:
    if damage := find_damage(folder):
        raise InputError(f"{folder} is damaged: {damage}. Choose another checkpoint")
    return Checkpoint(folder)


def weights_at(path: Path) -> dict[str, Tensor]:
    """From a run (its model, else its newest checkpoint), a checkpoint, or an exported model."""
    run = RunFolder(path)
    if (path / MANIFEST).exists():
        return checkpoint_weights(open_checkpoint(path))
    for folder in (run.model, path):
        if (folder / SUMMARY).exists() or (folder / "model.safetensors").exists():
            return read_model(folder)
    if checkpoints := list_checkpoints(run.checkpoints):
        return checkpoint_weights(open_checkpoint(checkpoints[max(checkpoints)]))
    raise InputError(f"{path} holds no trained weights. Give a run folder with a checkpoint, or an exported model")


@torch.no_grad()
def warm_start(task: Task, path: Path) -> None:
    """Only the last layer may differ, in its number of outputs: new classes get a new head."""
    model, new_head = task.model, isinstance(task, RecipeTask) and task.new_head
    weights, ours = weights_at(path), model.state_dict()
    needed = {name for name, p in model.named_parameters() if task.save_frozen or p.requires_grad}
    refuse_other_names(needed | (weights.keys() & ours.keys()), weights, f"--init-from {path}")
    left_out = dict(model.named_parameters()).keys() - needed
    head = list(dict(model.named_parameters()))[-1].rpartition(".")[0]
    buffers = dict(model.named_buffers())
    # What is not copied in place goes through the modules' own loading, which may resize a buffer.
    rest = {
        name: value
        for name, value in weights.items()
        if name.endswith("_extra_state") or (name in buffers and (value.is_sparse or value.shape != ours[name].shape))
    }
    for name, value in weights.items():
        if name in rest:
            continue
        same, in_head = value.shape == ours[name].shape, name.rpartition(".")[0] == head
        if in_head and value.shape[1:] == ours[name].shape[1:] and (not same or new_head):
            say(f"{name} starts anew: its outputs are not those of {path}")
        elif same and name in left_out and not torch.equal(ours[name], value):
            raise InputError(
                f"--init-from {path} would change the frozen {name}, which save_frozen=False leaves out of "
                "checkpoints, so a resume would lose it. Load those weights in `build`, or set save_frozen=True"
            )
        elif same:
            ours[name].copy_(value)
        else:
            raise InputError(
                f"--init-from {path} is of another model: {name} has the shape {list(value.shape)} there and "
                f"{list(ours[name].shape)} here. Give the settings that it was trained with"
            )
    try:
        if rest:
            model.load_state_dict(ours | rest)
    except RuntimeError as error:
        raise InputError(f"--init-from {path} is of another model: {error} Give the settings it had") from error
    say(f"starting from the weights of {path}")
