"""Settles the base model and the rate, and hands over to the objective's own task."""

from dataclasses import replace
from typing import Any

import torch

from trainer import InputError
from trainer.recipes.finetune import causal
from trainer.recipes.finetune.base import pinned
from trainer.recipes.finetune.classify import task as classify
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.foreign import with_the_adapters_base
from trainer.recipes.finetune.reward import task as reward_model
from trainer.recipes.kit import (
    Earlier,
    RecipeTask,
    computes_in_bf16,
    default_device,
    filter_warnings,
    flag,
    inherited,
    is_native,
    open_splits,
    read_recipe,
    require_bf16,
    warn,
)

_USUAL_LR = {
    "sft": {"lora": 2e-4, "full": 2e-5},
    "dpo": {"lora": 2e-5, "full": 1e-6},
    "reward": {"lora": 2e-4, "full": 1e-5},
    "grpo": {"lora": 5e-5, "full": 1e-6},
    "classify": {"lora": 1e-3, "full": 5e-5},
}


def build(config: FinetuneConfig, earlier: Earlier | None = None) -> RecipeTask:
    config, splits = with_the_adapters_base(config), open_splits(config, "json")
    theirs = (inherited(config, earlier) or read_recipe(earlier.assets))["settings"] if earlier else {}
    if earlier:
        _refuse_another_kind(config, theirs, earlier.is_resumed)
    config = pinned(config, theirs.get("revision"))
    config = replace(config, lr=config.lr or _USUAL_LR[config.objective][config.method])
    config = replace(config, base_dtype=config.base_dtype or theirs.get("base_dtype") or _usual_base_dtype(config))
    if config.base_dtype == "bf16" and not (earlier and earlier.is_resumed):  # a stored run cannot change it
        require_bf16(default_device(), "Use --base-dtype fp32")
    if config.base_dtype == "bf16" and not torch.accelerator.is_available() and not is_native("bf16"):
        warn("this CPU has no bf16 instructions, so --base-dtype bf16 runs many times slower than fp32. Drop the flag")
    # FSDP warns against changing a model's output in place, which these losses do not do.
    filter_warnings("ignore", r"FSDP2-wrapped module \(.*\) returned a view")
    return _module_for(config).build(config, splits, earlier)


def task_for(predictor: Any, config: FinetuneConfig) -> RecipeTask:
    return _module_for(config).task_for(predictor, config, open_splits(config, "json"))


def _module_for(config: FinetuneConfig) -> Any:
    return {"classify": classify, "reward": reward_model}.get(config.objective, causal)


def _usual_base_dtype(config: FinetuneConfig) -> Any:
    return "bf16" if config.method == "lora" and computes_in_bf16(config) else "fp32"


def _refuse_another_kind(config: FinetuneConfig, theirs: dict[str, Any], is_resumed: bool) -> None:
    for name in ("objective", "quantize") if is_resumed else ():
        if getattr(config, name) != theirs[name]:
            raise InputError(f"{config.out} holds a run with another {flag(name)}. Give another --out")
    has_another_head = (
        len({kind if kind in ("classify", "reward") else "" for kind in (config.objective, theirs.get("objective"))})
        > 1
    )
    if has_another_head or (not is_resumed and config.method != theirs.get("method", config.method)):
        raise InputError(
            f"--init-from {config.init_from} has another {'kind of head' if has_another_head else '--method'}. Export "
            "it with `trainer export`, adding --merge for LoRA, and give that as --model in place of --init-from"
        )
