"""A peft model's weights under the names of peft's own file, which leave out the adapter's name, and back."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.checkpoint.tensor_file import TensorFile, write_checked_tensors
from trainer.storage import disk
from trainer.storage.locations import Place

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
NAMES = "adapter_names.json"
"""`names` has the file's name for each of the model's. `beside_the_model` asks for the whole state dict as well."""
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
        # A task that writes no adapter config has always got the whole state dict, and programs load that.
        if beside_the_model := not (folder / ADAPTER_CONFIG).exists():
            model.active_peft_config.save_pretrained(folder)
        disk.write_json(folder / NAMES, {"beside_the_model": beside_the_model, "names": names})

    return write


def _names(peft: Any, model: Any) -> dict[str, str]:
    state = model.state_dict(keep_vars=True)
    stand_ins = {name: value.detach() for name, value in state.items() if hasattr(value, "detach")}
    ours = {id(value): name for name, value in stand_ins.items()}
    theirs = peft.get_peft_model_state_dict(model, dict(stand_ins), model.active_adapter, save_embedding_layers=False)
    names = {ours[id(value)]: name for name, value in theirs.items() if id(value) in ours}
    # peft would leave out a layer that was unfrozen by hand, and a norm's statistics. It loads them if they are there.
    buffers = {name for name, _ in model.named_buffers() if ".original_module." not in name}
    changing = (name for name in stand_ins if name in buffers or state[name].requires_grad)
    return {name: name for name in changing} | names


def write_adapter(weights: dict[str, Any], folder: Path) -> bool:
    """Into a folder that has the assets. Returns whether the adapter is all that is to be written."""
    if (folder / NAMES).exists():
        record = disk.read_json(folder / NAMES)
    else:  # the assets are of release 1
        names = {name: re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name) for name in weights}
        record = {"beside_the_model": False, "names": {ours: name for ours, name in names.items() if name != ours}}
        disk.write_json(folder / NAMES, record)
    adapter = {name: weights[ours] for ours, name in record["names"].items() if ours in weights}
    write_checked_tensors(adapter, folder / ADAPTER_WEIGHTS)
    return not record["beside_the_model"]


def read_adapter(folder: Place) -> dict[str, Any]:
    adapter = TensorFile(folder / ADAPTER_WEIGHTS).tensors()
    if not (folder / NAMES).exists():  # release 1 wrote it
        return {re.sub(r"(\.(?:lora_[AB]|modules_to_save))\.", r"\1.default.", k): v for k, v in adapter.items()}
    return {ours: adapter[name] for ours, name in disk.read_json(folder / NAMES)["names"].items() if name in adapter}
