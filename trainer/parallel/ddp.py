"""DistributedDataParallel: each process holds the whole model, and they average their gradients."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer.parallel.blocks import refuse_sparse
from trainer.parallel.buckets import GradientBuckets
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy
from trainer.private.distributed import rebuild_reducer, settle_buckets
from trainer.scoped import replaced


class DDP(Strategy):
    def __init__(self, accelerator: Accelerator, model: nn.Module, ranks: Ranks) -> None:
        super().__init__(accelerator, model, ranks)
        self._buckets = self._patches.enter_context(closing(GradientBuckets(accelerator)))

    def prepare(self, given: nn.Module, optimizers: list[Any]) -> list[Any]:
        if self.accelerator.device.type != "cpu":
            refuse_sparse(self.model, "DDP on GPUs")
        # DDP refuses a model that has nothing to train.
        untrained = not any(parameter.requires_grad for parameter in given.parameters())
        searches = not (self.may_reuse_gradients and self.uses_every_parameter)
        with ExitStack() as stack:
            if self.may_reuse_gradients and not untrained:
                stack.enter_context(self._buckets.taking(given))
            if not searches:
                stack.enter_context(replaced(self.accelerator.ddp_handler, "find_unused_parameters", False))
            self.attach(self.accelerator.prepare_model(given, evaluation_mode=untrained))
            for wrapper in self._wrappers():
                # Or DDP would move every input to the GPU, also lengths that `pack_padded_sequence` needs on the CPU.
                wrapper.device_ids = None
                if not searches:
                    settle_buckets(wrapper)
        if searches:
            _silence_ddp_unused_warning(self.accelerator.device)
        return []

    def describe(self) -> str:
        return "DDP"

    def _wrappers(self) -> list[DistributedDataParallel]:
        return [module for module in self.prepared.modules() if isinstance(module, DistributedDataParallel)]

    def _include_trainable(self) -> None:
        self._buckets.close()
        for wrapper in self._wrappers():
            rebuild_reducer(wrapper)

    def allow_frozen_passes(self) -> None:
        """DDP expects gradients after any forward pass, also one through a model that is frozen for the moment."""
        for wrapper in self._wrappers():

            def forward(*args: Any, wrapper: Any = wrapper, **kwargs: Any) -> Any:
                if any(self.parameters[name].requires_grad for name in self.trained):
                    return type(wrapper).forward(wrapper, *args, **kwargs)
                return wrapper.module(*args, **kwargs)

            self._replace_forward(wrapper, forward)

    @contextmanager
    def trying(self) -> Iterator[None]:
        with super().trying(), ExitStack() as stack:
            for wrapper in self._wrappers():
                stack.enter_context(wrapper.no_sync())
            yield


@cache
def _silence_ddp_unused_warning(device: torch.device) -> None:
    """DDP advises once, from C++, to turn off a setting that exact resume needs. Let it do so unheard."""
    throwaway = DistributedDataParallel(nn.PReLU(device=device), find_unused_parameters=True)
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        throwaway(torch.ones(1, device=device)).backward()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null)
