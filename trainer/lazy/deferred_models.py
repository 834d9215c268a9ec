"""Gives the deferred tensors of a model their memory: all of it, or under FSDP this process's shard."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainer.errors import InputError
from trainer.lazy import deferred, recording
from trainer.lazy.deferred import Deferred
from trainer.lazy.stored import Stored
from trainer.private.tensors import PARAMETER_MARK


def is_deferred(model: nn.Module) -> bool:
    return any(isinstance(parameter, Deferred) for parameter in model.parameters())


def refuse_meta(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise InputError(
                f"{name} of {type(model).__name__} is on the meta device, which has lost its first values. Build the "
                "model inside `with trainer.deferred_init():` instead"
            )


def seeds_of(model: nn.Module) -> str:
    """It is the same on processes that would draw the same first weights."""
    writers = [parameter.memory.writer for parameter in model.parameters() if isinstance(parameter, Deferred)]
    return recording.seeds_of([step for writer in writers for step in recording.history(writer)])


def make_whole(model: nn.Module) -> None:
    _replace_parameters(model, deferred.real)
    _make_the_rest(model)


def take_values(model: nn.Module, placeholder: Callable[[Tensor], Tensor]) -> dict[str, Stored]:
    """The first values of the deferred parameters, which give way to placeholders. Buffers are made whole."""
    named = model.named_parameters()
    values = {name: deferred.stored(parameter) for name, parameter in named if isinstance(parameter, Deferred)}
    _replace_parameters(model, placeholder)
    _make_the_rest(model)
    return values


def _replace_parameters(model: nn.Module, new_data: Callable[[Tensor], Tensor]) -> None:
    new: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(old, Deferred):
                if old not in new:
                    new[old] = nn.Parameter(new_data(old), old.requires_grad)
                    vars(new[old]).update({k: v for k, v in vars(old).items() if k not in ("memory", PARAMETER_MARK)})
                    vars(old)["replaced_by"] = new[old]  # for an optimizer that holds it
                setattr(module, name, new[old])


def _make_the_rest(model: nn.Module) -> None:
    """Buffers, and tensors that modules keep as plain attributes."""

    def made(value: Any) -> Any:
        if not isinstance(value, Deferred) or isinstance(value, nn.Parameter):
            return value
        value.memory.real = recording.storage_of(value.memory)  # so that tensors which shared it still do
        return tensors.setdefault(value, deferred.real(value))

    tensors: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
            if isinstance(value, Deferred):
                setattr(module, name, made(value))
