"""Calls into other libraries' private parts, each with its reason. The tests fail without any that a CPU can show."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as torch_optimizers
from torch.utils import _python_dispatch, _pytree

# torch documents these as the way to intercept operators, and keeps them in private modules.
DispatchMode: Any = _python_dispatch.TorchDispatchMode
outside_dispatch_modes = _python_dispatch._disable_current_modes
# A plain Library keeps its kernels registered until Python collects it.
scoped_library = torch.library._scoped_library
# A custom operator's body runs with this or without, by its caller, and a compiled function would tell the two apart.
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
leaves_of, map_leaves = _pytree.tree_leaves, _pytree.tree_map


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """The object's own attribute, for the length of the block. Unlike a wrapper, this leaves its type as it is."""
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        if before is not None:
            vars(owner)[name] = before


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A library's switch, for the length of the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def without_duck_shapes() -> AbstractContextManager[None]:
    """The compiler takes sizes that are equal in the first batch for one size, and compiles again once they differ."""
    from torch.fx.experimental import _config

    return setting(_config, "use_duck_shape", False)


def without_size_thresholds() -> AbstractContextManager[None]:
    """On a GPU this fusion holds from some number of tokens on, and a batch on the other side compiles again."""
    from torch._inductor.config import triton

    return setting(triton, "mix_order_reduction", False) if hasattr(triton, "mix_order_reduction") else nullcontext()


def with_known_graphs_only(function: Any) -> Any:
    """It runs the graphs that the function has, or else eagerly. The public stance would hold for its callees too."""
    return torch._dynamo.run(function)


def settle_buckets(ddp: DistributedDataParallel) -> None:
    """Without its search, DDP regroups its buckets after one backward pass, which reorders the sums over three ranks.

    A resume would do that at another step. So it is done now, after a pass of zeros in the parameters' order.
    """
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    total: Any = sum(parameter.sum() * 0 for parameter in ddp.parameters() if parameter.requires_grad)
    total.backward()
    ddp.reducer._rebuild_buckets()


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """DDP averages only the parameters that were trainable when it was made, and has no call to add others."""
    ddp._remove_autograd_hooks()
    ddp.__setstate__(ddp.__getstate__())


def _groups_of(unit: Any) -> list[Any]:
    """Older releases of torch have at most one for each unit."""
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _parameter_groups(units: list[Any]) -> list[Any]:
    """The root comes first, and sets up the others. Else the first unit to run would take itself for a root."""
    units[0]._get_fsdp_state()._lazy_init()
    return [group for unit in units for group in _groups_of(unit)]


def settle_gradient_types(units: list[Any]) -> None:
    """FSDP decides once in which type a unit's gradients are reduced, and finds none for a unit that is frozen."""
    for group in _parameter_groups(units):
        group._init_mp_dtypes()


@contextmanager
def gathered(units: list[Any], staying: int) -> Iterator[None]:
    """The first `staying` FSDP units keep their whole weights. FSDP can set that, but not read or restore it."""
    _parameter_groups(units)
    with ExitStack() as stack:
        for unit in units[:staying]:
            for group in _groups_of(unit):
                stack.callback(setattr, group, "post_forward_mesh_info", group.post_forward_mesh_info)
                group.post_forward_mesh_info = None
            unit.unshard()
        yield


@contextmanager
def assignable_shards() -> Iterator[None]:
    """`parameter.data = ...` on a sharded parameter is lost without a word. This makes it a copy into the shard."""
    from torch.distributed.tensor import DTensor

    usual: Any = Tensor.data

    def assign(tensor: Any, value: Any) -> None:
        if isinstance(tensor, nn.Parameter) and (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
            tensor.detach().copy_(value.detach())
        else:
            usual.__set__(tensor, value)

    DTensor.data = property(usual.__get__, assign)  # type: ignore[assignment]
    try:
        yield
    finally:
        del DTensor.data


def before_engine_backward(engine: Any, look: Callable[[], None]) -> None:
    """DeepSpeed has no hook for the start of a backward pass. After one that it did not expect, it fails obscurely."""
    usual = engine._backward_prologue

    def prologue() -> None:
        look()
        usual()

    engine._backward_prologue = prologue


def report_overflow(scaler: Any, optimizer: Any, overflowed: Any) -> None:
    """The scaler skips a step for gradients that are not finite. This adds our other reasons, without waiting."""
    for found_inf in scaler._found_inf_per_device(optimizer).values():
        found_inf.add_(overflowed).clamp_(max=1)


def trusted_by_the_scaler(optimizer: Any, is_trusted: bool) -> AbstractContextManager[None]:
    """The scaler leaves it to fused optimizers alone to skip an overflowed step, and for others waits to look."""
    return replaced(optimizer, "_step_supports_amp_scaling", is_trusted)


def step_hooks(optimizer: Any) -> list[Any]:
    """torch has no call that lists them."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    of_all = torch_optimizers._global_optimizer_pre_hooks, torch_optimizers._global_optimizer_post_hooks
    return [hook for hooks in (*own, *of_all) for hook in hooks.values()]


@contextmanager
def as_if_alone() -> Iterator[None]:
    """A torchmetrics object would wait in `compute` for the other processes, which do not run the metrics."""
    with replaced(dist, "is_initialized", lambda: False):
        yield


def tensor_without_memory(kind: Any, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Any:
    """Of a subclass that answers every operator itself."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=torch.device("cpu"))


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


def allocate_meta_parameters(model: nn.Module, device: torch.device) -> None:
    """`to_empty` would also wipe the tensors that have values."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)


def before_each_partitioning(fill: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """ZeRO-3 takes a parameter from the main process and cuts it up, one after the other, and has no hook there."""
    from deepspeed.runtime.zero.partition_parameters import Init

    usual = Init._zero_init_param

    def partition(init: Any, parameter: Tensor) -> None:
        fill(parameter)
        usual(init, parameter)

    return patch.object(Init, "_zero_init_param", partition)
