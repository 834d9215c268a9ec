"""What a run needs of one model under any launch. Single, DDP, FSDP and DeepSpeed each implement it."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from trainer.config import Config
from trainer.devices import cpu_linear, recurrent
from trainer.devices.precision import refuse_scaling_half_weights, with_tf32
from trainer.errors import InputError
from trainer.parallel.blocks import (
    norms_with_statistics,
    recomputing,
    repeated_blocks,
    repeated_sequences,
    with_fp32_weights,
)
from trainer.parallel.buffers import Buffers, saved_buffers
from trainer.parallel.naming import StateDictNames, state_dict_names
from trainer.parallel.optimizer import is_shaped_like
from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks
from trainer.private.accelerator import forget_preparation
from trainer.private.optimizers import scale_of
from trainer.process.allocator import keep_freed_memory
from trainer.scoped import replaced


class Strategy(Protocol):
    """Made before `accelerator.prepare` and attached after it. It names tensors as the plain model does.

    The methods with a body suit a process that holds the whole model, and a strategy overrides those that do not.
    """

    accelerator: Accelerator
    ranks: Ranks
    model: nn.Module
    prepared: nn.Module
    """What the loop calls: the model, or a wrapper around it."""
    parameters: dict[str, Tensor]
    shapes: dict[str, tuple[int, ...]]
    frozen: set[str]
    """As the model was built."""
    trained: set[str]
    """The parameters whose gradients the launch combines: all that have ever been trainable."""
    names: StateDictNames
    buffers: Buffers
    _patches: ExitStack

    sharded: bool = False
    keeps_gradients: bool = True
    """Whether they stand in each parameter's `grad` after the backward pass."""
    can_be_split_anew: bool = True
    """Whether the accumulation may change after `prepare`."""
    may_reuse_gradients: bool = False
    """Whether the loop holds on to no gradient after `zero_grad`."""
    skips_first_weights: bool = False
    """Whether a checkpoint replaces the trained weights before the loop reads them. Until then they are NaN."""
    uses_every_parameter: bool = False
    """Whether each step is known to give every trained weight a gradient."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, ranks: Ranks) -> None:
        self.accelerator, self.ranks, self.model, self.prepared = accelerator, ranks, model, model
        self.parameters = dict(model.named_parameters())
        self.shapes = {name: tuple(getattr(p, "ds_shape", p.shape)) for name, p in self.parameters.items()}  # ZeRO-3's
        self.frozen = {name for name, parameter in self.parameters.items() if not parameter.requires_grad}
        self.names, self.buffers, self._patches = state_dict_names(model), Buffers(model, ranks), ExitStack()

    @abstractmethod
    def prepare(self, given: nn.Module, optimizers: list[Any]) -> list[Any]:
        """Prepare the model, or a module around it, and return those of its optimizers that this prepared too."""

    @abstractmethod
    def describe(self) -> str:
        """For the start line and config.json."""

    def adapt(self, config: Config, is_first: bool) -> None:
        """Change how the model runs, until `close`. The launch's settings must fit the run's first model."""
        device, precision = self.accelerator.device, self.accelerator.mixed_precision
        if device.type == "cuda":
            self._patches.enter_context(with_tf32())
        if device.type == "cpu":
            keep_freed_memory(self.sharded)
            if precision == "no" and not config.compile and cpu_linear.is_faster():
                self._patches.enter_context(cpu_linear.through_onednn(self.model))
        for parameter in self.model.parameters() if self.sharded else ():  # shards are cut from the row-major layout
            parameter.data = parameter.data.contiguous()
        # Accelerate puts autocast on the model itself; this takes it off again at the end.
        self._replace_forward(self.model, self.model.forward)
        self._patches.callback(forget_preparation, self.model)
        if self.accelerator.scaler is not None and device.type != "cpu":
            refuse_scaling_half_weights(self.parameters.items())
        self._patches.enter_context(recurrent.adapted(self.model, device, precision))
        if config.activation_checkpointing or self._launcher_recomputes():
            if not (blocks := repeated_blocks(self.model) or repeated_sequences(self.model)) and is_first:
                raise InputError(
                    "--activation-checkpointing found no repeated blocks. Keep two or more blocks of one class in an "
                    "nn.ModuleList or nn.Sequential, or drop the flag"
                )
            for block in blocks:
                self._replace_forward(block, recomputing(block))
        if self.sharded:
            self._add_autocast()

    def _replace_forward(self, module: nn.Module, forward: Any) -> None:
        self._patches.enter_context(replaced(module, "forward", forward))

    def _launcher_recomputes(self) -> bool:
        return False

    def _add_autocast(self) -> None:
        """FSDP and DeepSpeed only cast the weights. This lets the model take and return fp32, as under DDP."""
        if (precision := self.accelerator.mixed_precision) != "no":
            dtype = torch.bfloat16 if precision == "bf16" else torch.float16
            autocast = torch.autocast(self.accelerator.device.type, dtype)
            self._replace_forward(self.model, convert_outputs_to_fp32(autocast(self.model.forward)))
            for norm in norms_with_statistics(self.model):
                self._replace_forward(norm, with_fp32_weights(norm))

    def place_frozen(self) -> None:
        """In place, since the loss holds the module itself."""
        self.attach(self.model.to(self.accelerator.device))
        self._add_autocast()

    def attach(self, prepared: nn.Module) -> None:
        self.prepared = prepared
        for name, old in self.parameters.items():
            path, _, leaf = name.rpartition(".")
            if (new := getattr(self.model.get_submodule(path), leaf)) is not old:
                # An optimizer that was made earlier still holds the old one.
                self.parameters[name] = vars(old)["replaced_by"] = new
        self.trained = {name for name, parameter in self.parameters.items() if parameter.requires_grad}

    def train_also(self, names: set[str]) -> None:
        self.trained |= names
        with _trainable([self.parameters[name] for name in self.trained]):
            self._include_trainable()

    def _include_trainable(self) -> None:
        """Called while all of `trained` require a gradient."""
        return

    def allow_frozen_passes(self) -> None:
        """For a loop that freezes one model while it trains another."""
        return

    def close(self) -> None:
        self._patches.close()

    @property
    def state_device(self) -> torch.device:
        """Where the optimizer works."""
        return self.accelerator.device

    def weights(self) -> dict[str, Piece]:
        """Parameters, at the precision that the optimizer keeps, and saved buffers. A tied tensor appears once."""
        pieces = {name: self._weight(name) for name in self.parameters}
        buffers = {name: getattr(*place) for name, place in saved_buffers(self.model).items()}
        return pieces | {name: Piece.of(buffer) for name, buffer in buffers.items() if not buffer.is_sparse}

    def _weight(self, name: str) -> Piece:
        return Piece.of(self.parameters[name])

    def gradients(self) -> dict[str, Tensor]:
        held = self.parameters if self.keeps_gradients else {}
        return {name: parameter.grad for name, parameter in held.items() if parameter.grad is not None}

    def weights_changed(self) -> None:
        """Call after writing into the pieces of `weights`."""
        return

    def release(self) -> None:
        """Drop whole copies of sharded weights, which an update would leave stale."""
        return

    def refuse_outside_changes(self) -> None:
        """Raise if the loop has written into weights in a way that the strategy would lose."""
        return

    def refuse_a_copy(self, name: str, shapes: list[tuple[int, ...]]) -> None:
        """Raise if an object with tensors of these shapes is a copy of the weights that a loop could not update."""
        return

    def is_trained_by(self, optimizer: Any) -> bool:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return any(id(parameter) in held for parameter in self.parameters.values())

    def optimizer_state(self, optimizer: Any) -> dict[str, dict[str, Any]]:
        """For each parameter, its state: a Piece for what is shaped like the parameter, else the value itself."""
        return {
            name: {key: Piece.of(value) if is_shaped_like(value, parameter) else value for key, value in state.items()}
            for name, parameter in self.parameters.items()
            if (state := optimizer.state.get(parameter))
        }

    def optimizer_slot(self, optimizer: Any, name: str, key: str, dtype: torch.dtype) -> Piece:
        """Room for a state tensor shaped like the parameter."""
        parameter = self.parameters[name]
        # With the parameter's own strides: fused AdamW updates wrongly, without a word, when they differ.
        slot = optimizer.state[parameter][key] = torch.zeros_like(parameter, dtype=dtype)
        return Piece.of(slot)

    def set_optimizer_value(self, optimizer: Any, name: str, key: str, value: Any) -> None:
        holder = self._state_holder(name)
        on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        if isinstance(value, Tensor):
            value = value.to(holder.device if on_device or key != "step" else "cpu", copy=True)
        optimizer.state[holder][key] = value

    def _state_holder(self, name: str) -> Tensor:
        return self.parameters[name]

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
        return 0.0 if scaler is None else scale_of(scaler)

    def grad_norm(self, reported: Any) -> Tensor:
        whole = reported.full_tensor() if hasattr(reported, "full_tensor") else reported
        return torch.as_tensor(whole, dtype=torch.float32, device=self.accelerator.device)

    @property
    def survives_errors(self) -> bool:
        """Whether the run can go on after an error inside `trying`."""
        return True

    @contextmanager
    def trying(self) -> Iterator[None]:
        """For a pass that is no part of a step."""
        try:
            yield
        finally:
            self.model.zero_grad()

    def trial_gradients(self, loss: Tensor) -> list[Tensor]:
        """Inside `trying`. They bypass `grad`, whose hooks would tell DDP."""
        trained = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        return list(torch.autograd.grad(loss, trained, materialize_grads=True))

    @contextmanager
    def looking(self) -> Iterator[nn.Module]:
        """For a forward pass between two steps, which may fail. Gradients stay as they are."""
        with self.evaluating(alone=False) as model:
            yield model

    def runs_alone(self) -> bool:
        """Whether `evaluating(alone=True)` is possible, in which a forward pass needs no other process."""
        return True

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        """The module to evaluate. Its own methods, such as `generate`, work."""
        yield self.model


@contextmanager
def _trainable(parameters: list[Tensor]) -> Iterator[None]:
    resting = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    yield
    for parameter in resting:
        parameter.requires_grad_(False)
