"""What the run may assume of a fine-tuning step, and the fast paths that only this recipe has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.kit import CausalBatches, Hints, default_device, peft, setting

_USUAL_TOKENS = 256


def hints_for(config: FinetuneConfig, model: Any, batches: CausalBatches | None = None) -> Hints:
    paths: dict[str, Any] = {}
    is_half_on_a_gpu = config.precision in ("bf16", "fp16") and default_device().type not in ("cpu", "mps")
    if batches and batches.suits_varlen(config.precision):
        paths["variable-length attention"] = batches.with_varlen
    if config.method == "lora" and (is_half_on_a_gpu or not config.quantize):
        paths["lean adapters"] = partial(_lean_adapters, model, is_half_on_a_gpu)
    # A router's choice decides the shapes of its experts' work, which no graph can hold.
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    return Hints(
        tokens=min(config.context, _USUAL_TOKENS),
        suits_compiling=not (config.quantize or has_experts),
        shapes_vary=True,
        fast_paths=paths,
    )


@contextmanager
def _lean_adapters(model: nn.Module, autocasts: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, peft().tuners.lora.Linear) and not layer.lora_variant:
                stack.enter_context(setting(layer, "lora_variant", dict.fromkeys(layer.lora_A, _InPlace)))
            # peft copies each adapter's input to fp32, and autocast copies it back and keeps it for the backward pass.
            if autocasts and hasattr(layer, "cast_input_dtype_enabled"):
                stack.enter_context(setting(layer, "cast_input_dtype_enabled", False))
        yield


class _InPlace:
    """A variant of LoRA for peft, with one temporary of the output's size where plain LoRA has three."""

    @staticmethod
    def forward(layer: Any, active_adapter: str, x: Tensor, result: Tensor, **_options: Any) -> Tensor:
        update = layer.lora_B[active_adapter](layer.lora_A[active_adapter](layer.lora_dropout[active_adapter](x)))
        return result.add_(update, alpha=layer.scaling[active_adapter])
