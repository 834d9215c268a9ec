"""An adapter that peft itself has saved. A run takes its settings and its weights, and trains it on."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer import InputError
from trainer.recipes.finetune.config import OF_LORA, FinetuneConfig
from trainer.recipes.kit import ADAPTER_CONFIG, flag, read_json

_OF_ITS_ORIGIN = ("base_model_name_or_path", "revision", "auto_mapping", "peft_version")


def is_foreign(folder: Any) -> bool:
    return folder is not None and Path(folder, ADAPTER_CONFIG).exists() and not Path(folder, "recipe.json").exists()


def with_the_adapters_base(config: FinetuneConfig) -> FinetuneConfig:
    """--model ADAPTER stands for its base model, with --init-from ADAPTER."""
    if not is_foreign(config.model):
        return config
    folder = Path(config.model or "")
    if config.init_from is not None:
        raise InputError(f"--model {folder} and --init-from both give the first adapter. Give the base as --model")
    settings = read_json(folder / ADAPTER_CONFIG)
    if not (base := settings.get("base_model_name_or_path")) or (os.path.isabs(base) and not os.path.isdir(base)):
        raise InputError(
            f"the base model of {folder} is not at {base!r}. Give it as --model, with --init-from {folder}"
        )
    return replace(config, model=base, revision=config.revision or settings.get("revision"), init_from=folder)


def settings_of(config: FinetuneConfig) -> dict[str, Any] | None:
    """For peft, if the run starts from such an adapter."""
    if not is_foreign(folder := config.init_from):
        return None
    for name in ("method", "lora_rank", "lora_targets", "lora_dropout", *OF_LORA):
        if config._is_set(name):
            raise InputError(f"{flag(name)} cannot apply, since the adapter in {folder} has its own. Drop the flag")
    settings = read_json(Path(folder or "", ADAPTER_CONFIG))
    wanted = "SEQ_CLS" if config.scores_texts else "CAUSAL_LM"
    if settings.get("peft_type") != "LORA" or settings.get("task_type") not in (None, wanted):
        kind = f"{settings.get('peft_type')} for {settings.get('task_type')}"
        raise InputError(
            f"{folder} is {kind}, and this run needs LORA for {wanted}. Merge it, and give that as --model"
        )
    if not Path(folder or "", "adapter_model.safetensors").exists():
        raise InputError(
            f"{folder} has no adapter_model.safetensors, and a pickle is never read. Save it again with peft"
        )
    own = {"task_type": wanted, "inference_mode": False}
    return {name: value for name, value in settings.items() if name not in _OF_ITS_ORIGIN} | own
