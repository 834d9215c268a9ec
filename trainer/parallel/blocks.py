"""Finds a model's repeated blocks and its norms, and changes how they run without renaming anything."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.errors import InputError
from trainer.private.modules import Norm

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that share their class with a sibling in a list; single layers if there are no others."""
    return _find(model, composite=True) or _find(model, composite=False)


def repeated_sequences(model: nn.Module) -> list[nn.Module]:
    """Blocks that are written as bare nn.Sequentials. They have no class of their own for FSDP to go by."""
    own = [
        child for child in model.children() if type(child) is nn.Sequential and any(True for _ in child.parameters())
    ]
    if isinstance(model, _CONTAINERS) and len(own) > 1:
        return list(dict.fromkeys(own))
    return list(dict.fromkeys(block for child in model.children() for block in repeated_sequences(child)))


def _find(module: nn.Module, composite: bool) -> list[nn.Module]:
    def eligible(child: nn.Module) -> bool:
        has_parts = next(child.children(), None) is not None
        return type(child) not in _CONTAINERS and has_parts == composite and next(child.parameters(), None) is not None

    kinds = Counter(type(child) for child in module.children() if isinstance(module, _CONTAINERS) and eligible(child))
    found = []
    for child in module.children():
        found += [child] if kinds[type(child)] > 1 and eligible(child) else _find(child, composite)
    return list(dict.fromkeys(found))


def sparse_layers(model: nn.Module) -> dict[str, Any]:
    """The embeddings whose gradients are sparse."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    return {name: layer for name, layer in layers.items() if layer.sparse}


def refuse_sparse(model: nn.Module, strategy: str, otherwise: str = "train in one process") -> None:
    for name, layer in sparse_layers(model).items():
        if layer.weight.requires_grad:
            raise InputError(
                f"{strategy} cannot take the sparse gradient of {name or 'the model'}. Build it with sparse=False, "
                f"or {otherwise}"
            )


def norms_with_statistics(model: nn.Module) -> list[Norm]:
    return [module for module in model.modules() if isinstance(module, Norm) and module.track_running_stats]


# A replaced forward is a partial and no closure, so that a deep copy of the model runs its own layers.
def with_fp32_weights(norm: nn.Module) -> Callable[..., Any]:
    """The norm's forward. BatchNorm refuses half-precision weights beside its fp32 statistics."""
    return partial(_upcast, norm, norm.forward)


def _upcast(norm: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    shadows = {name: parameter.float() for name, parameter in norm.named_parameters(recurse=False)}
    vars(norm).update(shadows)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in shadows:
            del vars(norm)[name]


def recomputing(block: nn.Module) -> Callable[..., Any]:
    """The block's forward, keeping no activations. Dropout draws the same masks when it is run again."""
    return partial(_checkpointed, block.forward, norms_with_statistics(block))


def inside_recomputing(forward: Any, wrap: Callable[[Any], Any]) -> Any:
    """`wrap(forward)`, but for a block that recomputes it is the block's own work that is wrapped."""
    if isinstance(forward, partial) and forward.func is _checkpointed:
        return partial(_checkpointed, wrap(forward.args[0]), *forward.args[1:])
    return wrap(forward)


def _checkpointed(forward: Callable[..., Any], norms: list[Norm], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    passes = iter([nullcontext()])

    def counted(*args: Any, **kwargs: Any) -> Any:
        with next(passes, None) or _statistics_held(norms):
            return forward(*args, **kwargs)

    return checkpoint(counted if norms else forward, *args, use_reentrant=False, **kwargs)


@contextmanager
def _statistics_held(norms: list[Norm]) -> Iterator[None]:
    """The second pass must not count the batch into the running statistics again."""
    before = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, (momentum, tracked) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, tracked
