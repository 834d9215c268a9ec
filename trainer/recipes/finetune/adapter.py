"""Makes a pretrained model ready to train: with LoRA on the layers that can take it, and in 4 bits if asked."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from trainer import InputError
from trainer.recipes.finetune import base, experts
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.layers import Layers, is_linear
from trainer.recipes.finetune.quantized import quantize
from trainer.recipes.kit import deferred, is_worth_deferring, listing, make_whole, peft, say, suggestion, warn

# Mamba's fused kernel reads this layer's weight itself, so peft refuses it by its name.
_MAMBAS = {"mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"}


def assembled(
    model: Any, config: FinetuneConfig, layers: Layers | None, new_modules: Collection[str] = (), trains: bool = False
) -> Any:
    """`new_modules` have no pretrained weights, so they are trained whole and saved with the adapter."""
    if config.method == "full":
        return _without_unused_parts(model, layers).train()
    left_whole = {module for name, module in model.named_modules() if layers and layers.leaves_out(name)}
    with base.reading(config, trains):
        model = _adapted(model, config, layers, new_modules)
    if config.quantize:
        packed = quantize(model, left_whole, with_experts=layers is not None)
        if trains:
            whole = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
            say(f"{packed:,} frozen weights are packed in 4 bits, and {whole:,} stay in {config.base_dtype}")
        if not (trains and is_worth_deferring()) and not deferred.is_on():
            make_whole(model)
    if layers:
        experts.run_leanly(model)
    if config.base_dtype == "bf16":
        _cast_around_whole_modules(model, config)
    return model.train()


def _cast_around_whole_modules(model: Any, config: FinetuneConfig) -> None:
    """Their weights are in fp32, among layers in bf16. A classifier's head keeps its scores in fp32."""
    for name, module in model.named_modules():
        if (own := name.removesuffix(".modules_to_save.default")) != name:
            module.register_forward_pre_hook(_to_fp32)
            if not config.scores_texts or any(_names_any(wanted, [own]) for wanted in config.train_whole):
                module.register_forward_hook(_to_bf16)


def _to_fp32(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(own.float() if torch.is_tensor(own) and own.is_floating_point() else own for own in inputs)


def _to_bf16(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    return output.bfloat16() if torch.is_tensor(output) else output


def _without_unused_parts(model: Any, layers: Layers | None) -> Any:
    parts = {name: module for name, module in model.named_modules() if layers and name in layers.unused}
    if idle := [name for name, module in parts.items() if not is_linear(module) and any(module.children())]:
        say(f"text does not reach {listing(idle)}, so that is not trained")
    for name in idle:
        parts[name].requires_grad_(False)
    return model


def _adapted(model: Any, config: FinetuneConfig, layers: Layers | None, new_modules: Collection[str]) -> Any:
    _name_missing_targets(model, config)
    new_modules = {*new_modules, *_trained_whole(model, config)}
    has_experts = bool(layers and any(experts.stacked_weights(model)))
    settings = peft().LoraConfig(
        task_type="SEQ_CLS" if config.scores_texts else "CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=_alpha(config),
        use_rslora=config.rslora,
        use_dora=config.dora,
        lora_dropout=0.0 if has_experts else config.lora_dropout,
        modules_to_save=sorted(new_modules) or None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
        trainable_token_indices=_token_rows(model, layers),
        **_targets(model, config, layers, new_modules),
    )
    if layers and layers.adapter:
        settings = peft().LoraConfig.from_peft_type(**layers.adapter)
    try:
        adapted = peft().get_peft_model(model, settings, revision=base.hub_revision(config))
    except ValueError as error:
        raise InputError(f"cannot put LoRA on {config.model}: {error} Name the layers with --lora-targets") from error
    for name, weight in adapted.named_parameters():
        if layers and layers.adapter:
            break
        if weight.requires_grad and ".default." not in name and ".trainable_tokens_delta." not in name:
            raise InputError(f"--lora-targets may name linear layers only, and {name} belongs to another kind")
    for name, module in adapted.named_modules():
        if name.endswith(("modules_to_save.default", "trainable_tokens_delta")):
            module.float()  # in bf16, most of its updates would round to nothing
        # An expert's adapter is added to its weight, so it has no input of its own to drop.
        if has_experts and config.lora_dropout and hasattr(module, "lora_A") and not experts.wrappers_of(module):
            module.lora_dropout["default"] = nn.Dropout(config.lora_dropout)
    return adapted


def _alpha(config: FinetuneConfig) -> float:
    alpha = config.lora_alpha or 2 * config.lora_rank
    return int(alpha) if alpha == int(alpha) else alpha


def _trained_whole(model: Any, config: FinetuneConfig) -> list[str]:
    """By their whole names: peft would also take post_attention_layernorm for norm."""
    holders = {name: module for name, module in model.named_modules() if any(True for _ in module.parameters())}
    if missing := [name for name in config.train_whole if not _names_any(name, holders)]:
        known = list(dict.fromkeys(name.rpartition(".")[2] for name in holders if not name[-1:].isdecimal()))
        raise InputError(
            f"--train-whole names {missing[0]}, which {config.model} lacks.{suggestion(missing[0], known)}"
        )
    return [name for name in holders if any(_names_any(wanted, [name]) for wanted in config.train_whole)]


def _targets(model: Any, config: FinetuneConfig, layers: Layers | None, new_modules: Collection[str]) -> dict[str, Any]:
    if layers is None:
        return {"target_modules": list(config.lora_targets) or "all-linear"}
    linear = {name: module for name, module in model.named_modules() if is_linear(module)}
    stacked = [name for name, *_ in experts.stacked_weights(model) if not layers.leaves_out(name)]
    if config.lora_targets:
        chosen = [
            target for target in config.lora_targets if not _names_any(target, stacked) or _names_any(target, linear)
        ]
        stacked = [name for name in stacked if any(_names_any(target, [name]) for target in config.lora_targets)]
    else:
        routers, is_mamba = experts.routers(model), model.config.model_type in _MAMBAS
        unfit = {name for name, module in linear.items() if module in routers or layers.leaves_out(name)}
        unfit |= {name for name in linear if is_mamba and name.endswith(".out_proj")}
        if not unfit and not stacked:
            return {"target_modules": "all-linear"}
        whole, head = tuple(f"{name}." for name in new_modules), model.get_output_embeddings()
        chosen = [n for n in linear if n not in unfit and linear[n] is not head and not f"{n}.".startswith(whole)]
    # Two matrices in one get twice the rank. peft does the same when it meets their older names.
    fused = {r".*\.gate_up_proj": 2 * config.lora_rank} if _names_any("gate_up_proj", stacked) else {}
    alphas = dict.fromkeys(fused, _alpha(config) * (2**0.5 if config.rslora else 2))
    return {
        "target_modules": chosen,
        "target_parameters": stacked or None,
        "rank_pattern": fused,
        "alpha_pattern": alphas,
    }


def _names_any(target: str, names: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def _token_rows(model: Any, layers: Layers | None) -> Any:
    if not layers or not (tokens := layers.untrained_tokens):
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is embedding.weight:
        return tokens
    return {name: tokens for name, module in model.named_modules() if module in (embedding, head)}


def _name_missing_targets(model: Any, config: FinetuneConfig) -> None:
    """peft passes over a name that matches nothing, as long as another one matches."""
    modules, stacked = dict(model.named_modules()), [name for name, *_ in experts.stacked_weights(model)]
    if not (missing := [target for target in config.lora_targets if not _names_any(target, [*modules, *stacked])]):
        return
    linear = [name for name, module in modules.items() if is_linear(module)]
    names = list(dict.fromkeys(name.rpartition(".")[2] for name in (*linear, *stacked)))
    text = (
        f"--lora-targets names {listing(missing)}, which {config.model} lacks.{suggestion(missing[0], names)} "
        f"Its linear layers are {listing(names, 12)}"
    )
    if len(missing) == len(config.lora_targets):
        raise InputError(text)
    warn(text)
