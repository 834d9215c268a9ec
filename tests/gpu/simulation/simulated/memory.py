"""A tensor of the device is a plain tensor whose storage carries the device's name and points into host memory."""

import os
import weakref

import torch

from simulated.counters import NAME, counters, note_sync

CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_OWNER = os.getpid()
_unfinished_copies = []
_pinned_blocks = set()


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def capacity():
    return int(os.environ.get("SIMULATED_MEMORY", 8 * 2**30))


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if os.getpid() != _OWNER:
        raise RuntimeError("Cannot re-initialize the device in a forked subprocess")
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if (memory := getattr(tensor.untyped_storage(), "memory", None)) is None:
        return alias.new_empty(tensor.shape)
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def point_at(tensor, host):
    """Let the device's tensor stand for the host's."""
    memory = host.untyped_storage()
    if counters.allocated + memory.nbytes() > capacity():
        raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {memory.nbytes()} bytes")
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    _count(storage, "allocated", memory.nbytes())
    counters.peak = max(counters.peak, counters.allocated)
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())


def on_device(host):
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _count(storage, counter, size):
    def add(amount):
        setattr(counters, counter, getattr(counters, counter) + amount)

    add(size)
    weakref.finalize(storage, add, -size)


def mark_pinned(tensor):
    storage = tensor.untyped_storage()
    if storage.nbytes():
        _count(storage, "pinned", 1 << (storage.nbytes() - 1).bit_length())
        _pinned_blocks.add(storage.data_ptr())
        weakref.finalize(storage, _pinned_blocks.discard, storage.data_ptr())
    return tensor


def is_pinned(tensor):
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _pinned_blocks


def copy_later(target, source):
    """A copy to the host that does not block arrives only when the host next waits for the device."""
    _unfinished_copies.append((target, source.clone()))


def wait(cause):
    if counters.capturing is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing ({cause})")
    note_sync(cause)
    while _unfinished_copies:
        target, source = _unfinished_copies.pop(0)
        target.copy_(source)
