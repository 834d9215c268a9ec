"""The precision of a run: the one that is named, or else for a recipe the fastest that the GPU has."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.config import Config
from trainer.devices.device import default_device
from trainer.errors import InputError
from trainer.scoped import setting


def precision_of(accelerator: Accelerator) -> Any:
    """In our words, where Accelerate says "no"."""
    return "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision


def native_precisions(device: torch.device) -> set[str] | None:
    """Those that the GPU has tensor cores for, and fp32. None for a device that does not tell."""
    module: Any = torch.get_device_module(device)
    if not hasattr(module, "is_bf16_supported"):
        return None
    if module.is_bf16_supported(including_emulation=False):
        return {"bf16", "fp16", "fp32"}
    return {"fp32"} if device.type == "cuda" and module.get_device_capability() < (7, 0) else {"fp16", "fp32"}


def choose_precision(config: Config, named: str | None, device: torch.device, stored: Callable[[], Any]) -> str:
    """`named` is the launcher's. `stored` gives that of the run that this one resumes, if there is one."""
    precision = config.precision or ("fp32" if named == "no" else named)
    if precision not in (None, "fp32", "bf16", "fp16"):
        raise InputError(f"the launcher's mixed_precision {precision} is not supported. Add --precision bf16")
    if precision == "bf16":
        require_bf16(device, "Add --precision fp16 or --precision fp32")
    if precision is None and (native := native_precisions(device)):
        return next(choice for choice in (stored(), *config._half_precisions, "fp32") if choice in native)
    return precision or "fp32"


def computes_in_bf16(config: Config) -> bool:
    """On a GPU. `config` is the run's own, which names its precision."""
    return config.precision == "bf16" and default_device().type != "cpu"


def require_bf16(device: torch.device, remedy: str) -> None:
    if "bf16" not in (native_precisions(device) or {"bf16"}):
        raise InputError(f"this GPU has no bf16, and would only emulate it, more slowly than fp32. {remedy}")


@contextmanager
def with_tf32() -> Iterator[None]:
    """cuDNN has it on already. torch refuses its older switch once a user has set the newer one, who then decides."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "none":
        yield
        return
    # Through the older switch, which Accelerate and the compiler still read.
    with setting(matmul, "fp32_precision", "none"), setting(matmul, "allow_tf32", True):
        yield


def refuse_scaling_half_weights(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """On a GPU, fp16's scaler can unscale fp32 gradients only."""
    for name, parameter in parameters:
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            raise InputError(
                f"--precision fp16 needs the trained weights in fp32, and {name} is {parameter.dtype}. Load the model "
                "in float32, or use --precision bf16"
            )


def rounding_of(models: Iterable[nn.Module], config: Config, device: torch.device) -> float:
    """The relative error of one operator. A GPU's fp32 is TF32, which has the 10 bits of fp16."""
    weights = {parameter.dtype for model in models for parameter in model.parameters()}
    if config.precision == "bf16" or torch.bfloat16 in weights:
        return 2**-8
    return 2**-10 if config.precision == "fp16" or torch.float16 in weights or device.type != "cpu" else 2e-6
