"""An export as stock `transformers` and `peft` load it."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from trainer.checkpoint.adapter import ADAPTER_CONFIG
from trainer.devices import hub_kernels
from trainer.lazy import deferred
from trainer.predict.export import checks
from trainer.recipes.finetune.classify.predictor import TextPredictor
from trainer.recipes.finetune.quantized import is_linear
from trainer.recipes.image.predictor import ImagePredictor
from trainer.recipes.pretrained import from_pretrained, peft, transformers
from trainer.training.deferred_init import deferring


def reader_of(folder: Path) -> str:
    return "peft" if (folder / ADAPTER_CONFIG).exists() else "transformers"


def head_of(predictor: Any) -> str:
    """As in the names of the Auto classes."""
    kinds: dict[type, str] = {ImagePredictor: "ImageClassification", TextPredictor: "SequenceClassification"}
    return kinds.get(type(predictor), "CausalLM")


def base_options(predictor: Any) -> dict[str, Any]:
    """What an adapter's base model must be told, since peft's files have no place for it."""
    options: dict[str, Any] = {"dtype": "bfloat16" if predictor.config.base_dtype == "bf16" else "float32"}
    if isinstance(predictor, TextPredictor):
        options |= {"id2label": dict(enumerate(predictor.classes)), "pad_token_id": predictor.tokenizer.pad_token_id}
        options["ignore_mismatched_sizes"] = True
    return options


def quantization(predictor: Any) -> dict[str, Any]:
    """The arguments of the `BitsAndBytesConfig` that rounds as the run did."""
    plain = (n for n, m in predictor.base.named_modules() if is_linear(m) and not hasattr(m, "packed"))
    outer = {name.partition(".original_module")[0].partition(".modules_to_save")[0] for name in plain}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": sorted({name.removesuffix(".base_layer") for name in outer if ".lora_" not in name}),
    }


@torch.no_grad()
def outputs(predictor: Any, inputs: list[Any], folder: Path) -> Tensor:
    model = _model(predictor, folder).eval()
    for layer in model.modules():
        # In eval mode on a CPU with AVX-512, bitsandbytes multiplies in bf16, and refuses some shapes.
        layer.training = hasattr(layer, "quant_state")
    if isinstance(predictor, ImagePredictor):
        (pixels,), processor = checks.arguments_for(predictor, inputs), from_pretrained("AutoImageProcessor", folder)
        images = [Image.fromarray(own.numpy()) for own in pixels]
        values = processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
        return model(values.to(model.dtype), **predictor.module.options).logits.float()
    tokenizer = from_pretrained("AutoTokenizer", folder)
    if isinstance(predictor, TextPredictor):
        batch = tokenizer(*map(list, zip(*inputs, strict=True)), padding=True, truncation=True, return_tensors="pt")
        return deferred.real(model(**batch).logits).float()
    prompts = [_prompt(tokenizer, text, predictor.converses)[: predictor.config.context] for text in inputs]
    if prompts != checks.prompts_for(predictor, inputs):
        raise checks.failure("its tokenizer gives other tokens than the trainer's")
    stops = transformers("this export").GenerationConfig.from_pretrained(folder).eos_token_id
    if set(stops if isinstance(stops, list) else [stops]) != set(predictor.stops):
        raise checks.failure("it stops at other tokens than the trainer's")
    return checks.logits_of(model, prompts)


def _prompt(tokenizer: Any, text: str, converses: bool) -> list[int]:
    if not converses:
        return list(tokenizer(text)["input_ids"])
    messages = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])


def _model(predictor: Any, folder: Path) -> Any:
    kind, library = f"AutoModelFor{head_of(predictor)}", transformers("this export")
    if reader_of(folder) == "transformers":
        with deferring(not isinstance(predictor, ImagePredictor)):
            return from_pretrained(kind, folder, dtype="auto")
    config, options = predictor.config, base_options(predictor)
    settings = peft().PeftConfig.from_pretrained(folder)
    if config.quantize:
        options |= {"quantization_config": library.BitsAndBytesConfig(**quantization(predictor)), "device_map": "cpu"}
    with deferring(not config.quantize), hub_kernels.unless_asked_for():
        base = from_pretrained(kind, settings.base_model_name_or_path, revision=settings.revision, **options)
        return peft().PeftModel.from_pretrained(base, folder, torch_device="cpu")
