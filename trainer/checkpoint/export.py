"""A checkpoint as a plain model folder, which needs nothing from this package."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.checkpoint import disk, tree
from trainer.checkpoint.manifest import FORMAT, STATE
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.writer import save_tensors
from trainer.errors import InputError

WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
SUMMARY = "training.json"
_EXTRA_STATE, _OTHERS = "extra_state", "other_models"
StateDict = dict[str, Any]


def learner_prefix(name: str) -> str:
    """Of a model's tensors in a checkpoint. The task's own model has the empty name."""
    return f"learners/{name}/" if name else ""


def extra_state_key(module_name: str) -> str:
    return f"{module_name}._extra_state" if module_name else "_extra_state"


def checkpoint_weights(checkpoint: Checkpoint, learner: str = "") -> StateDict:
    """A state dict for the plain model, averaged if the run keeps an average. Tied tensors stand under each name."""
    prefix, state = learner_prefix(learner), checkpoint.state["learners"][learner] if learner else checkpoint.state
    listed = set(checkpoint.names(f"{prefix}model/")) - set(state.get("unlisted", ()))
    weights: StateDict = {}
    for name, stored in ({name: name for name in sorted(listed)} | state["aliases"]).items():
        live, averaged = f"{prefix}model/{stored}", f"{prefix}ema/{stored}"
        weights[name] = checkpoint.tensor(averaged if averaged in checkpoint.shapes else live).to(
            checkpoint.dtype(live)
        )
    extra = checkpoint.decode(state["module_state"], on_host=True)
    for kind in ("sparse_buffers", "own_entries"):
        weights |= checkpoint.decode(state.get(kind, {}), on_host=True)
    return weights | {extra_state_key(name): value for name, value in extra.items()}


def checkpoint_others(checkpoint: Checkpoint) -> Iterator[tuple[str, StateDict]]:
    """The state dict of each further model that the loop named, one at a time."""
    for name in checkpoint.state.get("exported", ()):
        if name in checkpoint.state["learners"]:
            yield name, checkpoint_weights(checkpoint, name)
        else:
            yield name, checkpoint.decode(checkpoint.state["extras"][name], on_host=True)


def write_model(
    weights: StateDict, others: Iterable[tuple[str, StateDict]], assets: Path, folder: Path, summary: dict[str, Any]
) -> None:
    with disk.new_folder(folder) as scratch:
        if assets.is_dir():
            ours = {WEIGHTS, ADAPTER_WEIGHTS, SUMMARY, _EXTRA_STATE, _OTHERS}
            shutil.copytree(
                assets,
                scratch,
                dirs_exist_ok=True,
                ignore=lambda inside, _: ours if Path(inside) == assets else (),
                copy_function=shutil.copyfile,
            )
        if (scratch / ADAPTER_CONFIG).exists():
            # peft's files leave out the adapter's name, and hold nothing of the base model.
            adapter = {name.replace(".default.", "."): value for name, value in weights.items() if ".default." in name}
            save_tensors(adapter, scratch / ADAPTER_WEIGHTS, {})
        else:
            _write_state(weights, scratch)
        for name, state in others:
            _write_state(state, scratch / _OTHERS / quote(name, safe="").replace(".", "%2E"))
        disk.write_json(scratch / SUMMARY, {"format": FORMAT} | summary)


def _write_state(state: StateDict, folder: Path) -> None:
    """What is not a plain tensor goes into a folder of its own, where no other library takes it for weights."""
    plain = {name: value for name, value in state.items() if isinstance(value, Tensor) and not value.is_sparse}
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(plain, folder / WEIGHTS, {})
    if rest := {name: value for name, value in state.items() if name not in plain}:
        tensors: dict[str, Tensor] = {}
        text = json.dumps(tree.encode(rest, "state", tensors))
        (folder / _EXTRA_STATE).mkdir()
        save_tensors({name: t.contiguous() for name, t in tensors.items()}, folder / _EXTRA_STATE / WEIGHTS, {})
        disk.write_text(folder / _EXTRA_STATE / STATE, text)


def read_model(folder: Path) -> StateDict:
    """The weights of an exported model, named as in the model that trained."""
    try:
        if (folder / ADAPTER_WEIGHTS).exists():
            adapter = load_file(folder / ADAPTER_WEIGHTS)
            return {re.sub(r"(\.lora_[AB])\.", r"\1.default.", name): value for name, value in adapter.items()}
        weights: StateDict = load_file(folder / WEIGHTS)
        if (extra := folder / _EXTRA_STATE).exists():
            weights |= tree.decode(disk.read_json(extra / STATE), load_file(extra / WEIGHTS).__getitem__)
        return weights
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot read the weights in {folder}: {error}. Export them again") from error


def read_others(folder: Path) -> Iterator[tuple[str, StateDict]]:
    for path in sorted(folder.glob(f"{_OTHERS}/*/{WEIGHTS}")):
        yield unquote(path.parent.name), read_model(path.parent)
