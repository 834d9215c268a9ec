"""--init-from: the first weights come from another run."""

import re
from contextlib import suppress

import torch
from torch import nn

from trainer.checkpoint.adapter import ADAPTER_WEIGHTS, foreign_adapter
from trainer.checkpoint.export import (
    StateDict,
    checkpoint_others,
    checkpoint_weights,
    has_weights,
    read_model,
    read_others,
    refuse_damage,
)
from trainer.checkpoint.inventory import SUMMARY, Flaw, model_flaws, read_summary
from trainer.checkpoint.manifest import MANIFEST, list_checkpoints
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.store import shared_damage
from trainer.config import Config
from trainer.data import SOURCE
from trainer.data.opening import Data, Single, fingerprints
from trainer.data.orders import EARLIER_STEPS
from trainer.errors import InputError, refuse_other_names
from trainer.lazy import deferred
from trainer.lazy.stored import Stored, whole
from trainer.messages import say
from trainer.parallel.naming import state_dict_names
from trainer.parallel.ranks import Ranks
from trainer.rules import current_rules
from trainer.run.folder import RunFolder
from trainer.storage import disk
from trainer.storage.locations import Location, location
from trainer.task import Task
from trainer.training.learners import Learners


def open_checkpoint(folder: Location, ranks: Ranks) -> Checkpoint:
    if damage := shared_damage(folder, ranks):
        raise InputError(f"{folder} is damaged: {damage}. Choose another checkpoint")
    return Checkpoint(folder)


def _stored_at(path: Location, ranks: Ranks) -> Checkpoint | Location:
    found = location(ranks.on_main(lambda: str(_weights_of(path))))
    if ranks.on_main((found / MANIFEST).exists):
        return open_checkpoint(found, ranks)
    if ranks.on_main((found / SUMMARY).exists):
        # A process that is alone reads whole tensors, and those are checked as they come.
        shares = ranks.each(lambda: list(model_flaws(found, ranks.size > 1, ranks.rank, ranks.size)))
        refuse_damage(found, [Flaw(*flaw) for share in shares for flaw in share])
    return found


def weights_at(path: Location, ranks: Ranks) -> StateDict:
    stored = _stored_at(path, ranks)
    return checkpoint_weights(stored) if isinstance(stored, Checkpoint) else read_model(stored)


def _weights_of(path: Location) -> Location:
    """Of a run (its model, else its newest checkpoint), a checkpoint, or an exported model."""
    run = RunFolder(path)
    if (path / MANIFEST).exists():
        return path
    if (run.model / SUMMARY).exists() or (run.record() is None and has_weights(run.model)):
        return run.model
    if (path / SUMMARY).exists() or has_weights(path) or (path / ADAPTER_WEIGHTS).exists():
        return path
    if checkpoints := list_checkpoints(run.where_it_counts().checkpoints):
        return checkpoints[max(checkpoints)]
    raise InputError(f"{path} holds no trained weights. Give a run folder with a checkpoint, or an exported model")


def decide_on_another_order(config: Config, train: Data, val: dict[str, Single]) -> None:
    """Where the weights come from a run on this data, whose first batches they have seen."""
    current_rules().decisions.pop(EARLIER_STEPS, None)
    if config.init_from is None:
        return
    found = _weights_of(location(config.init_from).absolute()).resolve()
    is_a_checkpoint = re.fullmatch(r"step-\d+", found.name) is not None
    is_of_a_run = is_a_checkpoint or (found.name == "model" and (found / SUMMARY).exists())
    record = None
    with suppress(InputError):  # a run whose record is lost is told to go on in this way
        record = RunFolder(found.parent.parent if is_a_checkpoint else found.parent).record() if is_of_a_run else None
    if not record or (not is_a_checkpoint and read_summary(found) is None):
        return
    ours = fingerprints(train, val, bool(config.group_by_length or config.batch_tokens))
    if any(record["data"].get(key) == ours[key] != "a mixture" for key in ours if key.startswith(("train", SOURCE))):
        steps = int(found.name.removeprefix("step-")) if is_a_checkpoint else disk.read_json(found / SUMMARY)["step"]
        current_rules().decisions[EARLIER_STEPS] = steps + record.get("decisions", {}).get(EARLIER_STEPS, 0)
        say("the weights are from a run on this data, so it is shuffled anew")


def warm_start_others(learners: Learners, path: Location, ranks: Ranks) -> None:
    """A further model that trains starts from its namesake there."""
    wanted = [learner for learner in learners.all if learner.name and learner.is_exported and learner.optimizers]
    if not wanted:
        return
    stored = _stored_at(path, ranks)
    others = dict(checkpoint_others(stored) if isinstance(stored, Checkpoint) else read_others(stored))
    for learner in wanted:
        weights = {
            learner.strategy.names.aliases.get(key, key): value for key, value in others.get(learner.name, {}).items()
        }
        if all(name in weights and weights[name].shape == shape for name, shape in learner.strategy.shapes.items()):
            learner.set_weights(weights)
            say(f"{learner.name} starts from its weights in {path}")
        else:
            say(f"{learner.name} starts anew: {path} has no model of that name and shape")


@torch.no_grad()
def warm_start(task: Task, path: Location, ranks: Ranks) -> None:
    """Only the last layer may differ, in its number of outputs: new classes get a new head."""
    model, new_head = task.model, task._hints.new_head
    is_foreign = (path / ADAPTER_WEIGHTS).exists() and not (path / SUMMARY).exists()
    weights, ours = foreign_adapter(model, path) if is_foreign else weights_at(path, ranks), model.state_dict()
    # By the state dict's names, which a wrapper may have changed. A tied parameter goes by its first.
    listed = reversed(model.state_dict(keep_vars=True).items())
    parameters = {p: name for name, p in listed if isinstance(p, nn.Parameter)}
    needed = {name for p, name in parameters.items() if (task.save_frozen and not is_foreign) or p.requires_grad}
    refuse_other_names(needed | (weights.keys() & ours.keys()), weights, f"--init-from {path}")
    left_out = set(parameters.values()) - needed
    head = parameters[list(model.parameters())[-1]].rpartition(".")[0]
    buffers, own = dict(model.named_buffers()), state_dict_names(model).own_entries
    # What is not copied in place goes through the modules' own loading, which may resize a buffer.
    rest = {
        name: whole(value)
        for name, value in weights.items()
        if name.endswith("_extra_state")
        or name in own
        or (name in buffers and (not isinstance(value, Stored) or value.shape != ours[name].shape))
    }
    for name, value in weights.items():
        if name in rest:
            continue
        same, in_head = value.shape == ours[name].shape, name.rpartition(".")[0] == head
        if in_head and value.shape[1:] == ours[name].shape[1:] and (not same or new_head):
            say(f"{name} starts anew: its outputs are not those of {path}")
        elif same and name in left_out and not torch.equal(ours[name].cpu(), whole(value)):
            raise InputError(
                f"--init-from {path} would change the frozen {name}, which save_frozen=False leaves out of "
                "checkpoints, so a resume would lose it. Load those weights in `build`, or set save_frozen=True"
            )
        elif same:
            deferred.assign(ours[name], Stored.of(value))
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
