"""Where a model's state dict differs from the plain list of its parameters and buffers."""

from typing import NamedTuple

from torch import nn

from trainer.parallel.buffers import saved_buffers


class StateDictNames(NamedTuple):
    aliases: dict[str, str]
    """The keys of tensors that we name otherwise, as tied ones, each with our name."""
    unlisted: list[str]
    """Our names that are not keys, as inside a wrapper that hides itself."""
    own_entries: list[str]
    """The keys that a module's own hook adds."""


def state_dict_names(model: nn.Module) -> StateDictNames:
    ours = {id(tensor): name for name, tensor in model.named_parameters()}
    for name, place in (buffers := saved_buffers(model)).items():
        ours.setdefault(id(getattr(*place)), name)
    listed, names = model.state_dict(keep_vars=True), {*ours.values(), *buffers}
    aliases = {key: ours[id(value)] for key, value in listed.items() if ours.get(id(value), key) != key}
    own = [key for key in listed if key not in names and key not in aliases and not key.endswith("_extra_state")]
    return StateDictNames(aliases, [name for name in ours.values() if name not in listed], own)
