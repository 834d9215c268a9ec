"""DeepSpeed ZeRO 1, 2 and 3.

ZeRO keeps the fp32 weights and the optimizer's state as flat partitions. Each parameter's stretch of this process's
partition is a Piece, so checkpoints are written and read in place, with no gather.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.config import Config
from trainer.errors import InputError, listing
from trainer.lazy import deferred_models
from trainer.parallel.blocks import refuse_sparse
from trainer.parallel.deepspeed_plugin import FIXED_AT_THE_START, ONE_OPTIMIZER, zero_offloads
from trainer.parallel.optimizer import PreparedZeroOptimizer, follow_replacements, parts_of
from trainer.parallel.piece import Piece
from trainer.parallel.strategy import Strategy
from trainer.private.zero import before_each_partitioning, refresh_from_master_weights
from trainer.process.host import quiet_logger

# A flat partition has lost the parameters' shapes, so only these update it as they would the parameters. All but the
# last treat each element alone.
_FOR_PARTITIONS = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SGD", "RMSprop", "Adagrad", "Adadelta", "FastMuon")
_SCALER_FIELDS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Stretch(NamedTuple):
    """Where this process's part of a parameter lies."""

    partition: Tensor
    offset: int
    length: int
    start: int


class DeepSpeed(Strategy):
    sharded = True
    keeps_gradients = False
    can_be_split_anew = False

    _stretches: dict[str, _Stretch]
    engine: Any
    _zero: Any = None

    @property
    def _stage(self) -> int:
        return int(self.accelerator.deepspeed_plugin.zero_stage)

    def adapt(self, config: Config, is_first: bool) -> None:
        quiet_logger("DeepSpeed")
        refuse_sparse(self.model, "DeepSpeed")
        super().adapt(config, is_first)

    def prepare(self, given: nn.Module, optimizers: list[Any]) -> list[Any]:
        kind = type(self.model).__name__
        if not optimizers:
            self.place_frozen()
            return []
        if len(optimizers) > 1:
            raise InputError(ONE_OPTIMIZER)
        own = set(given.parameters())
        if not any(parameter.requires_grad for parameter in own):
            raise InputError(f"{kind} has an optimizer and is frozen. {FIXED_AT_THE_START}")
        if not all(own.issuperset(group["params"]) for group in optimizers[0].param_groups):
            raise InputError(
                f"under DeepSpeed the optimizer of {kind} cannot hold parameters of anything else. Make them part "
                "of that model, give each model its own optimizer, or use accelerate_configs/fsdp.yaml"
            )
        for part in parts_of(optimizers[0]):
            if (name := type(part).__name__) not in _FOR_PARTITIONS:
                raise InputError(f"DeepSpeed flattens the parameters, which {name} does not allow. Use DDP, or AdamW")
        self.accelerator.deepspeed_engine_wrapped = None  # or Accelerate warns that it knows one engine only
        with self._made_one_by_one(given):
            follow_replacements(optimizers[0])
            engine, optimizer = Accelerator.prepare(self.accelerator, given, *optimizers)
        self.attach(engine)
        return [PreparedZeroOptimizer(optimizer.optimizer)]

    def _made_one_by_one(self, given: nn.Module) -> AbstractContextManager[None]:
        """A deferred parameter is empty until ZeRO-3 comes to cut it up, and only the main process needs its values."""
        by_name = deferred_models.take_values(given, lambda parameter: torch.empty(0, dtype=parameter.dtype))
        first_values: dict[Tensor, Any] = {given.get_parameter(name): values for name, values in by_name.items()}

        def fill(parameter: Tensor) -> None:
            if (values := first_values.pop(parameter, None)) is not None:
                parameter.data = parameter.new_zeros(values.shape)
                if self.skips_first_weights and parameter.requires_grad:
                    parameter.data.fill_(math.nan)
                elif self.ranks.is_main:
                    values.read_into(parameter.data)

        return before_each_partitioning(fill) if first_values else nullcontext()

    def place_frozen(self) -> None:
        """Only ZeRO-3 shards weights. It does so with hooks on the module itself, so the engine is never called."""
        if self._stage == 3:
            self.accelerator.deepspeed_engine_wrapped = None
            with self._made_one_by_one(self.model):
                self.engine = Accelerator.prepare(self.accelerator, self.model)
        self._stretches = {}
        Strategy.attach(self, self.model if self._stage == 3 else self.model.to(self.accelerator.device))

    def attach(self, prepared: nn.Module) -> None:
        super().attach(prepared)
        self.engine = prepared
        # The engine's own two leave its `training` as it is, and a loss reads that.
        vars(prepared).update(train=MethodType(nn.Module.train, prepared), eval=MethodType(nn.Module.eval, prepared))
        prepared.training = self.model.training
        self._zero = self.engine.optimizer
        if (stage := self.engine.zero_optimization_stage()) != self._stage:
            raise InputError(f"ZeRO-{self._stage} was asked for, and DeepSpeed set up stage {stage}")
        found = dict(self._stage3_stretches() if self._stage == 3 else self._stage12_stretches())
        self._stretches = {name: found[id(p)] for name, p in self.parameters.items() if id(p) in found}
        names_in: dict[Tensor, list[str]] = {}
        for name, stretch in self._stretches.items():
            names_in.setdefault(stretch.partition, []).append(name)
        for partition, names in names_in.items():  # for FastMuon
            vars(partition)["cut_into_pieces"] = lambda flat, names=names: [self._cut(name, flat) for name in names]

    def train_also(self, names: set[str]) -> None:
        raise InputError(f"{listing(sorted(names), 3)} became trainable during the run. {FIXED_AT_THE_START}")

    def refuse_freezing(self) -> None:
        """ZeRO would go on decaying the weight, and moving it by its momentum."""
        if names := [name for name in self._stretches if not self.parameters[name].requires_grad]:
            raise InputError(f"{listing(names, 3)} was frozen during the run. {FIXED_AT_THE_START}")

    def refuse_outside_changes(self) -> None:
        """ZeRO-3 keeps only its small parameters whole, so only those can show it."""
        for name in self._stretches:
            own, live = self._weight(name), self.parameters[name].detach().reshape(-1)
            stretch = live[own.start or 0 :][: own.data.numel()]
            if len(live) and not torch.allclose(stretch, own.data.to(live.dtype), rtol=0, atol=0, equal_nan=True):
                raise InputError(
                    f"the loop has changed {name}, and DeepSpeed trains and saves its own copy of the weights. Use "
                    "accelerate_configs/fsdp.yaml or ddp.yaml"
                )

    def refuse_a_copy(self, name: str, shapes: list[tuple[int, ...]]) -> None:
        own = Counter(self.shapes[name] for name in self.trained)
        if self._stage == 3 and (own <= Counter(shapes) or shapes.count((0,)) >= own.total()):
            raise InputError(
                f"{name} looks like a weight average, and under ZeRO-3 a loop sees no weights to average. Use --ema, "
                "or accelerate_configs/fsdp.yaml"
            )

    def is_trained_by(self, optimizer: Any) -> bool:
        return (self._zero is not None and optimizer is self._zero.optimizer) or super().is_trained_by(optimizer)

    def _stage12_stretches(self) -> Iterator[tuple[int, _Stretch]]:
        zero, rank = self._zero, self.accelerator.process_index
        for group, partition in enumerate(zero.single_partition_of_fp32_groups):
            begin = zero.parallel_partitioned_bit16_groups[group][rank].storage_offset()
            for parameter in zero.bit16_groups[group]:
                at = parameter.storage_offset()
                low, high = max(at, begin), min(at + parameter.numel(), begin + partition.numel())
                offset, length = (low - begin, high - low) if high > low else (0, 0)
                yield id(parameter), _Stretch(partition, offset, length, low - at)

    def _stage3_stretches(self) -> Iterator[tuple[int, _Stretch]]:
        for group, partition in zip(self._zero.fp16_groups, self._zero.fp32_partitioned_groups_flat, strict=True):
            for parameter in group:
                _, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
                yield id(parameter), _Stretch(partition, offset, *self._stage3_share(parameter))

    def _stage3_share(self, parameter: Any) -> tuple[int, int]:
        """Length and start, without the padding that evens out the ranks."""
        start = parameter.partition_numel() * self.accelerator.process_index
        return max(0, min(parameter.partition_numel(), parameter.ds_numel - start)), start

    def describe(self) -> str:
        zero = self.accelerator.deepspeed_plugin.deepspeed_config["zero_optimization"]
        offloaded = [
            words for what, words in (("optimizer", "optimizer"), ("param", "weights")) if zero_offloads(zero, what)
        ]
        return f"DeepSpeed ZeRO-{self._stage}" + (f", {' and '.join(offloaded)} offloaded" if offloaded else "")

    def _cut(self, name: str, flat: Tensor) -> Piece:
        _, offset, length, start = self._stretches[name]
        return Piece(flat.detach()[offset : offset + length], self.shapes[name], start)

    def _weight(self, name: str) -> Piece:
        if name in self._stretches:
            return self._cut(name, self._stretches[name].partition)
        parameter: Any = self.parameters[name]
        if self._stage < 3:
            return Piece.of(parameter)
        length, start = self._stage3_share(parameter)
        return Piece(parameter.ds_tensor.detach()[:length], self.shapes[name], start)

    def weights_changed(self) -> None:
        """Carry the fp32 partitions over to the weights that compute."""
        if self._zero is None:  # a frozen model
            return
        if self._stage < 3:
            self._zero.update_lp_params()
            return
        refresh_from_master_weights(self._zero)

    def optimizer_state(self, optimizer: Any) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: self._cut(name, value) if isinstance(value, Tensor) and value.ndim else value
                for key, value in state.items()
            }
            for name, stretch in self._stretches.items()
            if (state := optimizer.state.get(stretch.partition))
        }

    def optimizer_slot(self, optimizer: Any, name: str, key: str, dtype: torch.dtype) -> Piece:
        partition = self._stretches[name].partition
        state = optimizer.state[partition]
        if key not in state:
            state[key] = torch.zeros_like(partition)
        return self._cut(name, state[key])

    def _state_holder(self, name: str) -> Tensor:
        return self._stretches[name].partition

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

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Without gradients, since the engine would add them to its own."""
        with self.evaluating(alone=False), torch.no_grad():
            yield

    def trial_gradients(self, loss: Tensor) -> list[Tensor]:
        return []

    def runs_alone(self) -> bool:
        return self._stage < 3

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        yield self.prepared
        if self._stage == 3:
            self.weights_changed()
