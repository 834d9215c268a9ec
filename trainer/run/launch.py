"""The loop's first line. It knows of the run folder, since a stored run goes on in the precision that it has."""

from accelerate import Accelerator

from trainer.config import Config
from trainer.parallel.launch import new_accelerator
from trainer.run.branch import trunk_of
from trainer.run.folder import RunFolder


def make_accelerator(config: Config) -> Accelerator:
    """The launcher decides the device, processes and strategy; the config decides the accumulation."""

    def stored_precision() -> str | None:
        records = (RunFolder(where).begun() for where in (config.checkpoints, config.out) if where and not config.fresh)
        if not (record := next(filter(None, records), None)) and config.branch_from:
            record = trunk_of(config.branch_from)[0].record()
        return record["launch"]["precision"] if record else None

    return new_accelerator(config, stored_precision)
