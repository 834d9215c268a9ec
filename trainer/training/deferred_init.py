"""`trainer.deferred_init`: a model is built without its memory, and each process then fills its shard alone."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from trainer.checkpoint.tensor_file import CODES, TensorFile
from trainer.lazy import deferred, recording
from trainer.lazy.stored import Stored
from trainer.parallel import deepspeed_plugin
from trainer.private.tensors import outside_dispatch_modes
from trainer.process.launcher import asked_strategy
from trainer.scoped import environment_defaults, replaced

_BLOCK = SimpleNamespace(is_open=False)


@contextmanager
def deferred_init() -> Iterator[None]:
    """Build or load models in this block, and under FSDP or ZeRO-3 no process ever holds their whole weights.

    They get the values that they would have had without it, on any launch.
    """
    with deferring(is_worth_deferring()):
        yield


def is_worth_deferring() -> bool:
    return asked_strategy() == "FSDP" or deepspeed_plugin.shards_weights()


@contextmanager
def deferring(is_on: bool = True) -> Iterator[None]:
    if _BLOCK.is_open:
        yield
        return
    # Draws that were put off have not moved the generator, so on every launch it goes on from a new seed.
    next_seed = xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())
    try:
        with replaced(_BLOCK, "is_open", True), _put_off() if is_on else nullcontext():
            yield
    finally:
        torch.default_generator.manual_seed(next_seed)


@contextmanager
def _put_off() -> Iterator[None]:
    with ExitStack() as stack:
        # Neither library has a hook for how it opens a file.
        stack.enter_context(replaced(safetensors.torch, "safe_open", _DeferredFile))
        if "transformers" in sys.modules:
            stack.enter_context(replaced(import_module("transformers.modeling_utils"), "safe_open", _DeferredFile))
        for module, name in itertools.product((torch, torch.random), ("get_rng_state", "initial_seed")):
            stack.enter_context(replaced(module, name, partial(_after_the_draws, getattr(module, name))))
        # transformers' loading threads would not see that tensors are deferred.
        stack.enter_context(environment_defaults(HF_DEACTIVATE_ASYNC_LOAD="1"))
        stack.enter_context(deferred.new_tensors())
        yield


def _after_the_draws(look: Callable[[], Any]) -> Any:
    """Code that looks at the generator must find it as the draws so far would have left it."""
    with outside_dispatch_modes():
        recording.catch_up()
    return look()


class _DeferredFile:
    """What `safetensors.safe_open` returns, with tensors that are read when a process needs its part."""

    def __init__(self, filename: Any, framework: str = "pt", device: Any = "cpu", **_: Any) -> None:
        self._file, self._device = TensorFile(Path(filename)), device
        self._tensors = self._file.tensors()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    offset_keys = keys

    def metadata(self) -> dict[str, str]:
        return self._file.metadata

    def get_tensor(self, name: str) -> Tensor:
        return deferred.tensor_of(self._tensors[name]).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._tensors}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._tensors[name])


class _Slice:
    def __init__(self, stored: Stored) -> None:
        self._stored = stored

    def get_shape(self) -> list[int]:
        return list(self._stored.shape)

    def get_dtype(self) -> str:
        return CODES[self._stored.dtype]

    def __getitem__(self, index: Any) -> Tensor:
        return deferred.tensor_of(self._stored)[index]
