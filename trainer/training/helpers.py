"""The modules that a task's functions use besides its models, such as a loss with class weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.parallel.buffers import saved_buffers
from trainer.private.modules import Norm
from trainer.task import Task
from trainer.training.loss import given_loss
from trainer.training.reach import within_reach


def helpers_of(task: Task) -> list[nn.Module]:
    """Its `modules`, and those that the functions which get a batch are, close over, name as globals or hold."""
    if task._hints.has_pure_loss:
        return []
    things = within_reach([*task.modules, given_loss(task), task.outputs, task.preview])
    return [thing for thing in things if isinstance(thing, nn.Module)]


def check_modules(task: Task) -> None:
    is_a_list = isinstance(task.modules, list | tuple | nn.ModuleList)
    if not is_a_list or not all(isinstance(module, nn.Module) for module in task.modules):
        raise InputError("the task's modules must be a list of modules, as in modules=[criterion]")
    taken = {parameter for model in (task.model, *task.frozen.values()) for parameter in model.parameters()}
    for module in task.modules:
        if not taken.isdisjoint(module.parameters()):
            raise InputError(
                f"the {type(module).__name__} among the task's modules shares weights with another of its models. "
                "Name only the parts that do not"
            )
        taken.update(module.parameters())


def trained_modules(task: Task) -> dict[str, nn.Module]:
    """By the names that they have in a checkpoint."""
    numbered = enumerate(task.modules)
    return {f"modules.{at}": module for at, module in numbered if any(p.requires_grad for p in module.parameters())}


def saved_modules(task: Task) -> dict[str, nn.Module]:
    """Also those that keep state in buffers, such as a queue of negatives. Class weights are settings."""
    keeping = {f"modules.{at}": own for at, own in enumerate(task.modules) if own.training and changeable_buffers(own)}
    return dict(sorted((keeping | trained_modules(task)).items()))


def changeable_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A norm's statistics are left out, since training does not read them."""
    return {
        name: getattr(owner, leaf)
        for name, (owner, leaf) in saved_buffers(module).items()
        if not isinstance(owner, Norm) and not type(owner).__module__.startswith("torch.nn.modules.loss")
    }


def place_helpers(helpers: list[nn.Module], models: Iterable[nn.Module], device: torch.device) -> None:
    """`models` are placed by others, and a helper may contain them."""
    taken = {module for model in models for module in model.modules()}
    for helper in helpers if device.type != "cpu" else ():
        _place(helper, taken, device)


def _place(module: nn.Module, taken: set[nn.Module], device: torch.device) -> None:
    if taken.isdisjoint(module.modules()):
        module.to(device)
    elif module not in taken:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
        for child in module.children():
            _place(child, taken, device)
