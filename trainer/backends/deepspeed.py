"""DeepSpeed ZeRO 1, 2 and 3, through Accelerate's plugin.

ZeRO keeps the fp32 weights and the optimizer's state as flat partitions. Each parameter's stretch of this process's
partition is a Piece, so checkpoints are written and read in place, with no gather.
"""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor, nn

from trainer.backends.buffers import Buffers
from trainer.backends.launcher import env_flag
from trainer.backends.replicated import Backend, Piece
from trainer.config import Config
from trainer.errors import InputError, require
from trainer.messages import say

# A flat partition has lost the parameters' shapes, so only these update it as they would the parameters.
_ELEMENTWISE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SGD", "RMSprop", "Adagrad", "Adadelta")
_SCALER_FIELDS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


def file_settings() -> dict[str, Any]:
    """The launcher's deepspeed_config_file, if it has one."""
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    try:
        return {} if path == "none" else dict(json.loads(Path(path).read_text()))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read deepspeed_config_file {path}: {error}") from error


def make_plugin(config: Config, accumulation: int, precision: str) -> DeepSpeedPlugin:
    require("deepspeed", "deepspeed", "DeepSpeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if env_flag("ACCELERATE_DEEPSPEED_ZERO3_INIT"):
        say("zero3_init_flag is not used: each process builds the whole model before it is sharded")
    plugin = DeepSpeedPlugin(zero3_init_flag=False)
    settings = plugin.deepspeed_config
    for section in ("optimizer", "scheduler"):
        if section in settings:
            raise InputError(f"the DeepSpeed file's {section} section would override the trainer's own. Take it out")
    zero = settings["zero_optimization"]
    if zero.get("stage") not in (1, 2, 3):
        raise InputError(
            f"zero_stage {zero.get('stage')} shards nothing. Use 1, 2 or 3, or accelerate_configs/ddp.yaml"
        )
    for offload in ("offload_optimizer", "offload_param"):
        if zero.get(offload, {}).get("device", "none") != "none":
            raise InputError(f"{offload}_device is not supported. Set it to none in the launcher's config")
    micro = config.batch_size // (accumulation * int(os.environ.get("WORLD_SIZE", 1)))
    for key, ours in (("train_micro_batch_size_per_gpu", micro), ("train_batch_size", config.batch_size)):
        if settings.get(key, "auto") not in ("auto", ours):
            raise InputError(f'the DeepSpeed file\'s {key} is {settings[key]}, and ours is {ours}. Set it to "auto"')
        settings[key] = ours
    for dtype in ("fp16", "bf16"):
        if settings.get(dtype, {}).get("enabled", "auto") not in ("auto", precision == dtype):
            raise InputError(
                f"the DeepSpeed file's {dtype}.enabled disagrees with the mixed precision asked for, {precision}. "
                'Set it to "auto"'
            )
        settings.setdefault(dtype, {})["enabled"] = precision == dtype
    # ZeRO-2 would otherwise let a NaN into the weights under bf16.
    settings["bf16"]["check_grad_overflow"] = True
    # DeepSpeed clips inside its own step, and ignores the limit given to clip_grad_norm_.
    settings.update(gradient_accumulation_steps=accumulation, gradient_clipping=config.clip)
    # Its defaults suit billions of parameters: buckets of gigabytes, and anything under 100,000 left unsharded.
    for key, size in (("reduce_bucket_size", 50_000_000), ("stage3_param_persistence_threshold", 1_000)):
        if zero.get(key, "auto") == "auto":
            zero[key] = size
    if zero.get("stage3_prefetch_bucket_size") == "auto":
        del zero["stage3_prefetch_bucket_size"]
    return plugin


def build_models_whole() -> None:
    """Accelerate tells transformers of ZeRO-3, whose from_pretrained would then wait for ranks that wait for it."""
    require("transformers.integrations.deepspeed", "deepspeed", "DeepSpeed").unset_hf_deepspeed_config()


class _Stretch(NamedTuple):
    """Where this process's part of a parameter lies."""

    partition: Tensor
    offset: int
    length: int
    start: int


class DeepSpeedBackend(Backend):
    sharded = True

    def __init__(self, accelerator: Accelerator, model: nn.Module, config: Config) -> None:
        super().__init__(accelerator, model, config)
        self._stage = accelerator.deepspeed_plugin.zero_stage
        self._add_autocast()

    def attach(self, prepared: nn.Module, optimizer: Any) -> None:
        super().attach(prepared, optimizer)
        self._zero = self.optimizer
        self.optimizer = self._zero.optimizer
        if (kind := type(self.optimizer).__name__) not in _ELEMENTWISE:
            raise InputError(f"DeepSpeed flattens the parameters, which {kind} does not allow. Use DDP, or AdamW")
        if (stage := self.prepared.zero_optimization_stage()) != self._stage:  # type: ignore[operator]
            raise InputError(f"ZeRO-{self._stage} was asked for, and DeepSpeed set up stage {stage}")
        found = dict(self._stage3_stretches() if self._stage == 3 else self._stage12_stretches())
        self._stretches = {name: found[id(p)] for name, p in self.parameters.items() if id(p) in found}
        self._poison_bad_losses()

    def _stage12_stretches(self) -> Iterator[tuple[int, _Stretch]]:
        zero, rank = self._zero, self.accelerator.process_index
        for group, partition in enumerate(zero.single_partition_of_fp32_groups):
            begin = zero.parallel_partitioned_bit16_groups[group][rank].storage_offset()
            for parameter in zero.bit16_groups[group]:
                at = parameter.storage_offset()
                low, high = max(at, begin), min(at + parameter.numel(), begin + partition.numel())
                inside = high > low
                yield id(parameter), _Stretch(partition, (low - begin) * inside, (high - low) * inside, low - at)

    def _stage3_stretches(self) -> Iterator[tuple[int, _Stretch]]:
        for group, partition in zip(self._zero.fp16_groups, self._zero.fp32_partitioned_groups_flat, strict=True):
            for parameter in group:
                _, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
                yield id(parameter), _Stretch(partition, offset, *self._stage3_share(parameter))

    def _stage3_share(self, parameter: Any) -> tuple[int, int]:
        """Length and start, without the padding that evens out the ranks."""
        start = parameter.partition_numel() * self.accelerator.process_index
        return max(0, min(parameter.partition_numel(), parameter.ds_numel - start)), start

    def _poison_bad_losses(self) -> None:
        """DeepSpeed steps inside backward, before our guard. It skips for a NaN gradient, so make that of any flaw."""
        wrapper = self.accelerator.deepspeed_engine_wrapped
        backward, buffers = wrapper.backward, Buffers(self.model, rank=0, processes=1)

        def poisoned(loss: Tensor, **options: Any) -> None:
            flaw = buffers.merge()
            backward(loss * (1 + 0 * loss.detach() + (0 if flaw is None else flaw)), **options)

        wrapper.backward = poisoned

    def describe(self) -> str:
        return f"DeepSpeed ZeRO-{self._stage}"

    def _cut(self, name: str, flat: Tensor) -> Piece:
        _, offset, length, start = self._stretches[name]
        return Piece(flat.detach()[offset : offset + length], self.shapes[name], start)

    def _weight(self, name: str) -> Piece:
        if name in self._stretches:
            return self._cut(name, self._stretches[name].partition)
        parameter: Any = self.parameters[name]
        if self._stage < 3:
            return Piece.whole(parameter)
        length, start = self._stage3_share(parameter)
        return Piece(parameter.ds_tensor.detach()[:length], self.shapes[name], start)

    def weights_changed(self) -> None:
        """Carry the fp32 partitions over to the weights that compute."""
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        self._zero.checkpoint_event_prologue()
        for group in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(group)
        self._zero.checkpoint_event_epilogue()

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: self._cut(name, value) if isinstance(value, Tensor) and value.ndim else value
                for key, value in state.items()
            }
            for name, stretch in self._stretches.items()
            if (state := self.optimizer.state.get(stretch.partition))
        }

    def optimizer_slot(self, name: str, key: str, dtype: torch.dtype) -> Piece:
        partition = self._stretches[name].partition
        state = self.optimizer.state[partition]
        if key not in state:
            state[key] = torch.zeros_like(partition)
        return self._cut(name, state[key])

    def set_optimizer_value(self, name: str, key: str, value: Any) -> None:
        self._set_state(self.optimizer, self._stretches[name].partition, key, value)

    def scaler_state(self) -> dict[str, Any]:
        scaler = self._zero.loss_scaler
        if self.accelerator.mixed_precision != "fp16":
            return {}
        return {"scale": scaler.cur_scale} | {key: getattr(scaler, key) for key in _SCALER_FIELDS if scaler.dynamic}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        for key in self.scaler_state().keys() & state.keys():
            setattr(self._zero.loss_scaler, "cur_scale" if key == "scale" else key, state[key])

    def loss_scale(self) -> float:
        return float(self.scaler_state().get("scale", 0.0))

    def grad_norm(self, reported: Any) -> Tensor:
        # After a skipped step ZeRO-3 still reports the norm of the step before.
        return super().grad_norm(math.nan if self._zero.overflow else float(reported))

    def step_unless(self, bad: Tensor) -> bool:
        return True

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        with torch.no_grad():
            yield self.prepared
        self.weights_changed()
