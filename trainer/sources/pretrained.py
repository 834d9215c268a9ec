"""Loading from `transformers`: safetensors only, and never a repository's own code."""

from pathlib import Path
from typing import Any

from trainer.devices import hub_kernels
from trainer.errors import require
from trainer.process.host import at_the_end, quiet_logger
from trainer.sources.hub import from_the_hub


def transformers(purpose: str) -> Any:
    """It is quiet until the run, or the call on a trained model, ends."""
    library = require("transformers", "finetune", purpose)
    library.logging.get_verbosity()  # the first call sets its logger up
    quiet_logger("transformers")
    if library.logging.is_progress_bar_enabled():
        at_the_end(library.logging.enable_progress_bar)
        library.logging.disable_progress_bar()
    return library


def peft() -> Any:
    hub_kernels.import_bitsandbytes()
    return require("peft", "finetune", "LoRA")


def from_pretrained(kind: str, name: str | Path, **options: Any) -> Any:
    loader = getattr(transformers(f"the pretrained {name}"), kind)
    if kind.startswith("AutoModel"):
        options["use_safetensors"] = True  # the other format is a pickle

    def load() -> Any:
        with hub_kernels.unless_asked_for():
            return loader.from_pretrained(str(name), trust_remote_code=False, **options)

    def refusal(cause: str) -> str:
        return (
            f"cannot load {name} with {kind}: {cause}. Check the name or folder. Weights must be safetensors, "
            "and a model that needs its repository's own code is not run"
        )

    return from_the_hub(str(name), load, refusal)
