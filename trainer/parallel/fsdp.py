"""FSDP2, through Accelerate's plugin."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import Tensor, nn

from trainer.config import Config
from trainer.devices.device import free_memory
from trainer.errors import InputError
from trainer.lazy import deferred_models
from trainer.lazy.deferred import Deferred
from trainer.lazy.stored import Stored
from trainer.messages import say, warn
from trainer.parallel.blocks import refuse_sparse, repeated_blocks
from trainer.parallel.mesh import Mesh
from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Strategy
from trainer.private.distributed import gathered, settle_gradient_types
from trainer.private.modules import allocate_meta_parameters
from trainer.process.launcher import asked_strategy, env_flag
from trainer.scoped import replaced

_BY_BLOCKS = "TRANSFORMER_BASED_WRAP"
# With fewer parameters than this, gathering them all at once costs no memory to speak of.
_WORTH_SEVERAL_UNITS = 10_000_000
# Of the free memory, the most that a model's whole weights may take during an evaluation.
_GATHERED_SHARE = 1 / 3


def offloads() -> bool:
    return asked_strategy() == "FSDP" and env_flag("FSDP_OFFLOAD_PARAMS")


def refuse_unsupported_settings() -> None:
    if os.environ.get("FSDP_VERSION", "1") != "2":
        raise InputError(
            "the launcher asks for FSDP version 1, and only version 2 is supported. Launch with "
            "--config_file accelerate_configs/fsdp.yaml, or convert your file with `accelerate to-fsdp2`"
        )
    if env_flag("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        raise InputError(
            "fsdp_activation_checkpointing_offload is not supported. Set it to false in the launcher's config"
        )


def make_plugin(on_cpu: bool) -> FullyShardedDataParallelPlugin:
    from torch.distributed.fsdp import CPUOffloadPolicy

    if env_flag("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        say("fsdp_cpu_ram_efficient_loading is not used: with trainer.deferred_init each process loads its shard alone")
        # Or transformers would leave the weights of every process but the first empty.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    if (policy := os.environ.get("FSDP_AUTO_WRAP_POLICY", _BY_BLOCKS)) == "SIZE_BASED_WRAP":
        # Accelerate would also make a unit of each large ModuleList, which FSDP refuses.
        say("SIZE_BASED_WRAP is not used: the model's repeated blocks are the units")
        policy = _BY_BLOCKS
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        reshard_after_forward=os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") not in ("false", "shard_grad_op"),
        auto_wrap_policy=policy,
        cpu_ram_efficient_loading=False,
        cpu_offload=CPUOffloadPolicy(pin_memory=not on_cpu) if offloads() else False,
        # Accelerate's own recomputation draws new dropout masks, which makes the gradient wrong. Ours is used.
        activation_checkpointing=False,
    )


class FSDP(Strategy):
    sharded = True
    _is_evaluating = False

    def adapt(self, config: Config, is_first: bool) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        super().adapt(config, is_first)
        plugin = self.accelerator.state.fsdp_plugin
        known = {type(module).__name__ for module in self.model.modules()}
        named = set(filter(None, plugin.transformer_cls_names_to_wrap or []))
        if is_first and (missing := named - known):
            raise InputError(
                f"fsdp_transformer_layer_cls_to_wrap names {', '.join(sorted(missing))}, which the model does not "
                "contain. Take the setting out, and the repeated blocks are found for you"
            )
        self._unit_classes = sorted(named & known) or _block_classes(self.model)
        if not self._unit_classes and sum(p.numel() for p in self.parameters.values()) >= _WORTH_SEVERAL_UNITS:
            warn(
                f"FSDP found no repeated blocks in {type(self.model).__name__}, so each step gathers all its weights "
                "at once. Give the blocks a class of their own, and keep them in an nn.ModuleList or nn.Sequential"
            )
        if (policy := plugin.mixed_precision_policy) is not None:
            plugin.mixed_precision_policy = MixedPrecisionPolicy(policy.param_dtype, reduce_dtype=torch.float32)
        if is_first:
            self._patches.enter_context(_assignable_shards())
        refuse_sparse(self.model, "FSDP")
        for name, parameter in self.parameters.items():
            if parameter.ndim == 0:
                raise InputError(f"FSDP cannot shard the scalar parameter {name}. Give it the shape (1,)")

    def _agree_on_the_weights(self, given: nn.Module) -> None:
        """Unlike DDP, FSDP trusts that every process built the same."""
        for parameter in given.parameters():
            if not isinstance(parameter, Deferred) and not hasattr(parameter, "to_local"):
                dist.broadcast(first := parameter.data.to(self.accelerator.device), src=0)
                parameter.data.copy_(first)
        seeds = deferred_models.seeds_of(given)
        if not self.ranks.everywhere(seeds == self.ranks.on_main(lambda: seeds)):
            raise InputError(
                f"the processes seeded the deferred {type(self.model).__name__} differently, so its shards would not "
                "be those of one model. Leave the seed to the trainer, or give every process the same"
            )

    def _launcher_recomputes(self) -> bool:
        return env_flag("FSDP_ACTIVATION_CHECKPOINTING")

    def prepare(self, given: nn.Module, optimizers: list[Any]) -> list[Any]:
        plugin = self.accelerator.state.fsdp_plugin
        if plugin.ignored_modules is not None:  # Accelerate moves those to the device as they are
            deferred_models.make_whole(given)
        self._agree_on_the_weights(given)
        first_values = deferred_models.take_values(given, lambda p: torch.empty(p.shape, dtype=p.dtype, device="meta"))
        with ExitStack() as stack:
            stack.enter_context(replaced(plugin, "transformer_cls_names_to_wrap", self._unit_classes))
            if _shares_its_embedding_widely(given):  # Accelerate would put it into two units. Unseen, it is the root's
                for name in ("get_input_embeddings", "get_output_embeddings"):
                    stack.enter_context(replaced(given, name, lambda: None))
            # Older releases of Accelerate take a model only with an optimizer. The loop's own are prepared afterwards.
            prepared = Accelerator.prepare(self.accelerator, given, torch.optim.SGD([{"params": []}]))[0]
        if first_values:
            self._fill_shards(given, first_values)
        self.attach(prepared)
        return []

    def _fill_shards(self, given: nn.Module, first_values: dict[str, Stored]) -> None:
        allocate_meta_parameters(given, self.state_device)
        for name, values in first_values.items():
            parameter = given.get_parameter(name)
            if self.skips_first_weights and parameter.requires_grad:
                Piece.of(parameter).data.fill_(torch.nan)
            else:
                Piece.of(parameter).fill_from(values)

    @property
    def state_device(self) -> torch.device:
        return torch.device("cpu") if offloads() else self.accelerator.device

    @property
    def survives_errors(self) -> bool:
        """Older releases of torch cannot clear up after a pass that was cut off."""
        return hasattr(self._units[0], "reset_iter_state")

    @contextmanager
    def trying(self) -> Iterator[None]:
        with super().trying(), self._recovering():
            yield

    @contextmanager
    def looking(self) -> Iterator[nn.Module]:
        with self._recovering(), super().looking() as model:
            yield model

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.survives_errors:
                self._units[0].reset_iter_state()
            raise
        finally:
            self.release()

    def trial_gradients(self, loss: Tensor) -> list[Tensor]:
        loss.backward()
        return list(self.gradients().values())

    def place_frozen(self) -> None:
        self.prepare(self.model, [])

    def attach(self, prepared: nn.Module) -> None:
        super().attach(prepared)
        self._units: list[Any] = [module for module in prepared.modules() if hasattr(module, "reshard")]
        if not self._units:
            raise InputError("FSDP was asked for, but no parameter is sharded. Use accelerate_configs/fsdp.yaml")
        self._patches.callback(self.model.register_forward_hook(self._after_forward).remove)

    def _after_forward(self, *_: Any) -> None:
        """With no backward pass to follow, whole copies would stay, and the loop's edits would go into those."""
        if not self._is_evaluating and not (torch.is_grad_enabled() and self.trained):
            self.release()

    def _include_trainable(self) -> None:
        self.release()
        settle_gradient_types(self._units)

    def describe(self) -> str:
        sharded = (parameter for parameter in self.parameters.values() if hasattr(parameter, "to_local"))
        mesh = next(map(Mesh.of, sharded), Mesh())
        parts = [f"FSDP2 in {len(self._units)} units"]
        if mesh.replicas > 1:
            parts.append(f"{mesh.replicas} replicas of {mesh.shards} shards")
        if offloads():
            parts.append("offloaded")
        return ", ".join(parts)

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def weights_changed(self) -> None:
        self.release()

    def runs_alone(self) -> bool:
        whole = sum(parameter.nbytes for parameter in self.parameters.values())
        return whole < _GATHERED_SHARE * free_memory(self.accelerator.device)

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        # The root is gathered in any case: `generate` calls layers of it without passing through its forward.
        with gathered(self._units, len(self._units) if alone else 1), replaced(self, "_is_evaluating", True):
            yield self.prepared
        self.release()


@contextmanager
def _assignable_shards() -> Iterator[None]:
    """`parameter.data = ...` on a sharded parameter is lost without a word. This makes it a copy into the shard."""
    from torch.distributed.tensor import DTensor

    usual: Any = Tensor.data

    def assign(tensor: Any, value: Any) -> None:
        if isinstance(tensor, nn.Parameter) and (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
            tensor.detach().copy_(value.detach())
        else:
            usual.__set__(tensor, value)

    with patch.object(DTensor, "data", property(usual.__get__, assign)):
        yield


def _shares_its_embedding_widely(model: Any) -> bool:
    """With more than its head, as T5 does with its encoder and decoder; or from inside a wrapper of peft's."""
    ends = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    weight = getattr(ends[0], "weight", None)
    if weight is not None and not isinstance(weight, nn.Parameter):
        return True
    others = (module for module in model.modules() if module not in ends)
    return any(parameter is weight for module in others for parameter in module.parameters(recurse=False))


def _block_classes(model: nn.Module) -> list[str]:
    """Classes of the repeated blocks, but not those that share a weight with a module outside them."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def self_contained(module: nn.Module) -> bool:
        inside = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
        return all(uses[key] == count for key, count in inside.items())

    kinds = dict.fromkeys(type(block) for block in repeated_blocks(model))
    return [kind.__name__ for kind in kinds if all(self_contained(m) for m in model.modules() if isinstance(m, kind))]
