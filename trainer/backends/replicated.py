"""One process or DDP, where each process holds the whole state. The sharded backends override what differs."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from trainer.backends import cpu_step, tuning
from trainer.backends.blocks import (
    norms_with_statistics,
    recomputing,
    repeated_blocks,
    replaced_forward,
    with_fp32_weights,
)
from trainer.backends.buffers import saved_buffers
from trainer.config import Config
from trainer.errors import InputError


@dataclass
class Piece:
    """A live view of this process's part of a tensor."""

    data: Tensor
    shape: tuple[int, ...]
    start: int | None = None
    """Where `data` begins in the row-major flattening of the tensor; None if every process holds all of it."""

    @staticmethod
    def whole(tensor: Tensor) -> "Piece":
        return Piece(tensor.detach(), tuple(tensor.shape))


class Backend:
    """Made before `accelerator.prepare` and attached after it. It names tensors as the plain model does."""

    sharded = False

    def __init__(self, accelerator: Accelerator, model: nn.Module, config: Config) -> None:
        self.accelerator, self.model = accelerator, model
        self.shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self.aliases = _aliases(model)
        self._buffers = saved_buffers(model)
        self._patches = ExitStack()
        self._patches.enter_context(tuning.tuned(accelerator, model, config, self.sharded))
        # Accelerate puts autocast on the model itself; this takes it off again at the end.
        self._patches.enter_context(replaced_forward(model, model.forward))
        self._patches.callback(_forget_preparation, model)
        if config.activation_checkpointing or self._launcher_recomputes():
            if not (blocks := repeated_blocks(model)):
                raise InputError(
                    "--activation-checkpointing found no repeated blocks. Keep the model's layers in an "
                    "nn.ModuleList or nn.Sequential, or drop the flag"
                )
            for block in blocks:
                self._patches.enter_context(replaced_forward(block, recomputing(block)))

    def _launcher_recomputes(self) -> bool:
        return False

    def _add_autocast(self) -> None:
        """FSDP and DeepSpeed only cast the weights. This lets the model take and return fp32, as under DDP."""
        if (precision := self.accelerator.mixed_precision) != "no":
            dtype = torch.bfloat16 if precision == "bf16" else torch.float16
            autocast = torch.autocast(self.accelerator.device.type, dtype)
            forward = convert_outputs_to_fp32(autocast(self.model.forward))
            self._patches.enter_context(replaced_forward(self.model, forward))
            for norm in norms_with_statistics(self.model):
                self._patches.enter_context(replaced_forward(norm, with_fp32_weights(norm)))

    def attach(self, prepared: nn.Module, optimizer: Any) -> None:
        self.prepared = prepared
        self.optimizer = optimizer.optimizer
        self.parameters = {name: self.model.get_parameter(name) for name in self.shapes}
        self._fused = all(group.get("fused") for group in self.optimizer.param_groups)
        if self.accelerator.device.type == "cpu" and not self.sharded and self.accelerator.scaler is None:
            self._patches.enter_context(cpu_step.shortened(self.accelerator, self.optimizer))
        tuning.remember_signature(self.optimizer)
        if not self.sharded and self.accelerator.use_distributed:
            _spend_unused_parameter_warning(self.accelerator.device)

    def close(self) -> None:
        self._patches.close()

    def describe(self) -> str:
        return "DDP" if self.accelerator.use_distributed else "single"

    def weights(self) -> dict[str, Piece]:
        """Parameters, at the precision that the optimizer keeps, and saved buffers. A tied tensor appears once."""
        pieces = {name: self._weight(name) for name in self.parameters}
        return pieces | {name: Piece.whole(getattr(*place)) for name, place in self._buffers.items()}

    def _weight(self, name: str) -> Piece:
        return self._piece(self.parameters[name])

    def _piece(self, tensor: Tensor) -> Piece:
        return Piece.whole(tensor)

    def weights_changed(self) -> None:
        """Call after writing into the pieces of `weights`."""

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """For each parameter, its state: a Piece for what is shaped like the parameter, else the value itself."""
        return {
            name: {key: self._piece(value) if _is_like(value, parameter) else value for key, value in state.items()}
            for name, parameter in self.parameters.items()
            if (state := self.optimizer.state.get(parameter))
        }

    def optimizer_slot(self, name: str, key: str, dtype: torch.dtype) -> Piece:
        """Room for a state tensor shaped like the parameter."""
        parameter = self.parameters[name]
        # With the parameter's own strides: fused AdamW updates wrongly, without a word, when they differ.
        slot = self.optimizer.state[parameter][key] = torch.zeros_like(parameter, dtype=dtype)
        return self._piece(slot)

    def set_optimizer_value(self, name: str, key: str, value: Any) -> None:
        self._set_state(self.optimizer, self.parameters[name], key, value)

    @staticmethod
    def _set_state(optimizer: Any, parameter: Tensor, key: str, value: Any) -> None:
        on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        if isinstance(value, Tensor):
            value = value.to(parameter.device if on_device or key != "step" else "cpu", copy=True)
        optimizer.state[parameter][key] = value

    def scaler_state(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        return {} if scaler is None else dict(scaler.state_dict())

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if (scaler := self.accelerator.scaler) is not None:
            ours = scaler.state_dict()
            scaler.load_state_dict(ours | {key: value for key, value in state.items() if key in ours})

    def loss_scale(self) -> Tensor | float:
        """fp16's current scale, without waiting for the device; 0 when the loss is not scaled."""
        scaler = self.accelerator.scaler
        return 0.0 if scaler is None else scaler._scale.clone()

    def grad_norm(self, reported: Any) -> Tensor:
        return torch.as_tensor(reported, device=self.accelerator.device)

    def step_unless(self, bad: Tensor) -> bool:
        """Whether to call `optimizer.step`. Where it can, the optimizer skips by itself, so that nothing waits."""
        if (scaler := self.accelerator.scaler) is not None:
            for found_inf in scaler._found_inf_per_device(self.optimizer).values():
                found_inf.add_(bad).clamp_(max=1)
            return True
        if self._fused and not self.sharded:
            self.optimizer.found_inf = bad.float()
            return True
        return not bad

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """The module to call for evaluation, with no graph kept."""
        with torch.inference_mode():
            yield self.model
        _release_inference_tensors(self.model)


def _release_inference_tensors(model: nn.Module) -> None:
    """A table or mask that a module cached during evaluation would crash the next backward pass."""

    def is_stuck(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_inference()

    for module in model.modules():
        holders = [vars(module), *(value for value in vars(module).values() if isinstance(value, dict))]
        for holder in holders:
            for key, value in list(holder.items()):
                if is_stuck(value):
                    holder[key] = value.clone()
                elif type(value) in (tuple, list) and any(map(is_stuck, value)):
                    holder[key] = type(value)(item.clone() if is_stuck(item) else item for item in value)


def _is_like(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape == parameter.shape


def _aliases(model: nn.Module) -> dict[str, str]:
    """For each further name of a tied tensor, its first name."""
    first: dict[int, str] = {}
    aliases = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and first.setdefault(id(tensor), name) != name:
            aliases[name] = first[id(tensor)]
    return aliases


def _forget_preparation(model: nn.Module) -> None:
    """So that the same model can be trained again."""
    for mark in ("_is_accelerate_prepared", "_original_forward"):
        model.__dict__.pop(mark, None)


def _spend_unused_parameter_warning(device: torch.device) -> None:
    """DDP advises once, from C++, to turn off a setting that exact resume needs. Let it do so unheard."""
    throwaway = nn.parallel.DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True)
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        throwaway(torch.ones(1, device=device)).backward()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null)
