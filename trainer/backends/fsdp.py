"""FSDP2, through Accelerate's plugin."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import Tensor, nn

from trainer.backends.blocks import repeated_blocks
from trainer.backends.launcher import env_flag
from trainer.backends.replicated import Backend, Piece
from trainer.config import Config
from trainer.errors import InputError
from trainer.messages import say


def make_plugin() -> FullyShardedDataParallelPlugin:
    if os.environ.get("FSDP_VERSION", "1") != "2":
        raise InputError(
            "the launcher asks for FSDP version 1, and only version 2 is supported. Launch with "
            "--config_file accelerate_configs/fsdp.yaml, or convert your file with `accelerate to-fsdp2`"
        )
    for variable in ("FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        if env_flag(variable):
            raise InputError(f"{variable.lower()} is not supported. Set it to false in the launcher's config")
    if env_flag("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        say("fsdp_cpu_ram_efficient_loading is not used: each process builds the whole model before it is sharded")
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        reshard_after_forward=os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") not in ("false", "shard_grad_op"),
        auto_wrap_policy=os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP"),
        cpu_ram_efficient_loading=False,
        # Accelerate's own recomputation draws new dropout masks, which makes the gradient wrong. Ours is used.
        activation_checkpointing=False,
    )


class FSDPBackend(Backend):
    sharded = True

    def __init__(self, accelerator: Accelerator, model: nn.Module, config: Config) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        super().__init__(accelerator, model, config)
        plugin = accelerator.state.fsdp_plugin
        known = {type(module).__name__ for module in model.modules()}
        named = [name for name in plugin.transformer_cls_names_to_wrap or [] if name]
        if missing := set(named) - known:
            raise InputError(
                f"fsdp_transformer_layer_cls_to_wrap names {', '.join(sorted(missing))}, which the model does not "
                "contain. Take the setting out, and the repeated blocks are found for you"
            )
        plugin.transformer_cls_names_to_wrap = named or _block_classes(model)
        if (policy := plugin.mixed_precision_policy) is not None:
            plugin.mixed_precision_policy = MixedPrecisionPolicy(policy.param_dtype, reduce_dtype=torch.float32)
        # A compiled root would trace FSDP's hooks; compiled blocks stay between them.
        accelerator.state.dynamo_plugin.use_regional_compilation = True
        self._add_autocast()
        for name, parameter in model.named_parameters():
            if parameter.ndim == 0:
                raise InputError(f"FSDP cannot shard the scalar parameter {name}. Give it the shape (1,)")
            # Unlike DDP, FSDP trusts that every process built the same weights.
            dist.broadcast(first := parameter.data.to(accelerator.device), src=0)
            parameter.data.copy_(first)

    def _launcher_recomputes(self) -> bool:
        return env_flag("FSDP_ACTIVATION_CHECKPOINTING")

    def attach(self, prepared: nn.Module, optimizer: Any) -> None:
        super().attach(prepared, optimizer)
        self._units: list[Any] = [module for module in prepared.modules() if hasattr(module, "reshard")]
        if not any(hasattr(parameter, "to_local") for parameter in self.parameters.values()):
            raise InputError("FSDP was asked for, but no parameter is sharded. Use accelerate_configs/fsdp.yaml")

    def describe(self) -> str:
        return f"FSDP2 in {len(self._units)} units"

    def _piece(self, tensor: Tensor) -> Piece:
        if not hasattr(tensor, "to_local"):
            return Piece.whole(tensor)
        rows, *rest = tensor.shape
        first_row = min(rows, math.ceil(rows / self.accelerator.num_processes) * self.accelerator.process_index)
        return Piece(tensor._local_tensor.detach().view(-1), tuple(tensor.shape), first_row * math.prod(rest))  # type: ignore[attr-defined]

    def weights_changed(self) -> None:
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        # Not inference mode: FSDP reuses the tensors that it gathers into, and training needs them normal.
        with torch.no_grad():
            yield self.prepared
        # With no backward pass to free them, gathered weights would outlive the next update.
        self.weights_changed()


def _block_classes(model: nn.Module) -> list[str]:
    """Classes of the repeated blocks, but not those that share a weight with a module outside them."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def self_contained(module: nn.Module) -> bool:
        inside = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
        return all(uses[key] == count for key, count in inside.items())

    kinds = dict.fromkeys(type(block) for block in repeated_blocks(model))
    return [kind.__name__ for kind in kinds if all(self_contained(m) for m in model.modules() if isinstance(m, kind))]
