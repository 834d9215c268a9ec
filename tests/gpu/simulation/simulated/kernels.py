"""One kernel for every operator: check CUDA's rules, then run the CPU's kernel on the same memory."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from simulated import memory
from simulated.counters import NAME, counters
from simulated.memory import is_ours
from simulated.runtime import generator

aten, _CPU = torch.ops.aten, torch.device("cpu")
_library = torch.library.Library("aten", "IMPL")

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_ALLOCATIONS = {"empty", "empty_strided", "resize_"}
# These have no CPU kernel of their own, and their default one would not reach ours.
_WITHOUT_CPU_KERNEL = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their result, or its shape, depends on values that only the device has.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave", "_unique2"}
_WAITING |= {"unique_dim", "unique_consecutive"}
# From the documentation of torch.use_deterministic_algorithms.
_NOT_DETERMINISTIC = {"nll_loss2d_forward", "put_", "histc", "_ctc_loss_backward", "max_unpool2d", "max_unpool3d"} | {
    f"{name}_backward"
    for name in (
        *("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d"),
        *("fractional_max_pool2d", "fractional_max_pool3d", "grid_sampler_2d", "grid_sampler_3d"),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
        *("reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
    )
}


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        is_list_operator = name.startswith("_foreach_") and not overload.endswith("out")
        if (
            namespace != "aten"
            or has_kernel(full_name, "PrivateUse1")
            or has_kernel(full_name, "CompositeImplicitAutograd")
        ):
            continue
        if has_kernel(full_name, "CPU") or full_name in _WITHOUT_CPU_KERNEL or is_list_operator:
            operator = getattr(getattr(aten, name), overload or "default")
            kernel = (
                partial(operator.redispatch, memory.CPU_KEY) if name in _VIEWS else partial(_launch, name, operator)
            )
            _library.impl(operator, kernel, "PrivateUse1")


def _launch(name, operator, /, *args, **kwargs):
    if name not in _ALLOCATIONS:
        counters.launches[name] += 1
    if name == "copy_":
        return _copy(*args, **kwargs)
    _refuse_mixed_devices(name, operator, args, kwargs)
    if name in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        text = f"{name} does not have a deterministic implementation, but you set 'torch.use_deterministic_algorithms'."
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(text)
        warnings.warn(text, stacklevel=1)
    if name in _WAITING:
        memory.wait(name)
    if name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
        memory.wait("indexing by a mask")
    return _run_on_host(operator, args, kwargs)


def _copy(target, source, non_blocking=False):
    if is_ours(target) != is_ours(source) and not non_blocking:
        memory.wait("a copy to the device" if is_ours(target) else "a copy to the host")
    if non_blocking and memory.is_pinned(target):
        memory.copy_later(target, memory.on_host(source))
        return target
    return _run_on_host(aten.copy_.default, (target, source), {})


def _refuse_mixed_devices(name, operator, args, kwargs):
    """A CPU tensor may stand for a number, or index a tensor of the device."""
    checked = (args[0], args[2:]) if name in _INDEXING else (args, tuple(kwargs.values()))
    if not (on_cpu := [tensor for tensor in _tensors(checked) if tensor.is_cpu and tensor.numel()]):
        return
    written = _tensors([arg for arg, entry in zip(args, operator._schema.arguments, strict=False) if entry.is_write])
    takes_numbers = name not in ("cat", "stack") and not name.startswith("_fused")
    if not takes_numbers or any(tensor.ndim for tensor in on_cpu) or any(tensor.is_cpu for tensor in written):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {NAME}:0 and cpu! "
            f"(in {operator})"
        )


@contextmanager
def _drawing_on_the_device():
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _run_on_host(operator, args, kwargs):
    originals, aliases = {}, []

    def down(value):
        if isinstance(value, torch.Tensor):
            alias = value if value.is_cpu else memory.on_host(value)
            originals[id(alias)] = value
            if alias is not value:
                aliases.append((value, alias))
            return alias
        return _CPU if isinstance(value, torch.device) else value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else memory.on_device(value)

    args, kwargs = _map(down, args), {name: _map(down, value) for name, value in kwargs.items()}
    drawing = _drawing_on_the_device if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext
    if len(args) > 1 and isinstance(args[1], int | float) and str(operator._schema.arguments[1].type) == "Tensor":
        operator = operator.overloadpacket  # a number that stood for a tensor needs the overload for numbers
    with drawing():
        result = operator(*args, **kwargs)
    if counters.capturing is not None and "empty" not in str(operator):
        counters.capturing.append(partial(_replay, operator, drawing, args, kwargs, result))
    for original, alias in aliases:
        if original.shape != alias.shape or original.stride() != alias.stride():  # the kernel has resized it
            memory.point_at(original, alias)
    return _map(up, result)


def _replay(operator, drawing, args, kwargs, captured):
    with drawing():
        fresh = operator(*args, **kwargs)
    for target, value in zip(_tensors([captured]), _tensors([fresh]), strict=True):
        if target is not value:
            target.copy_(value)


def _map(change, value):
    """torch's own tree_map would take most of a kernel's time."""
    return type(value)([_map(change, item) for item in value]) if type(value) in (list, tuple) else change(value)


def _tensors(values):
    found = []
    _map(found.append, values)
    return [value for value in found if isinstance(value, torch.Tensor)]
