"""A checkpoint as a plain model folder, which needs nothing from this package."""

import fnmatch
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from torch import Tensor

from trainer import tree
from trainer.catalog import recipe_part
from trainer.checkpoint.adapter import ADAPTER_WEIGHTS, read_adapter, write_adapter
from trainer.checkpoint.inventory import SUMMARY, Flaw, inventory_of, set_aside_if_touched
from trainer.checkpoint.manifest import ADAPTER_CONFIG, FORMAT, RECIPE, STATE
from trainer.checkpoint.raw_tensor_file import MODEL_REMEDY
from trainer.checkpoint.reader import Checkpoint
from trainer.checkpoint.tensor_file import TensorFile, write_checked_tensors
from trainer.errors import InputError, number_from_env
from trainer.lazy.stored import Stored, whole
from trainer.messages import warn
from trainer.storage import disk
from trainer.storage.locations import Location

WEIGHTS = "model.safetensors"
_USUAL, _OF_DIFFUSERS = _STEMS = "model", "diffusion_pytorch_model"
_EXTRA_STATE, _OTHERS = "extra_state", "other_models"
StateDict = dict[str, Any]
"""Its plain tensors may be `Stored`, which `in_memory` reads."""


def in_memory(state: StateDict) -> StateDict:
    return {name: whole(value) for name, value in state.items()}


def learner_prefix(name: str) -> str:
    """Of a model's tensors in a checkpoint. The task's own model has the empty name."""
    return f"learners/{name}/" if name else ""


def extra_state_key(module_name: str) -> str:
    return f"{module_name}._extra_state" if module_name else "_extra_state"


def checkpoint_weights(checkpoint: Checkpoint, learner: str = "") -> StateDict:
    """A state dict for the plain model, averaged if the run keeps an average. Tied tensors stand under each name."""
    prefix, state = learner_prefix(learner), checkpoint.state["learners"][learner] if learner else checkpoint.state
    listed = set(checkpoint.names(f"{prefix}model/")) - set(state["unlisted"])
    weights: StateDict = {}
    for name, stored in ({name: name for name in sorted(listed)} | state["aliases"]).items():
        live, averaged = f"{prefix}model/{stored}", f"{prefix}ema/{stored}"
        weights[name] = checkpoint.stored(averaged if averaged in checkpoint.shapes else live).to(
            checkpoint.dtype(live)
        )
    extra = checkpoint.decode(state["module_state"], on_host=True)
    for kind in ("sparse_buffers", "own_entries"):
        weights |= checkpoint.decode(state[kind], on_host=True)
    return weights | {extra_state_key(name): value for name, value in extra.items()}


def checkpoint_others(checkpoint: Checkpoint) -> Iterator[tuple[str, StateDict]]:
    """The state dict of each further model that the loop named, one at a time."""
    for name in checkpoint.state["exported"]:
        if name in checkpoint.state["learners"]:
            yield name, checkpoint_weights(checkpoint, name)
        else:
            yield name, checkpoint.decode(checkpoint.state["extras"][name], on_host=True)


def write_model(
    weights: StateDict, others: Iterable[tuple[str, StateDict]], assets: Path, folder: Path, summary: dict[str, Any]
) -> None:
    with disk.new_folder(folder) as scratch:
        if assets.is_dir():
            for name in assets_among({path.name for path in assets.iterdir()}):
                copy_tree(assets / name, scratch / name)
        if not ((scratch / ADAPTER_CONFIG).exists() and write_adapter(weights, scratch)):
            _write_state(weights, scratch, _OF_DIFFUSERS if is_of_diffusers(scratch) else _USUAL)
        for name, state in others:
            (scratch / _OTHERS).mkdir(exist_ok=True)
            (own := scratch / _OTHERS / quote(name, safe="").replace(".", "%2E")).mkdir(exist_ok=True)
            _write_state(state, own)
        files = inventory_of(scratch, with_weights=False)
        files.pop("README.md", None)  # a card is written later, and is there to be edited
        disk.write_json(scratch / SUMMARY, {"format": FORMAT} | summary | {"files": files})
        set_aside_if_touched(folder, scratch)


def is_of_diffusers(folder: Path) -> bool:
    return (folder / "config.json").is_file() and b'"_diffusers_version"' in (folder / "config.json").read_bytes()


def assets_among(names: set[str]) -> set[str]:
    """Those that `write_model` does not make itself."""
    weights = (name for stem in _STEMS for name in (_whole(stem), _shard(stem, "*", "*"), _index(stem)))
    ours = (*weights, ADAPTER_WEIGHTS, SUMMARY, _EXTRA_STATE, _OTHERS)
    return {name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in ours)}


def copy_tree(source: Path, target: Path) -> None:
    """`copytree` would make the target's parents, and with them a run folder that has been moved."""
    if source.is_dir():
        target.mkdir()
        for inner in source.iterdir():
            copy_tree(inner, target / inner.name)
    else:
        shutil.copyfile(source, target)


def refuse_damage(folder: Location, flaws: list[Flaw]) -> None:
    for flaw in sorted(flaws, key=lambda flaw: not flaw.is_damage):
        if flaw.is_damage:
            raise InputError(f"the model in {folder} is damaged: {flaw.text}. {MODEL_REMEDY}")
        warn(f"in {folder}, {flaw.text}. If that is not your own change: {MODEL_REMEDY[0].lower()}{MODEL_REMEDY[1:]}")


def _write_state(state: StateDict, folder: Path, stem: str = _USUAL) -> None:
    """What is not a plain tensor goes into a folder of its own, where no other library takes it for weights."""
    plain = {
        name: value
        for name, value in state.items()
        if isinstance(value, Stored) or (isinstance(value, Tensor) and not value.is_sparse)
    }
    _write_shards(plain, folder, stem)
    if rest := {name: value for name, value in state.items() if name not in plain}:
        tensors: dict[str, Tensor] = {}
        text = json.dumps(tree.encode(rest, "state", tensors))
        (folder / _EXTRA_STATE).mkdir()
        write_checked_tensors(tensors, folder / _EXTRA_STATE / WEIGHTS)
        disk.write_text(folder / _EXTRA_STATE / STATE, text)


def _write_shards(tensors: StateDict, folder: Path, stem: str) -> None:
    """One file, or for a large model several and an index, as `transformers` has them."""
    limit, filled = number_from_env("TRAINER_SHARD_MB", 5000) * 1e6, 0
    shards: list[StateDict] = [{}]
    for name, tensor in tensors.items():
        if shards[-1] and filled + tensor.nbytes > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    if len(shards) == 1:
        write_checked_tensors(tensors, folder / _whole(stem))
        return
    files = {_shard(stem, f"{number:05d}", f"{len(shards):05d}"): shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        write_checked_tensors(shard, folder / file)
    size, homes = sum(t.nbytes for t in tensors.values()), {name: file for file in files for name in files[file]}
    disk.write_json(folder / _index(stem), {"metadata": {"total_size": size}, "weight_map": homes})


def _whole(stem: str) -> str:
    return f"{stem}.safetensors"


def _shard(stem: str, number: str, count: str) -> str:
    return f"{stem}-{number}-of-{count}.safetensors"


def _index(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def has_weights(folder: Location) -> bool:
    return any((folder / name(stem)).exists() for stem in _STEMS for name in (_whole, _index))


def read_model(folder: Location) -> StateDict:
    """The weights of an exported model, named as in the model that trained."""
    try:
        if (folder / ADAPTER_WEIGHTS).exists() and not has_weights(folder):
            return read_adapter(folder)
        weights: StateDict = {}
        for file in _weight_files(folder):
            weights |= TensorFile(folder / file).tensors()
        if (folder / SUMMARY).exists() and disk.read_json(folder / SUMMARY).get("layout"):  # of another library
            return recipe_part(disk.read_json(folder / RECIPE)["recipe"], "export").own_weights(weights, folder)
        if (extra := folder / _EXTRA_STATE).exists():
            tensors = in_memory(TensorFile(extra / WEIGHTS).tensors())
            weights |= tree.decode(disk.read_json(extra / STATE), tensors.__getitem__)
        return weights
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot read the weights in {folder}: {error}. {MODEL_REMEDY}") from error


def _weight_files(folder: Location) -> list[str]:
    for stem in _STEMS:
        if (index := folder / _index(stem)).exists():
            # By their last names, so that the index cannot lead outside the folder.
            return sorted({Path(file).name for file in disk.read_json(index)["weight_map"].values()})
        if (folder / _whole(stem)).exists():
            return [_whole(stem)]
    return [WEIGHTS]


def read_others(folder: Location) -> Iterator[tuple[str, StateDict]]:
    for name in sorted(path.name for path in (folder / _OTHERS).glob("*") if has_weights(path)):
        yield unquote(name), read_model(folder / _OTHERS / name)
