"""A fine-tuned model or its adapter for `transformers` and `peft`, and a classifier also as ONNX."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.layers import is_linear
from trainer.recipes.kit import (
    TRIAL_TEXTS,
    Exporter,
    OnnxInputs,
    deferring,
    from_pretrained,
    hub_kernels,
    lines_that_generate,
    lines_that_load,
    peft,
    reader_of,
    real,
    stock_logits,
    stock_model,
    transformers,
    with_adapter_files,
)

_ROUND_THE_EXPERTS = """import bitsandbytes.functional as bnb

for experts in (module for module in base.modules() if "expert" in type(module).__name__.lower()):
    for weight in (weight for weight in experts.parameters(recurse=False) if weight.ndim == 3):  # as in training
        weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
"""


class CausalExporter(Exporter):
    formats: tuple[str, ...] = ("transformers",)
    own_format, may_be_large = "transformers", True
    _kind = "AutoModelForCausalLM"

    def trial_inputs(self, predictor: Any) -> list[Any]:
        return TRIAL_TEXTS[:2]

    def write_assets(self, predictor: Any, stored: Path, folder: Path, format: str | None) -> None:
        """Anew, since a merged model has other files than its adapter."""
        (with_adapter_files(predictor.model, predictor.save) or predictor.save)(folder)

    def stock_outputs(self, predictor: Any, inputs: list[Any], folder: Path) -> Tensor:
        return stock_logits(self._stock_model(predictor, folder), predictor, inputs, folder)

    def stock_usage(self, predictor: Any, folder: Path) -> str:
        stops = '\nbase.generation_config = GenerationConfig.from_pretrained(".")  # where it learnt to stop'
        return self._usage(predictor, folder, lines_that_generate(predictor.converses), stops, "GenerationConfig")

    def _base_options(self, predictor: Any) -> dict[str, Any]:
        """What an adapter's base model must be told, since peft's files have no place for it."""
        return {"dtype": "bfloat16" if predictor.config.base_dtype == "bf16" else "float32"}

    def _stock_model(self, predictor: Any, folder: Path) -> Any:
        if reader_of(folder) == "transformers":
            return stock_model(self._kind, folder)
        settings, options = peft().PeftConfig.from_pretrained(folder), self._base_options(predictor)
        if is_quantized := predictor.config.quantize:
            rounding = transformers("this export").BitsAndBytesConfig(**_quantization(predictor))
            options |= {"quantization_config": rounding, "device_map": "cpu"}
        with deferring(not is_quantized), hub_kernels.unless_asked_for():
            base = from_pretrained(self._kind, settings.base_model_name_or_path, revision=settings.revision, **options)
            if _has_packed_experts(predictor):
                exec(_ROUND_THE_EXPERTS, {"base": base})  # the card's own lines
            model = peft().PeftModel.from_pretrained(base, folder, torch_device="cpu").eval()
        for layer in model.modules():
            # In eval mode on a CPU with AVX-512, bitsandbytes multiplies in bf16, and refuses some shapes.
            layer.training = hasattr(layer, "quant_state")
        return model

    def _usage(self, predictor: Any, folder: Path, using: str, after_an_adapter: str = "", *names: str) -> str:
        if reader_of(folder) == "transformers":
            return lines_that_load(self._kind, using)
        settings = predictor.model.peft_config["default"]
        options = ({"revision": settings.revision} if settings.revision else {}) | self._base_options(predictor)
        name = settings.base_model_name_or_path
        place = 'PeftConfig.from_pretrained(".").base_model_name_or_path' if os.path.isabs(name) else repr(name)
        arguments = [place, *(f"{name}={value!r}" for name, value in options.items())]
        if predictor.config.quantize:
            rounding = ", ".join(f"{name}={value!r}" for name, value in _quantization(predictor).items())
            arguments.append(f"quantization_config=BitsAndBytesConfig({rounding})")
            names = ("BitsAndBytesConfig", *names)
        lines = "".join(f"    {argument},\n" for argument in arguments)
        loading = (
            f"base = {self._kind}.from_pretrained(\n{lines})\n{_ROUND_THE_EXPERTS * _has_packed_experts(predictor)}"
        )
        loading += 'model = PeftModel.from_pretrained(base, ".")'
        imports = f"from peft import {'PeftConfig, ' * os.path.isabs(name)}PeftModel\n"
        return lines_that_load(self._kind, using, loading + after_an_adapter, imports, names)


class ClassifierExporter(CausalExporter):
    formats = ("transformers", "onnx")
    _kind = "AutoModelForSequenceClassification"

    def trial_inputs(self, predictor: Any) -> list[Any]:
        return [[text, TRIAL_TEXTS[at - 1]][: len(predictor.columns)] for at, text in enumerate(TRIAL_TEXTS)]

    def _base_options(self, predictor: Any) -> dict[str, Any]:
        head = {"id2label": dict(enumerate(predictor.classes)), "pad_token_id": predictor.tokenizer.pad_token_id}
        return super()._base_options(predictor) | head | {"ignore_mismatched_sizes": True}

    def stock_outputs(self, predictor: Any, inputs: list[Any], folder: Path) -> Tensor:
        return real(self._stock_model(predictor, folder)(**_tokenised(inputs, folder, "pt")).logits).float()

    def stock_usage(self, predictor: Any, folder: Path) -> str:
        using = f"""inputs = tokenizer({_texts(predictor)}, truncation=True, return_tensors="pt").to(model.device)
print(model.config.id2label[model(**inputs).logits.argmax().item()])"""
        if predictor.is_multi_label:
            every = (
                "print([model.config.id2label[at] for at, logit in enumerate(model(**inputs).logits[0]) if logit > 0])"
            )
            using = f"{using.splitlines()[0]}\n{every}"
        return self._usage(predictor, folder, using)

    def onnx_inputs(self, predictor: Any) -> OnnxInputs:
        lines = f"""tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation({predictor.encoder.context})
tokenizer.enable_padding(pad_id={predictor.tokenizer.pad_token_id})
batch = tokenizer.encode_batch([({_texts(predictor)})])
names = {dict(zip(predictor.encoder.names, ("ids", "attention_mask", "type_ids"), strict=False))!r}
inputs = {{name: np.array([getattr(text, part) for text in batch]) for name, part in names.items()}}"""
        return OnnxInputs(predictor.encoder.names, {0: "batch", 1: "tokens"}, "from tokenizers import Tokenizer", lines)

    def onnx_feed(self, predictor: Any, inputs: list[Any], folder: Path) -> dict[str, np.ndarray]:
        batch = _tokenised(inputs, folder, "np")
        return {name: batch[name] for name in predictor.encoder.names}


class RewardExporter(CausalExporter):
    _kind = "AutoModelForSequenceClassification"

    def trial_inputs(self, predictor: Any) -> list[Any]:
        return [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in TRIAL_TEXTS]

    def _base_options(self, predictor: Any) -> dict[str, Any]:
        head = {"num_labels": 1, "pad_token_id": predictor.tokenizer.pad_token_id, "ignore_mismatched_sizes": True}
        return super()._base_options(predictor) | head

    def stock_outputs(self, predictor: Any, inputs: list[Any], folder: Path) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": predictor.context, "return_tensors": "pt"}
        batch = from_pretrained("AutoTokenizer", folder).apply_chat_template(inputs, return_dict=True, **options)
        return real(self._stock_model(predictor, folder)(**batch).logits).float()

    def stock_usage(self, predictor: Any, folder: Path) -> str:
        using = """messages = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt").to(model.device)
print(model(**inputs).logits.item())"""
        return self._usage(predictor, folder, using)


def exporter(config: FinetuneConfig) -> Exporter:
    kinds = {"classify": ClassifierExporter, "reward": RewardExporter}
    return kinds.get(config.objective, CausalExporter)()


def _tokenised(inputs: list[Any], folder: Path, framework: str) -> Any:
    tokenizer, columns = from_pretrained("AutoTokenizer", folder), map(list, zip(*inputs, strict=True))
    return tokenizer(*columns, padding=True, truncation=True, return_tensors=framework)


def _texts(predictor: Any) -> str:
    return '"A text", "and its pair"' if len(predictor.columns) == 2 else '"A text"'


def _has_packed_experts(predictor: Any) -> bool:
    return any("packed_weights" in vars(module) for module in predictor.model.modules())


def _quantization(predictor: Any) -> dict[str, Any]:
    """The arguments of the `BitsAndBytesConfig` that rounds as the run did."""
    plain = (n for n, m in predictor.base.named_modules() if is_linear(m) and not hasattr(m, "packed"))
    outer = {name.partition(".original_module")[0].partition(".modules_to_save")[0] for name in plain}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": sorted(
            {re.sub(r"\.(token_adapter|base_layer)", "", name) for name in outer if ".lora_" not in name}
        ),
    }
