"""The pretrained model, pinned to one revision, with or without an adapter."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer import InputError
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.quantized import dequantize, quantize
from trainer.recipes.kit import (
    ADAPTER_CONFIG,
    File,
    RunFolder,
    deferred,
    deferring,
    files_fingerprint,
    from_pretrained,
    is_worth_deferring,
    listing,
    make_whole,
    peft,
    suggestion,
    transformers,
    warn,
)

_OF_THE_ADAPTER = ("lora_targets", "lora_dropout", "quantize", "beta")


def pinned(config: FinetuneConfig, earlier_revision: str | None) -> FinetuneConfig:
    """With the revision filled in. An adapter is only good for the weights that it was trained on."""
    model = config.model or ""
    if os.path.isdir(model):
        if config.revision is not None:
            raise InputError(f"--revision applies to Hub models, and {model} is a folder. Drop the flag")
        _refuse_a_run(model)
        model = os.path.abspath(model)  # so that the adapter finds its base from any directory
    now = _revision_now(model, config.revision or earlier_revision)
    if earlier_revision not in (None, now):
        raise InputError(
            f"the base model {model} was [{earlier_revision}] for this run and is now [{now}]. Put that one back"
        )
    return replace(config, model=model, revision=now)


def _refuse_a_run(folder: str) -> None:
    if Path(folder, ADAPTER_CONFIG).exists() or RunFolder(folder).record():
        raise InputError(
            f"--model {folder} is a run or an adapter, and not a whole model. To go on from it, give --init-from "
            f"{folder} in place of --model; or give the result of `trainer export {folder} DIR --merge`"
        )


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


def load_base(config: FinetuneConfig, kind: str, **options: Any) -> Any:
    dtype = torch.bfloat16 if config.base_dtype == "bf16" else torch.float32
    return from_pretrained(kind, config.model or "", revision=hub_revision(config), dtype=dtype, **options)


def require_the_same_base(config: FinetuneConfig) -> None:
    if os.path.isabs(config.model or "") and not os.path.exists(config.model or ""):
        raise InputError(
            f"this adapter's base model was in {config.model}, which is gone. Put it or a link to it there"
        )
    if os.path.isdir(config.model or ""):
        pinned(replace(config, revision=None), config.revision)


def from_settings(assets: Path, kind: str) -> Any:
    """A fully trained model, whose weights are still to be loaded."""
    loader = getattr(transformers("this model"), kind)
    model = loader.from_config(from_pretrained("AutoConfig", assets), trust_remote_code=False)
    if (assets / "generation_config.json").exists():
        model.generation_config = transformers("this model").GenerationConfig.from_pretrained(assets)
    return model


def vocabulary_of(model: Any) -> int:
    return int(model.get_input_embeddings().num_embeddings)


def fit_embedding(base: Any, tokenizer: Any) -> int:
    """Give tokens that were added to the tokenizer alone a row each, and return how many they were."""
    if (missing := len(tokenizer) - (known := vocabulary_of(base))) <= 0:
        return 0
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        # Near the mean of the others, a new token leaves the model's predictions as they were.
        for layer in filter(None, dict.fromkeys([base.get_input_embeddings(), base.get_output_embeddings()])):
            layer.weight[known:] = layer.weight[:known].mean(0) + 1e-3 * torch.randn_like(layer.weight[known:])
    return missing


def assembled(config: FinetuneConfig, make: Callable[[], Any], for_training: bool = False) -> Any:
    """What `make` gives. With --quantize, its weights are read one at a time, and never all held in full."""
    stays_deferred = for_training and is_worth_deferring()
    with deferring(stays_deferred or bool(config.quantize)) if for_training or config.quantize else nullcontext():
        model = make()
    if config.quantize:
        quantize(model)
        if not stays_deferred and not deferred.is_on():
            make_whole(model)
    return model


def _name_missing_targets(base: Any, config: FinetuneConfig) -> None:
    """peft passes over a name that matches nothing, as long as another one matches."""
    modules = dict(base.named_modules())
    missing = [target for target in config.lora_targets if not any(f".{own}".endswith(f".{target}") for own in modules)]
    if not missing:
        return
    linear = (name for name, module in modules.items() if re.search("Linear|Conv1D", type(module).__name__))
    names = list(dict.fromkeys(name.rpartition(".")[2] for name in linear))
    text = (
        f"--lora-targets names {listing(missing)}, which {config.model} lacks.{suggestion(missing[0], names)} "
        f"Its linear layers are {listing(names, 12)}"
    )
    if len(missing) == len(config.lora_targets):
        raise InputError(text)
    warn(text)


def adapted(base: Any, config: FinetuneConfig, new_modules: Collection[str] = ()) -> Any:
    """`new_modules` have no pretrained weights, so they are trained whole and saved with the adapter."""
    if config.method == "full":
        return base.train()
    _name_missing_targets(base, config)
    settings = peft().LoraConfig(
        task_type="SEQ_CLS" if config.objective == "classify" else "CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        lora_dropout=config.lora_dropout,
        target_modules=list(config.lora_targets) or "all-linear",
        modules_to_save=sorted(new_modules) or None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in base.modules()),
    )
    try:
        model = peft().get_peft_model(base, settings, revision=hub_revision(config))
    except ValueError as error:
        raise InputError(f"cannot put LoRA on {config.model}: {error} Name the layers with --lora-targets") from error
    if odd := [name for name, p in model.named_parameters() if p.requires_grad and ".default." not in name]:
        raise InputError(f"--lora-targets may name linear layers only, and {odd[0]} belongs to another kind")
    return model.train()


def unadapted(model: Any) -> Any:
    """The `transformers` model inside a peft one."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def merged(model: Any, config: FinetuneConfig) -> tuple[Any, FinetuneConfig]:
    """A plain model with the adapter folded in. A quantized one gets the rounded weights that it trained with."""
    dequantize(model)
    model.float().config.dtype = torch.float32  # a sum in bf16 would round the adapter's small changes away
    head = getattr(unadapted(model).get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is model.get_input_embeddings().weight:  # only the head has the adapter
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
    # DPO's reference is gone with the adapter.
    objective = "sft" if config.objective == "dpo" else config.objective
    of_lora = {name: getattr(FinetuneConfig, name) for name in _OF_THE_ADAPTER}
    return model.merge_and_unload(), replace(config, method="full", objective=objective, base_dtype="fp32", **of_lora)


def save_settings(model: Any, folder: Path) -> None:
    (model.peft_config["default"] if hasattr(model, "peft_config") else model.config).save_pretrained(folder)
