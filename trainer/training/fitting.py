"""Finds a micro-batch that fits the GPU, where the user has not split the batch."""

from collections.abc import Callable

import torch

from trainer.config import Config
from trainer.devices.device import free_memory
from trainer.parallel.piece import Piece
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy
from trainer.training.trial import Trial


def largest_part(share: int, most: int) -> int:
    """The largest micro-batch of at most this size into which a process's share of the batch divides."""
    return next(size for size in range(max(1, min(most, share)), 0, -1) if share % size == 0)


def fitting_size(trial: Trial, strategy: Strategy, config: Config, ranks: Ranks) -> int:
    """Halves the micro-batch until a pass fits on every process, beside what the optimizer will need."""
    share, size = config.batch_size // ranks.size, config.micro_batch_size or 1
    while size > 1 and not _fits(trial, strategy, size, _still_to_come(strategy, config, size < share), ranks):
        trial.free_memory()
        size = largest_part(share, size // 2)
    return size


def _still_to_come(strategy: Strategy, config: Config, accumulates: bool) -> int:
    """Bytes for Adam's two moments, a weight average, and the gradients of the micro-batches before this one."""
    if strategy.state_device.type == "cpu":
        return 0
    weights = sum(Piece.of(strategy.parameters[name]).data.nbytes for name in strategy.trained)
    return weights * (2 + bool(config.ema) + accumulates)


def _fits(trial: Trial, strategy: Strategy, size: int, reserved: int, ranks: Ranks) -> bool:
    device, held = strategy.accelerator.device, []
    if strategy.sharded:  # a process that ran out alone would leave the others waiting in a collective
        reserved += (own := free_memory(device)) - min(ranks.gather(own))

    def succeeds(work: Callable[[], object]) -> bool:
        try:
            work()
        except torch.OutOfMemoryError:
            return False
        except Exception:
            return True  # the loop may call the loss otherwise. If not, its first step names the cause
        return True

    def reserve() -> None:
        held.append(torch.empty(reserved, dtype=torch.uint8, device=device))

    return ranks.everywhere(succeeds(reserve)) and ranks.everywhere(
        succeeds(lambda: trial.run(*trial.batches(size, 1)[0]))
    )
