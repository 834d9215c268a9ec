"""The fast settings of torch and Accelerate, for the length of a run."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import accelerate.optimizer
import torch
from accelerate import Accelerator
from torch import nn

from trainer.config import Config
from trainer.devices import cpu, cpu_linear
from trainer.private.tensors import setting

# Accelerate searches the installed packages for this one in every optimizer step.
accelerate.optimizer.is_lomo_available = cache(accelerate.optimizer.is_lomo_available)


def remember_signature(optimizer: Any) -> None:
    """Accelerate inspects `zero_grad` in every step, which takes longer than the call."""
    zero_grad: Any = partial(optimizer.zero_grad)
    zero_grad.__signature__ = inspect.signature(optimizer.zero_grad)
    optimizer.zero_grad = zero_grad


@contextmanager
def tuned(accelerator: Accelerator, model: nn.Module, config: Config, sharded: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if accelerator.num_processes > 1:
            # Accelerate and DeepSpeed call these by their old names, which is nothing that a user can mend.
            warnings.filterwarnings("ignore", r"`(broadcast_buffers|torch\.distributed\.\w+)` is dep", FutureWarning)
        if accelerator.device.type == "cuda":
            stack.enter_context(_tf32())
        if accelerator.device.type == "cpu":
            cpu.keep_freed_memory(sharded)
            plain = accelerator.mixed_precision == "no" and not config.compile
            if plain and cpu_linear.is_faster():
                stack.enter_context(cpu_linear.through_onednn(model))
        if sharded:  # both engines cut parameters up by their row-major layout
            for parameter in model.parameters():
                parameter.data = parameter.data.contiguous()
        yield


@contextmanager
def _tf32() -> Iterator[None]:
    """cuDNN has it on already. torch refuses its older switch once a user has set the newer one, who then decides."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "none":
        yield
        return
    # Through the older switch, which Accelerate and the compiler still read.
    with setting(matmul, "fp32_precision", "none"), setting(matmul, "allow_tf32", True):
        yield
