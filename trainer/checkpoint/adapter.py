"""A peft model's weights under the names of peft's own file, which leave out the adapter's name, and back."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.checkpoint.manifest import ADAPTER_CONFIG
from trainer.checkpoint.tensor_file import TensorFile, write_checked_tensors
from trainer.errors import InputError
from trainer.formats.records import adapter_names_for, adapter_names_in
from trainer.storage import disk
from trainer.storage.locations import Location

ADAPTER_WEIGHTS = "adapter_model.safetensors"
NAMES = "adapter_names.json"
"""`names` has the file's name for each of the model's."""
_ORIGINAL = ".original_module."
"""In the names of a module that peft trains a copy of."""
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
"""They change what an adapter computes, and no shape shows them."""
Assets = Callable[[Path], None]


def with_adapter_files(model: Any, assets: Assets | None) -> Assets | None:
    """A task's assets, and for a peft model what an export needs. Call it before the model is sharded."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel) or model.active_peft_config.is_prompt_learning:
        return assets
    names = _names(peft, model)

    def write(folder: Path) -> None:
        if assets is not None:
            assets(folder)
        if not (folder / ADAPTER_CONFIG).exists():
            model.active_peft_config.save_pretrained(folder)
        disk.write_json(folder / NAMES, {"names": names})

    return write


def _names(peft: Any, model: Any) -> dict[str, str]:
    state = model.state_dict(keep_vars=True)
    stand_ins = {name: value.detach() for name, value in state.items() if hasattr(value, "detach")}
    ours = {id(value): name for name, value in stand_ins.items()}
    theirs = peft.get_peft_model_state_dict(model, dict(stand_ins), model.active_adapter, save_embedding_layers=False)
    names = {ours[id(value)]: name for name, value in theirs.items() if id(value) in ours}
    # peft would leave out a layer that was unfrozen by hand, and a norm's statistics. It loads them if they are there.
    buffers = {name for name, _ in model.named_buffers() if _ORIGINAL not in name}
    changing = (name for name in stand_ins if name in buffers or state[name].requires_grad)
    return {name: name for name in changing} | names


def write_adapter(weights: dict[str, Any], folder: Path) -> bool:
    """Into a folder that has the assets. Returns whether the adapter holds all of the weights."""
    if not (folder / NAMES).exists():
        disk.write_json(folder / NAMES, {"names": adapter_names_for(weights)})
    names = disk.read_json(folder / NAMES)["names"]
    adapter = {name: weights[ours] for ours, name in names.items() if ours in weights}
    write_checked_tensors(adapter, folder / ADAPTER_WEIGHTS)
    return all(name in names or _ORIGINAL in name for name in weights)


def foreign_adapter(model: Any, folder: Location) -> dict[str, Any]:
    """One that peft itself has saved, under the names that it has in this model."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        raise InputError(f"{folder} is an adapter, and the task's model has none. Wrap that with peft.get_peft_model")
    theirs, ours = disk.read_json(folder / ADAPTER_CONFIG), model.active_peft_config.to_dict()
    for name in _SCALING:
        if (theirs.get(name) or None) != (ours.get(name) or None):
            raise InputError(
                f"{folder} has {name}={theirs.get(name)}, and the task's adapter {ours.get(name)}. Match it"
            )
    names = {name: own for own, name in _names(peft, model).items()}
    return {names.get(name, name): value for name, value in TensorFile(folder / ADAPTER_WEIGHTS).tensors().items()}


def read_adapter(folder: Location) -> dict[str, Any]:
    adapter = TensorFile(folder / ADAPTER_WEIGHTS).tensors()
    names = disk.read_json(folder / NAMES)["names"] if (folder / NAMES).exists() else adapter_names_in(adapter)
    return {ours: adapter[name] for ours, name in names.items() if name in adapter}
