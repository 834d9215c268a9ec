"""Deterministic kernels for the length of a run, which is what makes a resume exact on a GPU."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.deterministic

from trainer.config import Config
from trainer.messages import warn
from trainer.private.tensors import ATTENTION_GRADIENTS, scoped_library
from trainer.process.host import filter_warnings
from trainer.scoped import setting

_NO_KERNEL = r"(.*?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"


def is_deterministic(config: Config) -> bool:
    return config.deterministic is not False or config.same_bits


@contextmanager
def chosen_kernels(config: Config, device: torch.device, suits_cudnn_benchmark: bool) -> Iterator[None]:
    """Unless the user has insisted, an operator with no deterministic kernel is named once and runs all the same."""
    is_strict, cudnn = bool(config.deterministic or config.same_bits), torch.backends.cudnn
    with ExitStack() as stack:
        if is_strict or (suits_cudnn_benchmark and not is_deterministic(config)):
            stack.enter_context(setting(cudnn, "benchmark", not is_strict))
        elif is_deterministic(config) and cudnn.benchmark and device.type == "cuda":
            warn("you have set cudnn.benchmark, which picks kernels by timing them, so a resume may not be exact")
        if is_deterministic(config) and not torch.are_deterministic_algorithms_enabled():
            stack.enter_context(setting(torch.utils.deterministic, "fill_uninitialized_memory", False))
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=not is_strict)
            if not is_strict:
                stack.enter_context(_naming_operators_once())
            if not is_strict and device.type == "cuda":
                stack.enter_context(_deterministic_attention(device))
        yield


@contextmanager
def _naming_operators_once() -> Iterator[None]:
    usual, named = warnings.showwarning, set()

    def show(message: Any, *details: Any, **options: Any) -> None:
        if not (found := re.match(_NO_KERNEL, str(message))):
            usual(message, *details, **options)
        elif found[1] not in named:
            named.add(found[1])
            warn(
                f"{found[1]} has no deterministic kernel on this device, so a resume agrees with the uninterrupted run "
                "to rounding only. For an exact one, replace the layer that uses it"
            )

    filter_warnings("always", _NO_KERNEL)
    with setting(warnings, "showwarning", show):
        yield


@contextmanager
def _deterministic_attention(device: torch.device) -> Iterator[None]:
    """Fused attention has deterministic gradients, but torch takes them only in its strict mode. cuDNN's has none."""
    cuda = torch.backends.cuda
    with ExitStack() as stack:
        stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        cuda.enable_cudnn_sdp(False)
        try:
            with ExitStack() as attempt:
                attempt.enter_context(in_strict_mode(ATTENTION_GRADIENTS, "CUDA"))
                for dtype in (torch.float16, torch.float32):  # the flash kernel, and the memory-efficient one
                    states = torch.ones(1, 1, 8, 16, device=device, dtype=dtype, requires_grad=True)
                    F.scaled_dot_product_attention(states, states, states, is_causal=True).sum().backward()
                stack.push(attempt.pop_all())
        except (RuntimeError, TypeError):
            pass  # torch then warns at the model's first attention, and the user is told as of any other operator
        yield


@contextmanager
def in_strict_mode(operators: Iterable[str], dispatch_key: str) -> Iterator[None]:
    """These operators' kernels run as if `warn_only` were off."""

    def strictly(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        mode = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(mode)
        try:
            return kernel.call_boxed(*args, **kwargs)
        finally:
            torch.use_deterministic_algorithms(mode, warn_only=warn_only)

    with scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name in operators:
                kernel = torch.library.get_kernel(f"aten::{name}", dispatch_key)
                library.impl(name, partial(strictly, kernel), dispatch_key, with_keyset=True)
        yield
