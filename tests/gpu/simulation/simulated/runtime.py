"""The device's module, `torch.simulated`, and the parts of torch that a backend in C++ would have filled in."""

import os
from contextlib import contextmanager, nullcontext

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from simulated import memory
from simulated.counters import NAME, counters

generator = torch.Generator()


class Stream:
    """Also an event. All work is done when its call returns, so there is nothing to order."""

    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        memory.wait("synchronize")

    def record_event(self, *args):
        return self

    wait_stream = wait_event = record = wait = query = record_event


class Graph:
    """A replay runs the captured kernels on the captured memory, and no Python of the program."""

    def __init__(self):
        self.kernels = []

    def replay(self):
        counters.launches["graph"] += 1
        with torch.no_grad():
            for kernel in self.kernels:
                kernel()

    def pool(self):
        return None


class DeviceModule(_DummyBackendModule):
    CUDAGraph = Graph
    Stream = Event = current_stream = Stream
    counters = counters

    def manual_seed(self, seed):
        generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device=None):
        return os.environ.get("SIMULATED_NAME", "Python on the CPU")

    def is_bf16_supported(self, including_emulation=True):
        return including_emulation or os.environ.get("SIMULATED_BF16") != "0"

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        counters.capturing = graph.kernels
        try:
            yield
        finally:
            counters.capturing = None

    def synchronize(self, device=None):
        memory.wait("synchronize")

    def memory_allocated(self, device=None):
        return counters.allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return counters.peak

    def mem_get_info(self, device=None):
        return memory.capacity() - counters.allocated, memory.capacity()

    def set_device(self, device):
        pass

    def stream(self, which):
        return nullcontext()

    device = stream


def install():
    _setup_privateuseone_for_python_backend(NAME, module := DeviceModule())
    torch.accelerator.synchronize = module.synchronize
    torch.autograd.set_multithreading_enabled(False)
    _install_moving_in_place()
    _install_pinned_memory()


def _install_moving_in_place():
    """As on CUDA, `parameter.data = ...` may change the device, so a module that moves keeps its parameters."""
    usual, is_compatible = torch.Tensor.data, torch._has_compatible_shallow_copy_type

    def crosses(tensor, value):
        return memory.is_ours(tensor) != memory.is_ours(value) and not (tensor.is_meta or value.is_meta)

    def assign(tensor, value):
        if crosses(tensor, value):
            moved = value.detach().requires_grad_(tensor.requires_grad)
            gradient = tensor.grad
            torch._C._swap_tensor_impl(tensor, moved)
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        else:
            usual.__set__(tensor, value)

    torch.Tensor.data = property(usual.__get__, assign)
    torch._has_compatible_shallow_copy_type = lambda input, from_: crosses(input, from_) or is_compatible(input, from_)


def _install_pinned_memory():
    usual_empty = torch.empty

    def empty(*args, pin_memory=False, **kwargs):
        tensor = usual_empty(*args, **kwargs)
        return memory.mark_pinned(tensor) if pin_memory else tensor

    def pin_memory(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("only CPU tensors can be pinned")
        if memory.is_pinned(tensor):
            return tensor
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return memory.mark_pinned(copy.copy_(tensor))

    torch.empty, torch.Tensor.pin_memory, torch.Tensor.is_pinned = empty, pin_memory, memory.is_pinned
