"""The pretrained model and its tokenizer, pinned to one revision, with or without an adapter."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer.errors import InputError, require
from trainer.recipes.finetune.chat import PLAIN_TEMPLATE
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.pretrained import from_pretrained, transformers
from trainer.sources.files import File, files_fingerprint


def pinned(config: FinetuneConfig, earlier_revision: str | None) -> FinetuneConfig:
    """With the revision filled in. An adapter is only good for the weights that it was trained on."""
    model = config.model or ""
    if os.path.isdir(model):
        if config.revision is not None:
            raise InputError(f"--revision applies to Hub models, and {model} is a folder. Drop the flag")
        model = os.path.abspath(model)  # so that the adapter finds its base from any directory
    now = _revision_now(model, config.revision or earlier_revision)
    if earlier_revision not in (None, now):
        raise InputError(
            f"the base model {model} was [{earlier_revision}] for this run and is now [{now}]. Put that one back"
        )
    return replace(config, model=model, revision=now)


def _revision_now(model: str, revision: str | None) -> str | None:
    """The Hub's commit, or for a folder a fingerprint of its weights."""
    if os.path.isdir(model):
        weights = sorted(Path(model).glob("*.safetensors"))
        return files_fingerprint([File(str(path)) for path in weights]) if weights else None
    from_pretrained("AutoConfig", model, revision=revision)
    # The Hub's cache keeps a file under the commit that it came from.
    path = transformers("fine-tuning").utils.cached_file(model, "config.json", revision=revision)
    return Path(path).parent.name


def hub_revision(config: FinetuneConfig) -> str | None:
    return None if os.path.isdir(config.model or "") else config.revision


def load_tokenizer(name: str | Path, revision: str | None = None) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", name, revision=revision)
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer of {name} has no end token, so the model could never stop. Choose another")
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer


def load_base(config: FinetuneConfig) -> Any:
    dtype = torch.bfloat16 if config.base_dtype == "bf16" else torch.float32
    return from_pretrained("AutoModelForCausalLM", config.model or "", revision=hub_revision(config), dtype=dtype)


def adapted(base: Any, config: FinetuneConfig) -> Any:
    if config.method == "full":
        return base.train()
    peft = require("peft", "finetune", "LoRA")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        lora_dropout=config.lora_dropout,
        target_modules=list(config.lora_targets) or "all-linear",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in base.modules()),
    )
    try:
        model = peft.get_peft_model(base, settings, revision=hub_revision(config))
    except ValueError as error:
        raise InputError(f"cannot put LoRA on {config.model}: {error} Check --lora-targets") from error
    if odd := [name for name, p in model.named_parameters() if p.requires_grad and ".default." not in name]:
        raise InputError(f"--lora-targets may name linear layers only, and {odd[0]} belongs to another kind")
    return model.train()
