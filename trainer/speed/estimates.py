"""Whether compiling and CUDA graphs would repay. It goes by a run's size on a nominal GPU, and never by a clock."""

from trainer.config import Config
from trainer.devices.device import default_device
from trainer.task import Task

_FLOPS_A_SECOND = 1e14
# A weight brings some 15 kernels to an eager step, and the host takes 10 µs to launch each.
_LAUNCH_SECONDS_A_WEIGHT = 150e-6
# Compiling takes about half as long, and saves about half.
_SECONDS_THAT_REPAY_COMPILING = 60


def compiles_by_default(task: Task, config: Config) -> bool:
    """The processes and the split play no part, so that all launches of a run choose alike."""
    if not task._hints.suits_compiling or config.same_bits:
        return False
    if default_device().type in ("cpu", "mps"):  # the compiled code is no faster there, or is a prototype
        return False
    step = max(_launch_seconds(task), _compute_seconds(task, config.batch_size))
    return step * (config.steps or 0) >= _SECONDS_THAT_REPAY_COMPILING


def is_bound_by_launches(task: Task, config: Config) -> bool:
    return _launch_seconds(task) > _compute_seconds(task, config.micro_batch_size or config.batch_size)


def _launch_seconds(task: Task) -> float:
    return _LAUNCH_SECONDS_A_WEIGHT * len(list(task.model.parameters()))


def _compute_seconds(task: Task, examples: int) -> float:
    flops = task.flops or 6 * sum(parameter.numel() for parameter in task.model.parameters())
    return flops * task._hints.tokens * examples / _FLOPS_A_SECOND
