"""A checkpoint as a plain model folder, which needs nothing from this package."""

import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.checkpoint import disk
from trainer.checkpoint.manifest import FORMAT
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.writer import save_tensors
from trainer.errors import InputError

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
SUMMARY = "training.json"


def checkpoint_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """A state dict for the plain model, averaged if the run keeps an average. Tied tensors stand under each name."""
    names = {name: name for name in checkpoint.names("model/")} | checkpoint.state["aliases"]
    weights = {}
    for name, stored in names.items():
        kept = f"ema/{stored}" if f"ema/{stored}" in checkpoint.shapes else f"model/{stored}"
        weights[name] = checkpoint.tensor(kept).to(checkpoint.dtype(f"model/{stored}"))
    extra = checkpoint.decode(checkpoint.state["module_state"])
    return weights | {f"{name}._extra_state".lstrip("."): v.cpu() for name, v in extra.items() if isinstance(v, Tensor)}


def write_model(weights: dict[str, Tensor], assets: Path, folder: Path, summary: dict[str, Any]) -> None:
    with disk.new_folder(folder) as scratch:
        if assets.is_dir():
            others = shutil.ignore_patterns(WEIGHTS, ADAPTER_WEIGHTS, SUMMARY)
            shutil.copytree(assets, scratch, dirs_exist_ok=True, ignore=others, copy_function=shutil.copyfile)
        if (scratch / ADAPTER_CONFIG).exists():
            # peft's files leave out the adapter's name, and hold nothing of the base model.
            adapter = {name.replace(".default.", "."): value for name, value in weights.items() if ".default." in name}
            save_tensors(adapter, scratch / ADAPTER_WEIGHTS, {})
        else:
            save_tensors(weights, scratch / WEIGHTS, {})
        disk.write_json(scratch / SUMMARY, {"format": FORMAT} | summary)


def read_model(folder: Path) -> dict[str, Tensor]:
    """The weights of an exported model, named as in the model that trained."""
    try:
        if (folder / ADAPTER_WEIGHTS).exists():
            adapter = load_file(folder / ADAPTER_WEIGHTS)
            return {re.sub(r"(\.lora_[AB])\.", r"\1.default.", name): value for name, value in adapter.items()}
        return load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the weights in {folder}: {error}. Export them again") from error
