"""`Task(frozen=...)`: models that the loss uses and the run neither trains nor saves."""

import torch
from torch import nn

from trainer.data.fingerprint import digest
from trainer.errors import InputError
from trainer.lazy.deferred import real
from trainer.parallel.models import Models
from trainer.parallel.strategy import Strategy
from trainer.task import Task


def check_frozen(task: Task) -> None:
    if not hasattr(task.frozen, "items") or not all(isinstance(m, nn.Module) for m in task.frozen.values()):
        raise InputError('the task\'s frozen must map names to modules, as in frozen={"teacher": teacher}')


def freeze(task: Task) -> None:
    trainable = {parameter for parameter in task.model.parameters() if parameter.requires_grad}
    for name, module in task.frozen.items():
        if not trainable.isdisjoint(module.parameters()):
            raise InputError(f"the frozen {name} shares weights with the model that trains. Give it a copy.deepcopy")
        module.requires_grad_(False).eval()


def fingerprint(module: nn.Module) -> str:
    tensors = (real(tensor) for tensor in module.state_dict().values() if isinstance(tensor, torch.Tensor))
    return digest(tensor.to_dense().contiguous().reshape(-1).view(torch.uint8) for tensor in tensors)


def norms(strategy: Strategy) -> torch.Tensor:
    """Of this process's part of each tensor: a sign of change that costs one pass on the device."""
    tensors = [piece.data for piece in strategy.weights().values() if piece.data.is_floating_point()]
    device = strategy.accelerator.device  # offloaded weights are not where their buffers are
    found = [torch.linalg.vector_norm(tensor).float().to(device) for tensor in tensors]
    return torch.stack(found).nan_to_num().cpu() if found else torch.empty(0)


class FrozenModels:
    def __init__(self, task: Task, models: Models) -> None:
        seen = set(task.model.parameters())
        for name, module in task.frozen.items():
            if models.first.sharded and not seen.isdisjoint(module.parameters()):
                raise InputError(
                    f"the frozen {name} shares weights with another model, and {models.strategy_name} cannot shard "
                    "them twice. Give it a copy.deepcopy"
                )
            seen.update(module.parameters())
        self.strategies = {name: models.place_frozen(module) for name, module in task.frozen.items()}
        self._norms = {name: norms(strategy) for name, strategy in self.strategies.items()}

    def refuse_changes(self) -> None:
        for name, strategy in self.strategies.items():
            if not torch.equal(norms(strategy), self._norms[name]):
                raise InputError(
                    f"the frozen {name} has changed during the run, and a resume would lose that. Leave it in eval "
                    f"mode and as it is, or else prepare it in the loop and name it in run.restore, as in {name}={name}"
                )
