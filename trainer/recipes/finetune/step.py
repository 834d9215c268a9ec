"""What the run may assume of a fine-tuning step, and the fast paths that only this recipe has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from trainer.backends.device import default_device
from trainer.backends.private import setting
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.packing import CausalBatches
from trainer.speed.attention import has_varlen
from trainer.task import StepTraits

_USUAL_TOKENS = 256


def traits_of(config: FinetuneConfig, model: Any, batches: CausalBatches | None = None) -> StepTraits:
    paths: dict[str, Any] = {}
    if config.precision in ("bf16", "fp16") and default_device().type not in ("cpu", "mps"):
        if batches and batches.packed and has_varlen():
            paths["variable-length attention"] = batches.with_varlen
        if config.method == "lora":
            paths["half-precision adapter inputs"] = partial(_without_input_casts, model)
    # A router's choice decides the shapes of its experts' work, which no graph can hold.
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    return StepTraits(
        tokens=min(config.context, _USUAL_TOKENS),
        suits_compiling=not (config.quantize or has_experts),
        shapes_vary=True,
        fast_paths=paths,
    )


@contextmanager
def _without_input_casts(model: nn.Module) -> Iterator[None]:
    """peft copies each adapter's input to fp32, and autocast copies it back and keeps that for the backward pass."""
    with ExitStack() as stack:
        for layer in model.modules():
            if hasattr(layer, "cast_input_dtype_enabled"):
                stack.enter_context(setting(layer, "cast_input_dtype_enabled", False))
        yield
