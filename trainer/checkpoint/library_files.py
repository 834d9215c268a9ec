"""The files beside the weights with which `transformers` and `diffusers` open a model of theirs."""

import copy
import sys
from pathlib import Path
from typing import Any

from trainer.checkpoint.adapter import Assets


def with_library_files(model: Any, collate: Any, assets: Assets | None) -> Assets | None:
    """A task's assets, which come last and so have the say. Call it before the model is sharded."""
    kinds = (("transformers", "PreTrainedModel"), ("diffusers", "ModelMixin"), ("peft", "PeftModel"))
    library = next((name for name, kind in kinds if name in sys.modules and _is_a(model, kind)), None)
    if library is None:
        return assets
    holders = (collate, getattr(collate, "__self__", None))
    found = (getattr(holder, name, None) for name in ("tokenizer", "processor") for holder in holders)
    processors: list[Any] = [processor for processor in found if hasattr(processor, "save_pretrained")]
    class_name = type(model).__name__

    def write(folder: Path) -> None:
        for processor in processors:
            processor.save_pretrained(folder)
        if library == "diffusers":
            (folder / "config.json").write_text(settings, encoding="utf-8")
        elif library == "transformers":
            own = copy.deepcopy(model.config)
            own.architectures, own.dtype = [class_name], model.dtype
            own.save_pretrained(folder)
            if model.can_generate():  # its `save_pretrained` refuses settings that many published models have
                model.generation_config.to_json_file(folder / "generation_config.json")
        if assets is not None:
            assets(folder)

    settings = model.to_json_string() if library == "diffusers" else ""
    return write


def _is_a(model: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(model).__mro__)
