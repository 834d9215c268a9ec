"""The optimizer, and the learning rate as a function of the step."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config import Config, flag
from trainer.devices import hub_kernels
from trainer.devices.precision import computes_in_bf16
from trainer.errors import InputError, require
from trainer.messages import warn
from trainer.parallel.blocks import repeated_blocks, repeated_sequences, sparse_layers
from trainer.process.launcher import asked_strategy
from trainer.rules import current_rules
from trainer.seeding import borrowed_globals
from trainer.task import Task
from trainer.training.combined import Combined
from trainer.training.muon import FastMuon
from trainer.training.own_schedule import hand_over, other_rates, split_off_scheduler

BETAS = (0.9, 0.95)
COSINE_FLOOR = 0.1
DECAY_SHARES = {"wsd": 0.2, "trapezoid": 0.6}


def learning_rate(step: int, config: Config) -> float:
    """The rate of the step that follows `step` finished ones. A task's own scheduler may set it."""
    if rates := other_rates():
        return rates(step)
    steps, warmup = config.steps, config.warmup
    if steps is None or warmup is None:
        raise InputError("learning_rate needs --steps and --warmup as numbers. Pass it run.config")
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.cooldown:
        return config.lr * min(1, (steps - step) / config.cooldown)
    done = (step - warmup) / max(steps - warmup, 1)
    match config.schedule:
        case "cosine":
            return config.lr * (COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * done)) / 2)
        case "linear":
            return config.lr * (1 - done)
        case "wsd" | "trapezoid":
            return config.lr * min(1, (steps - step) / max(steps * DECAY_SHARES[config.schedule], 1))
        case _:
            return config.lr


def make_optimizer(task: Task, config: Config) -> Optimizer:
    """The task's optimizer, or fused AdamW. Each group gets an `lr_scale`: its rate relative to `config.lr`."""
    if not any(parameter.requires_grad for parameter in task.model.parameters()):
        raise InputError("the model has no parameter that requires a gradient, so there is nothing to train")
    if task.optimizer is not None:
        if config.optimizer != "adamw":
            raise InputError(f"--optimizer {config.optimizer} cannot apply: the task brings its own. Drop the flag")
        make = partial(task.optimizer, task.model)
        optimizer, scheduler = split_off_scheduler(make(config))
        _refuse_ignored_flags(lambda other: split_off_scheduler(make(other))[0], optimizer, config, scheduler is None)
        for name in filter(config._is_given, ("cooldown", "schedule")) if scheduler else ():
            given = f"{flag(name)} {getattr(config, name)}"
            raise InputError(f"{given} cannot apply: the task brings a scheduler. Drop the flag")
        if scheduler is not None:
            hand_over(optimizer, scheduler)
    else:
        optimizer = _default_optimizer(task.model, config)
    _add_modules(optimizer, task, config)
    for group in optimizer.param_groups:
        group["lr_scale"] = float(group.get("initial_lr", group["lr"])) / config.lr
    return optimizer


def _refuse_ignored_flags(
    make: Callable[[Config], Optimizer], optimizer: Optimizer, config: Config, logs_the_flag: bool
) -> None:
    """A group has the flag's value, or else another value gives other groups."""

    def settings_of(optimizer: Optimizer) -> str:
        return str(
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        )

    for name in ("lr", "weight_decay"):
        value = getattr(config, name)
        if any(math.isclose(float(group.get(name, math.nan)), value) for group in optimizer.param_groups):
            continue
        if not config._is_given(name) and name != "lr":
            continue
        with borrowed_globals():
            if settings_of(make(replace(config, **{name: 2 * value + 1e-3}))) != settings_of(optimizer):
                continue
        if config._is_given(name):
            current_rules().refuse(
                f"{flag(name)} {value:g} has no effect, since the task's optimizer does not use it. Give that "
                f"optimizer {name}=config.{name}, or drop the flag"
            )
        elif logs_the_flag:
            rates = ", ".join(f"{group['lr']:g}" for group in optimizer.param_groups)
            warn(f"the task's optimizer peaks at {rates}, and train/lr shows --lr {config.lr:g}. Build it on config.lr")


def _add_modules(optimizer: Optimizer, task: Task, config: Config) -> None:
    """In groups of their own, since a fused step cannot mix them with sharded weights."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    idle = [p for module in task.modules for p in module.parameters() if p.requires_grad and p not in held]
    for is_vector in (False, True):
        if members := [parameter for parameter in idle if (parameter.ndim < 2) == is_vector]:
            settings = {} if task.optimizer else _Kind("adamw", is_vector, 1.0).settings(config)
            optimizer.add_param_group({"params": members} | settings)


def _default_optimizer(model: nn.Module, config: Config) -> Optimizer:
    """Its groups go by the kind of optimizer, the weight decay, and the `lr_scale` that a parameter may have."""
    hidden = set() if config.optimizer.startswith("adamw") else _hidden_matrices(model, config.optimizer)
    sparse = {layer.weight for layer in sparse_layers(model).values()}
    alike: dict[_Kind, list[nn.Parameter]] = {}
    resting: dict[str, _Kind] = {}
    for name, parameter in model.named_parameters():
        method = "sparse" if parameter in sparse else config.optimizer if parameter in hidden else "adamw"
        kind = _Kind(method, parameter.ndim < 2, 1.0 if method == "muon" else getattr(parameter, "lr_scale", 1.0))
        if parameter.requires_grad:
            alike.setdefault(kind, []).append(parameter)
        else:
            resting[name] = kind
    kinds = sorted(alike)
    fused = all(parameter.is_floating_point() for members in alike.values() for parameter in members)
    makers: dict[str, Callable[..., Optimizer]] = {
        "adamw": partial(torch.optim.AdamW, weight_decay=config.weight_decay, betas=BETAS, fused=fused),
        "fast-muon": partial(FastMuon, dtype=torch.bfloat16 if computes_in_bf16(config) else torch.float32),
        # Scaled so that AdamW's rate and weight decay suit it too.
        "muon": partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"),
        "sparse": partial(torch.optim.SparseAdam, betas=BETAS),
    }
    if config.optimizer == "adamw-8bit":
        makers["adamw"] = partial(_adamw_in_8_bits(), weight_decay=config.weight_decay, betas=BETAS)
    parts = {
        method: make([kind.settings(config) | {"params": alike[kind]} for kind in own], lr=config.lr)
        for method, make in makers.items()
        if (own := [kind for kind in kinds if kind.method == method])
    }
    optimizer = Combined(parts) if len(parts) > 1 else next(iter(parts.values()))
    _PLANS[optimizer] = _Plan(config, dict(zip(kinds, itertools.count())), resting)
    return optimizer


def _adamw_in_8_bits() -> Any:
    if (strategy := asked_strategy()) in ("FSDP", "DeepSpeed"):
        raise InputError(
            f"--optimizer adamw-8bit keeps its moments in blocks with a scale each, which {strategy} cannot shard. "
            "Use adamw, whose state it shards, or launch with accelerate_configs/ddp.yaml"
        )
    hub_kernels.import_bitsandbytes()
    return require("bitsandbytes.optim", "quantize", "--optimizer adamw-8bit").AdamW8bit


class _Kind(NamedTuple):
    method: str
    is_vector: bool
    lr_scale: float

    def settings(self, config: Config) -> dict[str, Any]:
        decays = not self.is_vector and self.method != "sparse"
        return {"weight_decay": config.weight_decay if decays else 0.0, "lr": config.lr * self.lr_scale}


class _Plan(NamedTuple):
    """Where the default optimizer puts a parameter that is unfrozen later."""

    config: Config
    groups: dict[_Kind, int]
    resting: dict[str, _Kind]


_PLANS: WeakKeyDictionary[Optimizer, _Plan] = WeakKeyDictionary()


def take_up(optimizer: Optimizer, unfrozen: dict[str, Tensor]) -> bool:
    """Treat these parameters as if they had been trainable from the start. False if that is not ours to decide."""
    if (plan := _PLANS.get(optimizer)) is None or not unfrozen.keys() <= plan.resting.keys():
        return False
    alike: dict[_Kind, list[Tensor]] = {}
    for name, parameter in unfrozen.items():
        alike.setdefault(plan.resting[name], []).append(parameter)
    first = optimizer.param_groups[0]
    for kind, parameters in alike.items():
        if kind in plan.groups:
            optimizer.param_groups[plan.groups[kind]]["params"] += parameters
        elif kind.method == "adamw" == next(iter(plan.groups)).method:
            rates = {"lr": first["lr"] / first["lr_scale"] * kind.lr_scale, "lr_scale": kind.lr_scale}
            optimizer.add_param_group(kind.settings(plan.config) | rates | {"params": parameters})
        else:
            return False
    return True


def _hidden_matrices(model: nn.Module, method: str) -> set[nn.Parameter]:
    """Those inside the blocks. Embeddings and heads do better with AdamW, and torch's Muon takes no kernels."""
    blocks = repeated_blocks(model) or [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inside = {parameter for block in blocks or repeated_sequences(model) for parameter in block.parameters()}
    if method == "muon":
        matrices = {parameter for parameter in inside if parameter.ndim == 2}
    else:
        matrices = {parameter for parameter in inside if parameter.ndim >= 2 and parameter.is_floating_point()}
    if not any(matrix.requires_grad for matrix in matrices):
        raise InputError(f"--optimizer {method} found no weight matrix in a repeated block of this model. Use adamw")
    return matrices
