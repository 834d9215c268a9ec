"""Between `prepare` and the first step: the micro-batch that fits, and the fast paths."""

from typing import Any

from trainer.data.batches import Batches
from trainer.messages import say
from trainer.run.opening import OpenRun
from trainer.training.fast_paths import COMPILING, FastPaths
from trainer.training.fitting import fitting_size, largest_part
from trainer.training.learners import Learners
from trainer.training.trial import Trial


def tune(opened: OpenRun, learners: Learners, fast_paths: FastPaths, batches: Batches, given: Trial) -> dict[str, Any]:
    """Returns the choices, for the run's record. Those that were made for another kind of device do not count."""
    record, strategy, config = opened.record, learners.first.strategy, opened.setup.config
    launch, device, share = record.get("launch", {}), opened.accelerator.device, config.batch_size // opened.ranks.size
    earlier = record.get("choices", {}) if launch.get("device") == device.type else {}
    # With several models the task's loss is not the loop's whole step, so a pass of it would show little.
    trial = given if len(learners.all) == 1 else None
    batches.move_to_the_device()

    size = share
    if opened.may_split and strategy.can_be_split_anew:
        _split(opened, batches, size := largest_part(share, earlier.get("micro_batch_size", share)))
        has_fitted = opened.resumes and (launch["device"], launch["processes"]) == (device.type, opened.ranks.size)
        # A CPU that runs out of memory gives no error to catch: the system ends the process.
        if trial and device.type != "cpu" and strategy.survives_errors and not has_fitted:
            tried, size = size, fitting_size(trial, strategy, config, opened.ranks)
            _split(opened, batches, size)
            if size < tried:
                say(f"a micro-batch of {tried} runs out of memory, so this run takes micro-batches of {size}")

    paths = dict(earlier.get("fast_paths", {}))
    if opened.insists_on_compiling and not paths.get(COMPILING):  # the user may have mended what it lacked
        paths.pop(COMPILING, None)
    fast_paths.choose(trial, paths, takes_new_ones=record.get("choices", {}).get("adds_fast_paths", True))
    fast_paths.compiler.is_settled = True
    return {"fast_paths": fast_paths.chosen} | ({"micro_batch_size": size} if size < share else {})


def _split(opened: OpenRun, batches: Batches, size: int) -> None:
    """In place, since the loop holds the config already."""
    config = opened.setup.config
    config.micro_batch_size, config.grad_accum = size, config.batch_size // (size * opened.ranks.size)
    opened.accelerator.gradient_accumulation_steps = config.grad_accum
    batches.split_into(size)
