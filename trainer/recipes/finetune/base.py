"""The pretrained model, pinned to one revision, with or without an adapter."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer import InputError
from trainer.recipes.finetune import experts
from trainer.recipes.finetune.config import OF_GRPO, OF_LORA, FinetuneConfig
from trainer.recipes.finetune.quantized import dequantize
from trainer.recipes.kit import (
    ADAPTER_CONFIG,
    File,
    RunFolder,
    current_rules,
    deferring,
    files_fingerprint,
    from_pretrained,
    is_worth_deferring,
    plain_layer,
    transformers,
    unadapted,
)

_OF_THE_ADAPTER = (*OF_LORA, "lora_targets", "lora_dropout", "quantize", "beta", *OF_GRPO)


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


def _settings(config: FinetuneConfig) -> Any:
    return from_pretrained("AutoConfig", config.model or "", revision=hub_revision(config))


def load_base(config: FinetuneConfig, kind: str, **options: Any) -> Any:
    dtype = torch.bfloat16 if config.base_dtype == "bf16" else torch.float32
    if config.quantize and getattr(_settings(config), "quantization_config", None):
        raise InputError(f"{config.model} was saved quantized already. Drop --quantize")
    loaded = from_pretrained(kind, config.model or "", revision=hub_revision(config), dtype=dtype, **options)
    weights = (loaded[0] if isinstance(loaded, tuple) else loaded).parameters()
    if config.method == "full" and any(
        weight.dtype.itemsize < 2 or hasattr(weight, "quant_state") for weight in weights
    ):
        current_rules().refuse(
            f"{config.model} was saved quantized, and such weights cannot be trained. Drop --method full, to train "
            "LoRA on top of them, or give the model from before it was quantized"
        )
    return loaded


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
    return int(plain_layer(model.get_input_embeddings()).num_embeddings)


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


def reading(config: FinetuneConfig, for_training: bool = False) -> AbstractContextManager[None]:
    """With --quantize, the weights that are loaded in the block are read one at a time, and never all held in full."""
    if not (for_training or config.quantize):
        return nullcontext()
    return deferring((for_training and is_worth_deferring()) or bool(config.quantize))


def merged(model: Any, config: FinetuneConfig) -> tuple[Any, FinetuneConfig]:
    """A plain model with the adapter folded in. A quantized one gets the rounded weights that it trained with."""
    dequantize(model)
    experts.run_as_usual(model)
    model.float().config.dtype = torch.float32  # a sum in bf16 would round the adapter's small changes away
    head = getattr(unadapted(model).get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is model.get_input_embeddings().weight:  # only the head has the adapter
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
    # The reference is gone with the adapter.
    objective = config.objective if config.scores_texts else "sft"
    of_lora = {name: getattr(FinetuneConfig, name) for name in _OF_THE_ADAPTER}
    return model.merge_and_unload(), replace(config, method="full", objective=objective, base_dtype="fp32", **of_lora)


def save_settings(model: Any, folder: Path) -> None:
    (model.peft_config["default"] if hasattr(model, "peft_config") else model.config).save_pretrained(folder)
