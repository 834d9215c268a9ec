"""Several processes with a device each: a process group with NCCL's rules over gloo, and what DDP and FSDP need."""

import os
import threading

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from simulated import memory
from simulated.counters import NAME, counters

BACKEND = "simulated_ccl"
OFFLOADS = os.environ.get("FSDP_OFFLOAD_PARAMS") == "true"


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return BACKEND

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    group_name = property(getGroupName)

    def _run(self, collective, *args):
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("a second thread's collectives can reach the processes in different orders")
        counters.launches[collective] += 1
        getattr(self._gloo, collective)(*tree_map(_on_host, args)).wait()
        (done := torch.futures.Future()).set_result(args[0])
        return torch._C._distributed_c10d._create_work_from_future(done)

    def allreduce(self, tensors, options=None):
        return self._run("allreduce", tensors, options or dist.AllreduceOptions())

    def reduce(self, tensors, options):
        return self._run("reduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._run("broadcast", tensors, options)

    def allgather(self, outputs, inputs, options=None):
        return self._run("allgather", outputs, inputs)

    def all_to_all_single(self, received, sent, received_sizes, sent_sizes, options=None):
        return self._run("alltoall_base", received, sent, received_sizes, sent_sizes, dist.AllToAllOptions())

    def barrier(self, opts=None):
        return self.allreduce([torch.zeros(1, device=NAME)])

    def all_gather_single(self, whole, part, options=None):
        return self.allgather([list(whole.view(self.size(), -1))], [part.view(-1)])

    def reduce_scatter_single(self, part, whole, options):
        work = self.allreduce([total := whole.clone()])
        divisor = self.size() if options.reduceOp == dist.ReduceOp.AVG else 1
        part.copy_(total.view(self.size(), -1)[self.rank()].view_as(part) / divisor)
        return work

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single


def _on_host(value):
    if isinstance(value, torch.Tensor) and not memory.is_ours(value):
        if OFFLOADS:  # such a launch has gloo beside NCCL
            return value
        raise RuntimeError("No backend type associated with device type cpu")
    return memory.on_host(value) if isinstance(value, torch.Tensor) else value


def install():
    dist.Backend.register_backend(BACKEND, Group, devices=[NAME])
    _adapt_accelerate()
    _adapt_ddp()
    _adapt_fsdp()
    _adapt_offloading()


def _adapt_accelerate():
    """It knows the devices that can have several processes by their names."""
    from accelerate import DistributedType, PartialState

    usual_backend, usual_device = PartialState._prepare_backend, PartialState.set_device

    def prepare_backend(state, cpu=False, *args):
        if dist.is_initialized() and not cpu:
            return BACKEND, DistributedType.MULTI_GPU
        return usual_backend(state, cpu, *args)

    def set_device(state):
        if state.backend == BACKEND:
            state.device = torch.device(NAME, 0)
        usual_device(state)

    PartialState._prepare_backend, PartialState.set_device = prepare_backend, set_device


def _adapt_ddp():
    """Its search for unused parameters needs a pinned allocator in C++. As with the search, the buckets stay put."""
    ddp = torch.nn.parallel.DistributedDataParallel
    usual = ddp.__init__

    def init(self, module, device_ids=None, output_device=None, **options):
        usual(self, module, device_ids and [0], **options | {"find_unused_parameters": False})

    ddp.__init__, dist.Reducer._rebuild_buckets = init, lambda reducer: False


def _adapt_fsdp():
    """It frees weights by resizing their storage, which takes an allocator in C++. Here they stay."""
    usual_resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda s, size: s if s.device.type == NAME else usual_resize(s, size)


def _adapt_offloading():
    """A copy to the host that does not block needs a pinned allocator in C++. FSDP's gradients go by one that does."""
    usual_to = torch.Tensor.to

    def to(tensor, *args, **options):
        if options.get("non_blocking") and args == (torch.device("cpu"),):
            options["non_blocking"] = False
        return usual_to(tensor, *args, **options)

    if OFFLOADS:
        torch.Tensor.to = to
