"""What a script has prepared with its own `Accelerator`, as state that a checkpoint can hold."""

import copy
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainer.checkpoint.model_state import ModelState
from trainer.checkpoint.named_state import NamedState
from trainer.checkpoint.optimizer_state import OptimizerState
from trainer.errors import InputError
from trainer.own_loop.generators import GENERATOR_TYPES, set_state, state_of
from trainer.parallel.buffers import saved_buffers
from trainer.parallel.deepspeed import DeepSpeed
from trainer.parallel.fsdp import FSDP
from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks
from trainer.parallel.single import Single
from trainer.parallel.strategy import Strategy
from trainer.private.distributed import settle_buckets
from trainer.private.modules import module_holding


def named_state(
    accelerator: Accelerator, ranks: Ranks, model: Any, optimizer: Any, others: dict[str, Any]
) -> NamedState:
    for name, thing, kind in (("model", model, nn.Module), ("optimizer", optimizer, Optimizer)):
        if not isinstance(thing, kind):
            raise InputError(f"the {name} is a {type(thing).__name__}. Give what accelerator.prepare has returned")
    named = {"": model} | {name: _as_saved(name, thing) for name, thing in others.items()}
    modules = {name: thing for name, thing in named.items() if isinstance(thing, nn.Module)}
    models = [_Model(name, _strategy_for(accelerator, ranks, module)) for name, module in modules.items()]
    given = {"": optimizer} | {name: thing for name, thing in named.items() if isinstance(thing, Optimizer)}
    optimizers = [OptimizerState(name, thing, models) for name, thing in given.items()]
    for state in optimizers:
        if state.strategy.keeps_gradients and any(None in names for names in state.members()):
            raise InputError(
                f"{state.name or 'the optimizer'} trains a parameter of no model that is saved. Give Checkpoints the "
                "module or parameter too, as in head=head, and make the optimizer before accelerator.prepare"
            )
    extras = {name: thing for name, thing in named.items() if name not in modules and name not in given}
    # Each process has its own statistics and counters. DDP copies buffers before a forward pass at most.
    own: dict[str, Any] = {f"extras/{name}": thing for name, thing in extras.items() if isinstance(thing, _Plain)}
    own |= {f"buffers/{state.name}": _Buffers(state.strategy.model) for state in models if ranks.size > 1}
    return NamedState(ranks, accelerator.device, models, optimizers, extras, per_rank=own)


def _as_saved(name: str, thing: Any) -> Any:
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return thing
    if isinstance(thing, Tensor):
        return module_holding([thing])
    if isinstance(thing, (dict, list, *GENERATOR_TYPES)):
        return _Plain(thing)
    raise InputError(
        f"{name} is a {type(thing).__name__}, which a resume cannot fill in place. Give an object with state_dict and "
        "load_state_dict, a tensor, a generator, or a dict or list that holds it"
    )


class _Plain:
    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def state_dict(self) -> Any:
        return [self._thing if isinstance(self._thing, dict | list) else state_of(self._thing)]

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._thing, dict | list):
            self._thing.clear()
            (self._thing.update if isinstance(self._thing, dict) else self._thing.extend)(copy.deepcopy(state[0]))
        else:
            set_state(self._thing, state[0])


class _Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in saved_buffers(self._model).items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, buffer in self.state_dict().items():
            if buffer.shape == state[name].shape:
                buffer.detach().copy_(state[name])


class _Model(ModelState):
    def capture(self, tensors: dict[str, Tensor]) -> tuple[dict[str, Piece], dict[str, Any]]:
        """The model's buffers are the main process's, as in the script's own export."""
        pieces, state = super().capture(tensors)
        for name in saved_buffers(self.strategy.model):
            piece = pieces.pop(key := f"{self.prefix}model/{name}", None)
            if piece and self.strategy.ranks.is_main:
                pieces[key] = Piece(piece.data, piece.shape, 0)
        return pieces, state


def _unwrapped(module: nn.Module) -> nn.Module:
    """`unwrap_model` would import DeepSpeed wherever it is installed, which takes seconds."""
    is_a_wrapper = type(module).__name__ in ("OptimizedModule", "DistributedDataParallel", "DeepSpeedEngine")
    return _unwrapped(next(module.children())) if is_a_wrapper else module


def _strategy_for(accelerator: Accelerator, ranks: Ranks, prepared: nn.Module) -> Strategy:
    """Only to read and write tensors. It changes nothing about how the model runs."""
    kinds = {type(module).__name__ for module in prepared.modules()}
    if "FullyShardedDataParallel" in kinds:
        raise InputError("the model is under FSDP version 1. Convert the launcher's file with `accelerate to-fsdp2`")
    units = [module for module in prepared.modules() if hasattr(module, "reshard")]
    for unit in units:  # after a forward pass, the parameters may be whole copies
        unit.reshard()  # type: ignore[operator]
    is_an_engine = hasattr(prepared, "zero_optimization_stage")
    if is_an_engine and not any(hasattr(prepared.optimizer, name) for name in ("bit16_groups", "grad_position")):
        raise InputError(
            "DeepSpeed holds the model without a ZeRO optimizer. Choose zero_stage 2 or 3, and do not name a model "
            "that is not trained"
        )
    kind: type[Strategy] = DeepSpeed if is_an_engine else FSDP if units else Single
    strategy = kind(accelerator, _unwrapped(prepared), ranks)
    strategy.attach(prepared)
    strategy.close()
    # The sum of two numbers does not depend on their order.
    for wrapper in prepared.modules() if ranks.size > 2 else ():
        if isinstance(wrapper, DistributedDataParallel) and not wrapper.find_unused_parameters:
            if wrapper.static_graph:
                raise InputError("DDP's static_graph reorders its sums anew after a resume. Leave that setting out")
            settle_buckets(wrapper)
            wrapper.zero_grad()
    return strategy
