"""Turns the machine's failures into a cause and a remedy."""

import errno
import re
import traceback
from contextlib import ExitStack, suppress

import torch

from trainer.config import Config
from trainer.errors import InputError, NotDeterministic, Stopped, TrainerError
from trainer.parallel.launch import abandon_process_group
from trainer.process.launcher import asked_strategy
from trainer.process.signals import Interrupted
from trainer.training.deferred_init import is_worth_deferring

_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
_SAFE = "No checkpoint was harmed"
_COPY_FIRST = "For a weight average, use --ema, or copy the model before accelerator.prepare and prepare the copy too"


class _OutOfMemory(TrainerError, torch.OutOfMemoryError):
    """Still torch's error and with its words, so that `find_executable_batch_size` and its like try again."""


class _OutOfHostMemory(TrainerError, MemoryError):
    pass


def clear_up(cleanup: ExitStack, config: Config, error: BaseException | None) -> None:
    if error is None:
        cleanup.close()
        return
    if not isinstance(error, Stopped):
        abandon_process_group()
    with suppress(OSError):  # clearing up after a full disk fails again, and that must not hide the cause
        cleanup.__exit__(type(error), error, error.__traceback__)
    if isinstance(error, Interrupted):
        raise error.reason from None
    if explained := _explain(error, config):
        raise explained from error


def _explain(error: BaseException, config: Config) -> TrainerError | None:
    text = str(error).strip()
    first_line = text.splitlines()[0] if text else type(error).__name__
    if isinstance(error, OSError) and error.errno in _DISK:
        place = error.filename or config.out
        return TrainerError(f"cannot write {place}: {error.strerror}. {_SAFE}; mend the disk and give the same command")
    runtime = isinstance(error, RuntimeError)
    if runtime and (shared := re.search(r"unable to .*</torch_.*: (.*?) \(\d+\)", text)):
        return TrainerError(
            f"cannot get shared memory for the data: {shared[1]}. {_SAFE}. Make room in /dev/shm, which in a container "
            "takes its --shm-size, or go on with fewer --workers"
        )
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or (runtime and re.search(r"t allocate memory", text)):
        kind = _OutOfHostMemory if isinstance(error, MemoryError) else _OutOfMemory
        return kind(f"out of memory ({first_line[:200]}). {_SAFE}. {_ways_to_save_memory(config)}")
    if runtime and re.match(r"DataLoader worker \(pid", text):
        return TrainerError(
            f"a loader worker died ({first_line.rstrip('.')}), as happens when memory or /dev/shm runs out. {_SAFE}; "
            "go on with fewer --workers, or with --workers 0 to see the error of a crash"
        )
    if runtime and (operator := re.match(r"(.*?) does not have a deterministic implementation", text)):
        flag = "--same-bits" if config.same_bits else "--deterministic"
        return NotDeterministic(
            f"{operator[1]} has no deterministic kernel on this device. Replace the layer that uses it, or drop "
            f"{flag}: a resume then agrees with the uninterrupted run to rounding"
        )
    if runtime and re.search(r"to be on the same device|Input type .*cuda.* and weight type", text):
        return InputError(
            f"at {_own_line(error)} a tensor on the CPU meets one on the device ({first_line[:200]}). The model, the "
            "batch and the modules that the loss uses are moved for you. Make any other tensor a module's buffer, or "
            "move it in the loss, as in weights.to(logits.device)"
        )
    if runtime and re.search(
        r"Connection (closed|reset) by peer|gloo.*(Read error|Broken pipe)|remote process exited", text
    ):
        return TrainerError(f"another process of this job has died; its own message has the cause. {_SAFE}")
    if (
        runtime
        and re.search(r"(same dtype|should be the same|expected scalar type)", text)
        and re.search(r"BFloat16|Half", text)
    ):
        return InputError(
            f"at {_own_line(error)} a tensor in half precision meets one in float32 ({first_line[:200]}). Trained "
            "weights are kept in float32. Take out the casts to half precision, and give --precision bf16 for its speed"
        )
    if runtime and "have incompatible tensor type" in text and is_worth_deferring():
        return InputError(
            f"at {_own_line(error)} a tensor's `data` is set to one that has no memory yet. Move the code that does "
            "so into the `with trainer.deferred_init():` block"
        )
    if isinstance(error, AssertionError | RuntimeError) and re.search(r"FSDP does not support deepcopy", text):
        return InputError(f"a sharded model cannot be copied. {_COPY_FIRST}")
    if runtime and "out of bounds for storage of size 0" in text and asked_strategy() == "FSDP":
        return InputError(
            "FSDP frees a model's weights after the first backward pass through them, so it cannot train a loss that "
            "takes gradients itself. Use accelerate_configs/ddp.yaml"
        )
    if runtime and "got mixed torch.Tensor and DTensor" in text:
        return InputError(
            f"at {_own_line(error)} a sharded weight meets a plain tensor. Under FSDP, reach a model's "
            f"weights through its forward only. {_COPY_FIRST}"
        )
    return None


def _ways_to_save_memory(config: Config) -> str:
    micro, ways = config.micro_batch_size or config.batch_size, []
    if smaller := max((size for size in range(1, micro) if micro % size == 0), default=None):
        flags = f"--micro-batch-size {smaller}{' --allow-change' if config.same_bits else ''}"
        ways.append(f"go on with {flags} and without --grad-accum, which leaves the global batch as it is")
    if not config.activation_checkpointing:
        ways.append("add --activation-checkpointing")
    is_sharded = asked_strategy() in ("FSDP", "DeepSpeed")
    ways.append("use more devices" if is_sharded else "shard the model with accelerate_configs/fsdp.yaml")
    return f"You can {'; or '.join(ways)}"


def _own_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = next((frame for frame in reversed(frames) if "site-packages" not in frame.filename), frames[-1])
    return f"{own.filename}:{own.lineno}"
