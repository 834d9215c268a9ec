"""What a run decides for itself about speed and memory. It records each choice, and a resume keeps it."""

from dataclasses import replace
from typing import Any

from accelerate import Accelerator

from trainer.config import Config
from trainer.devices.precision import precision_of
from trainer.speed.compiling import launcher_compiles


def with_earlier_choices(config: Config, accelerator: Accelerator, record: dict[str, Any]) -> Config:
    """What neither a flag nor the launcher names is as the stored run has it. `record` is empty for a new run."""
    stored, compiles = record.get("settings", {}), config.compile
    if compiles is None and not config.same_bits:
        compiles = launcher_compiles(accelerator) or stored.get("compile")
    # A run that began with --deterministic keeps those kernels without the flag, and no longer insists.
    began_without = config.deterministic is None and stored.get("deterministic") is False
    return replace(
        config,
        precision=precision_of(accelerator),
        compile=compiles,
        keep=config.keep or stored.get("keep"),
        deterministic=False if began_without else config.deterministic,
    )
