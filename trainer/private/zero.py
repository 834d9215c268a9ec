"""DeepSpeed's engine and its ZeRO optimizers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from trainer.scoped import replaced, setting


def leave_out_shared_memory_kernel(deepspeed: Any) -> None:
    """This optional CPU kernel takes over a minute to build, and a killed build hangs the next launch."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def before_engine_backward(engine: Any, check: Callable[[], None]) -> AbstractContextManager[None]:
    """DeepSpeed has no hook for the start of a backward pass. After one that it did not expect, it fails obscurely."""
    usual = engine._backward_prologue

    def prologue() -> None:
        check()
        usual()

    return replaced(engine, "_backward_prologue", prologue)


def before_each_partitioning(fill: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """ZeRO-3 takes a parameter from the main process and cuts it up, one after the other, and has no hook there."""
    from deepspeed.runtime.zero.partition_parameters import Init

    usual = Init._zero_init_param

    def partition(init: Any, parameter: Tensor) -> None:
        fill(parameter)
        usual(init, parameter)

    return setting(Init, "_zero_init_param", partition)


def refresh_from_master_weights(zero3: Any) -> None:
    """ZeRO-3 copies its fp32 partitions to the weights that compute only inside a step."""
    zero3.checkpoint_event_prologue()
    for group in range(len(zero3.fp16_groups)):
        zero3._reassign_or_swap_out_partitioned_parameters(group)
    zero3.checkpoint_event_epilogue()
