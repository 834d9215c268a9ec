"""DDP and FSDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from trainer.scoped import setting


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


@contextmanager
def new_groups_wait(timeout: timedelta) -> Iterator[None]:
    """HSDP and DeepSpeed make groups without naming a timeout, and a group does not inherit its parent's."""
    with setting(c10d, "default_pg_timeout", timeout), setting(c10d, "default_pg_nccl_timeout", timeout):
        yield


def local_shard(sharded: Any) -> Tensor:
    """`to_local` goes through autograd, which costs more than all else that is done with a shard in a step."""
    return sharded._local_tensor.detach()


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
