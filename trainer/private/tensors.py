"""torch's tensors, operators and dispatcher."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

# torch documents these as the way to intercept operators, and keeps them in private modules.
DispatchMode: Any = _python_dispatch.TorchDispatchMode
outside_dispatch_modes = _python_dispatch._disable_current_modes
leaves_of, map_leaves = _pytree.tree_leaves, _pytree.tree_map

# One kernel for a whole list of tensors. They have no public names.
foreach_add_, foreach_sub_, foreach_lerp_ = torch._foreach_add_, torch._foreach_sub_, torch._foreach_lerp_
foreach_copy_, foreach_mul, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul, torch._foreach_mul_

# A plain Library keeps its kernels registered until Python collects it.
scoped_library = torch.library._scoped_library
# What `Tensor.to` reaches a dispatch mode as.
TO_COPY = torch.ops.aten._to_copy
# The operators behind the backward pass of fused attention, which has no switch for its deterministic kernels.
ATTENTION_GRADIENTS = [
    "_flash_attention_backward",
    "_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
]
# `nn.Parameter` marks a tensor of a subclass with this attribute, in place of wrapping it.
PARAMETER_MARK = "_is_param"


def tensor_without_memory(kind: Any, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Any:
    """Of a subclass that answers every operator itself, also `prim.device`.

    Beneath that it is a meta tensor, so torch refuses to make it a real tensor's `data`. With a CPU tensor's keys, the
    real one would take over the missing memory and crash when it is read.
    """
    meta = torch.device("meta")
    return Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=meta, dispatch_device=True)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator changes in place, which only its schema tells."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [
        given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write
    ]
    if operator is torch.ops.aten.native_batch_norm.default and given["training"]:  # its schema leaves these out
        changed += [given["running_mean"], given["running_var"]]
    return [leaf for leaf in leaves_of(changed) if isinstance(leaf, Tensor)]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public calls ask for coalescing, which would change the order of later sums."""
    return tensor._indices(), tensor._values()


def is_in_a_backward_pass() -> bool:
    """As when a block is recomputed. torch has no public call for it."""
    return torch._C._current_graph_task_id() != -1


def is_under_functorch() -> bool:
    """Its transforms refuse an autograd function of the older kind, and have no public sign."""
    return torch._C._are_functorch_transforms_active()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The only entry to oneDNN's fp32 product for plain tensors."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
