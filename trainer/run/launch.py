"""The loop's first line. It knows of the run folder, since a stored run goes on in the precision that it has."""

from accelerate import Accelerator

from trainer.config import Config
from trainer.parallel.accelerator import new_accelerator
from trainer.run.folder import RunFolder
from trainer.speed.determinism import reserve_cublas_workspace


def make_accelerator(config: Config) -> Accelerator:
    """The launcher decides the device, processes and strategy; the config decides the accumulation."""

    def stored_precision() -> str | None:
        records = (RunFolder(place).begun() for place in (config._store_url, config.out) if place)
        return next((record["launch"]["precision"] for record in records if record), None)

    reserve_cublas_workspace()
    return new_accelerator(config, stored_precision)
