"""Tensors that have a shape and a history, and no memory yet.

They run every operation on the meta device and note it down. Unlike plain meta tensors they say that they are on the
CPU, so no library skips their initialisation, and they compute their values whenever code asks for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from trainer.lazy import recording
from trainer.lazy.recording import Geometry, Memory, Step, Use
from trainer.lazy.stored import Stored
from trainer.private.tensors import (
    TO_COPY,
    DispatchMode,
    leaves_of,
    map_leaves,
    outside_dispatch_modes,
    tensor_without_memory,
    written_by,
)

aten = torch.ops.aten
_OVERWRITING = (aten.uniform_, aten.normal_, aten.fill_, aten.zero_, aten.copy_)
_BLANK = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_DATA: Any = Tensor.data


class _State:
    open_blocks = 0
    settled_before = 0
    """Storages below this id predate `restore`; allocate them on first use."""


class Deferred(Tensor):
    memory: Memory
    __torch_function__: Any = nn.Parameter.__torch_function__  # which is none

    @staticmethod
    def __new__(cls: type[Deferred], memory: Memory, geometry: Geometry) -> Any:
        tensor = tensor_without_memory(cls, *geometry)
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operation, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Deferred):
            value = _over_real(value)
        _DATA.__set__(self, value)
        self.memory = value.memory

    def numpy(self, **options: Any) -> Any:
        """The array shares the memory, so that has to exist from now on."""
        self.memory.real = recording.storage_of(self.memory)
        with outside_dispatch_modes():
            return real(self).numpy(**options)

    def data_ptr(self) -> int:
        """Until there is memory it is no address, but it tells tied weights from others as an address would."""
        start = self.memory.real.data_ptr() if self.memory.real is not None else (self.memory.number + 1) << 40
        return start + int(self.storage_offset()) * self.element_size()

    def tolist(self) -> Any:
        return real(self).tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"deferred tensor of the shape {list(self.shape)}, {self.dtype}"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            memo[id(self)] = copy = self.detach().clone().requires_grad_(self.requires_grad)
            vars(copy).update({name: value for name, value in vars(self).items() if name != "memory"})
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real(self).__reduce_ex__(protocol)


class _Deferring(DispatchMode):
    """It also sees the calls that make a tensor from nothing."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(operation, args, kwargs or {})


@contextmanager
def new_tensors() -> Iterator[None]:
    """Those made in the block are deferred. Seed torch's generator after it."""
    _State.open_blocks += 1
    try:
        with patch.object(Tensor, "data", property(_DATA.__get__, _set_data_of_a_real_tensor)), _Deferring():
            yield
    finally:
        _State.open_blocks -= 1
        if not _State.open_blocks:
            recording.forget_draws()


def _set_data_of_a_real_tensor(tensor: Tensor, value: Tensor) -> None:
    """torch refuses a deferred value there, as it does outside a block."""
    if isinstance(value, Deferred):
        value.memory.real = recording.storage_of(value.memory)
    _DATA.__set__(tensor, real(value))


def is_on() -> bool:
    return _State.open_blocks > 0


def settle() -> None:
    """When a run begins. A deferred tensor that no model holds gets its memory when it is first used."""
    _State.settled_before = recording.next_number()


def real(tensor: Tensor) -> Tensor:
    """With its values. A deferred tensor stays deferred."""
    if not isinstance(tensor, Deferred):
        return tensor
    with outside_dispatch_modes():
        return Geometry.of(tensor).over(recording.storage_of(tensor.memory))


def stored(tensor: Tensor) -> Stored:
    """One that comes from a file is read in parts, and any other is made whole for each read."""
    if not isinstance(tensor, Deferred):
        return Stored.of(tensor)
    if source := _source_of(tensor):
        return source
    return Stored(tuple(tensor.shape), tensor.dtype, lambda start, stop: Stored.of(real(tensor)).read(start, stop))


def tensor_of(source: Stored) -> Tensor:
    """Deferred inside a block, and else read at once."""
    if not is_on():
        return source.tensor()
    tensor = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    assign(tensor, source)
    return tensor


def assign(tensor: Tensor, source: Stored) -> None:
    """A copy into it, which is put off if it is deferred."""
    if not isinstance(tensor, Deferred) or tensor.memory.real is not None:
        source.read_into(real(tensor).detach())
    elif _is_plain_and_whole(tensor):
        source = source.to(tensor.dtype)
        tensor.memory.writer = Step(source.tensor, results={0: (tensor.memory, Geometry.of(tensor))}, stored=source)
    else:
        assign(plain := tensor.new_empty(tensor.shape), source)
        tensor.detach().copy_(plain)


def _covers_its_memory(tensor: Deferred) -> bool:
    return tensor.nbytes == tensor.memory.meta.nbytes() and 0 not in tensor.stride()


def _is_plain_and_whole(tensor: Deferred) -> bool:
    return tensor.is_contiguous() and _covers_its_memory(tensor)


def _source_of(tensor: Any) -> Stored | None:
    if not isinstance(tensor, Deferred) or tensor.memory.real is not None or tensor.memory.writer is None:
        return None
    source = tensor.memory.writer.stored
    is_all_of_it = source and source.dtype == tensor.dtype and _is_plain_and_whole(tensor)
    return replace(source, shape=tuple(tensor.shape)) if source and is_all_of_it else None


def _over_real(tensor: Tensor) -> Deferred:
    storage = tensor.detach().cpu().untyped_storage()
    return Deferred(Memory(torch.UntypedStorage(storage.nbytes(), device="meta"), real=storage), Geometry.of(tensor))


def _dispatch(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if operation is torch.ops.prim.device.default and isinstance(args[0], Deferred):
        return torch.device("cpu")
    with outside_dispatch_modes():
        tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Tensor)]
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        written = written_by(operation, args, kwargs)
        if device.type == "meta":
            positional, named = map_leaves(lambda t: _on_meta(t) if isinstance(t, Deferred) else t, (args, kwargs))
            return operation(*positional, **named)
        is_on_cpu = device.type == "cpu" and operation.overloadpacket is not aten.set_  # which takes real memory
        if is_on_cpu and _can_wait(operation, [t for t in tensors if not t.is_meta], written):
            try:
                on_meta = _run_on_meta(operation, args, kwargs)
            except (RuntimeError, TypeError):  # it needs values, or else it fails again with its own message
                return _run_now(operation, args, kwargs, written)
            # Code that makes an empty tensor from nothing goes on to give it memory of its own, as safetensors does.
            if tensors or any(leaf.numel() for leaf in leaves_of(on_meta[1]) if leaf is not None):
                return _note_down(operation, args, kwargs, written, on_meta)
        return _run_now(operation, args, kwargs, written)


def _can_wait(operation: Any, inputs: list[Tensor], written: list[Tensor]) -> bool:
    deferred = [tensor for tensor in inputs if isinstance(tensor, Deferred)]
    if any(t.memory.real is not None or t.memory.number < _State.settled_before for t in deferred):
        return operation is aten.detach.default  # whose result must be of the same class
    if not all(t.is_cpu and t.layout == torch.strided and type(t) in (Tensor, nn.Parameter, Deferred) for t in inputs):
        return False
    if written:
        return all(isinstance(tensor, Deferred) for tensor in written)
    # Outside a block, real inputs mean that the model is being run.
    return (bool(deferred) or not inputs) if is_on() else len(deferred) == len(inputs)


def _on_meta(tensor: Any) -> Any:
    if isinstance(tensor, Deferred):
        return Geometry.of(tensor).over(tensor.memory.meta)
    return tensor.detach().to("meta") if isinstance(tensor, Tensor) else tensor


def _run_on_meta(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The stand-ins for the arguments, and the result."""
    positional, named = map_leaves(_on_meta, (args, kwargs))
    named |= {name: value for name, value in (("device", "meta"), ("generator", None)) if name in named}
    result = operation(*positional, **named)
    for leaf in leaves_of(result):
        if leaf is not None and not (isinstance(leaf, Tensor) and leaf.is_meta and leaf.layout == torch.strided):
            raise RuntimeError("its result is no plain tensor")
        if leaf is not None and (leaf.is_conj() or leaf.is_neg() or leaf.is_quantized):
            raise RuntimeError("its result is more than a view of memory")
    return [(positional, named), result]


def _note_down(operation: Any, args: Any, kwargs: dict[str, Any], written: list[Any], on_meta: list[Any]) -> Any:
    stand_ins, result = on_meta
    pairs = zip(leaves_of(stand_ins), leaves_of((args, kwargs)), strict=True)
    given = {id(stand_in): tensor for stand_in, tensor in pairs if isinstance(tensor, Deferred)}
    memories = {id(tensor.memory.meta): tensor.memory for tensor in given.values()}
    kind, new = operation.overloadpacket, {}

    def deferred(at: int, meta: Any) -> Any:
        if meta is None:
            return None
        if written and id(meta) in given:
            if Geometry.of(meta) != Geometry.of(tensor := given[id(meta)]):  # as by `unsqueeze_`
                tensor.data = Deferred(tensor.memory, Geometry.of(meta))
            return tensor
        if (memory := memories.get(id(meta.untyped_storage()))) is None:
            new[at] = (memory := Memory(meta.untyped_storage())), Geometry.of(meta)
        return Deferred(memory, Geometry.of(meta))

    step = _step_for(operation, args, kwargs)
    copied = _source_of(args[1] if kind is aten.copy_ else args[0] if kind in (aten.clone, TO_COPY) else None)
    places = iter(range(len(leaves_of(result))))
    returned = map_leaves(lambda meta: deferred(next(places), meta), result)
    if copied and copied.shape == returned.shape and _is_plain_and_whole(returned):
        assign(returned, copied)
    elif kind not in _BLANK and torch.Tag.inplace_view not in operation.tags:
        step.results = new
        for memory in (*(tensor.memory for tensor in written), *(memory for memory, _ in new.values())):
            memory.writer = step
        if torch.Tag.nondeterministic_seeded in operation.tags:
            if is_on() and kwargs.get("generator") is None:
                recording.put_off_draw(step)
            else:
                recording.draw_now(step, kwargs.get("generator") or torch.default_generator)
    return returned


def _step_for(operation: Any, args: Any, kwargs: dict[str, Any]) -> Step:
    def noted(leaf: Any) -> Any:
        if isinstance(leaf, Deferred):
            return Use(leaf.memory, leaf.memory.writer, Geometry.of(leaf))
        if isinstance(leaf, Tensor):  # it may change before the replay, also unseen through NumPy
            return leaf.detach().clone()
        return None if isinstance(leaf, torch.Generator) else leaf

    positional, named = map_leaves(noted, (args, kwargs))
    if operation.overloadpacket in _OVERWRITING and _covers_its_memory(args[0]):
        positional[0].writer = None  # what it held need never be made
    return Step(operation, (positional, named))


def _run_now(operation: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    for tensor in leaves_of((args, kwargs)):
        if isinstance(tensor, Deferred):
            is_written = any(tensor is other for other in written)
            if is_written or tensor.memory.number < _State.settled_before:
                tensor.memory.real = recording.storage_of(tensor.memory)
    if torch.Tag.nondeterministic_seeded in operation.tags:
        recording.catch_up()
    positional, named = map_leaves(real, (args, kwargs))
    result = operation(*positional, **named)
    if not written:
        return result
    pairs = list(zip(leaves_of((positional, named)), leaves_of((args, kwargs)), strict=True))
    for now, tensor in pairs:
        is_written = isinstance(tensor, Deferred) and any(tensor is other for other in written)
        if is_written and (now.untyped_storage() is not tensor.memory.real or Geometry.of(now) != Geometry.of(tensor)):
            tensor.data = now  # it was resized, or set to other memory
    given = {id(now): tensor for now, tensor in pairs}
    return map_leaves(lambda leaf: given.get(id(leaf), leaf), result)
