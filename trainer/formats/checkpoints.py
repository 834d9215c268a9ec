"""A checkpoint's state.json, from any release, with the entries of today's."""

import re
from collections.abc import Mapping
from typing import Any

from trainer.errors import InputError, refuse_other_names

Json = dict[str, Any]
# None stands for what was not recorded.
_RUN: Json = {"learners": {}, "optimizers": {}, "exported": [], "lines_of_this_step": None, "lines_before": 0}
_MODEL: Json = {
    "unlisted": [],
    "reshaped_buffers": [],
    "unfrozen": [],
    "sparse_buffers": {},
    "own_entries": {},
    "switches": None,
}
_OPTIMIZER: Json = {"optimizer_class": None, "optimizer_members": None, "optimizer_shared": {}, "has_own_guard": False}


def upgrade_state(state: Json) -> Json:
    state = _RUN | _MODEL | _OPTIMIZER | {"is_interim": False, "witness": None} | state
    for kind, defaults in (("learners", _MODEL), ("optimizers", _OPTIMIZER)):
        state[kind] = {name: defaults | own for name, own in state[kind].items()}
    state["parts"].get("best", {}).setdefault("last", None)
    if state["format"] == 1:
        sums = state["parts"]["ledger"]  # it had one divisor for all
        sums["counts"] = dict.fromkeys(sums["sums"], sums.pop("count")) | {"grad_norm": sums.pop("good_steps")}
        sums["sums"]["grad_norm"] = sums.pop("grad_norms")
    return state


def load_stored_otherwise(checkpoint: Any, models: Mapping[str, Any], optimizers: Mapping[str, Any]) -> set[str]:
    """Load those further models and optimizers that the checkpoint does not hold as today's would, and name them.

    Format 1 kept them whole, among the other objects and under their wrappers' names.
    """
    extras = checkpoint.state["extras"] if checkpoint.state["format"] == 1 else {}
    for name in models.keys() & extras.keys():
        models[name].set_weights(_unwrapped(checkpoint.decode(extras[name]), set(models[name].strategy.parameters)))
    for name in optimizers.keys() & extras.keys():
        _load_optimizer(optimizers[name], checkpoint.decode(extras[name]))
    # The parameters of no named model were not saved then.
    unsaved = {name for name, model in models.items() if extras and not model.is_exported}
    return (extras.keys() & {*models, *optimizers}) | unsaved


def _unwrapped(weights: Json, needed: set[str]) -> Json:
    for _ in ("DDP", "torch.compile"):
        if not needed <= weights.keys():
            weights = {re.sub(r"^(module|_orig_mod)\.", "", name): value for name, value in weights.items()}
    refuse_other_names(needed, needed & weights.keys(), "the checkpoint")
    return weights


def _load_optimizer(optimizer: Any, stored: Json) -> None:
    """From torch's own form, which numbers the parameters."""
    if not optimizer.strategy.keeps_gradients:
        raise InputError(f"{optimizer.name} was saved by release 1. Go on to the next checkpoint without DeepSpeed")
    for group, names, saved in zip(
        optimizer.plain.param_groups, optimizer.members(), stored["param_groups"], strict=True
    ):
        group.update({key: value for key, value in saved.items() if key != "params"})
        for name, number in zip(names, saved["params"], strict=True):
            for key, value in stored["state"].get(number, {}).items():
                optimizer.set_state(name, key, value)
