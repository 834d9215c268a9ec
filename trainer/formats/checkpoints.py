"""Resuming from a checkpoint of format 1.

It kept further models and optimizers whole, among the extras and under their wrappers' names, and its ledger had one
divisor for all sums. The rest of it is read as format 2 is.
"""

import re
from typing import Any

from trainer.checkpoint.reader import Checkpoint
from trainer.training.learner import refuse_other_names
from trainer.training.learners import Learners


def migrate(checkpoint: Checkpoint, learners: Learners) -> None:
    """Load the further models and optimizers, and give `checkpoint.state` the form of format 2."""
    state, extras = checkpoint.state, checkpoint.state["extras"]
    optimizers = {optimizer.name: optimizer for optimizer in learners.optimizers if optimizer.name}
    refuse_other_names([*learners.models_by_name, *optimizers, *learners.extras], extras, str(checkpoint.folder))
    for learner in learners.all:
        if learner.name in extras:
            weights = _unwrapped(checkpoint.decode(extras[learner.name]), set(learner.backend.parameters))
            learner.set_weights(weights)
    for name, optimizer in optimizers.items():
        optimizer.load_state_dict(checkpoint.decode(extras[name]))
    ledger = state["parts"]["ledger"]
    ledger["counts"] = dict.fromkeys(ledger["sums"], ledger.pop("count")) | {"grad_norm": ledger.pop("good_steps")}
    ledger["sums"]["grad_norm"] = ledger.pop("grad_norms")
    state.update(learners={}, optimizers={}, lines_of_this_step=None)


def _unwrapped(weights: dict[str, Any], needed: set[str]) -> dict[str, Any]:
    for _ in ("DDP", "torch.compile"):
        if not needed <= weights.keys():
            weights = {re.sub(r"^(module|_orig_mod)\.", "", name): value for name, value in weights.items()}
    refuse_other_names(needed, needed & weights.keys(), "the checkpoint")
    return weights
