"""The operations that would have made a deferred tensor, and how they are carried out later for that tensor alone.

A replay gives the bits that the operations would have given at once, also the random ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, UntypedStorage

from trainer.lazy.stored import Stored
from trainer.private.tensors import leaves_of, map_leaves, outside_dispatch_modes
from trainer.process.allocator import return_freed_memory

_numbers = itertools.count()
# While draws are put off, the generator's seed names the last of them: this plus its number.
_MARK = 0xDEFE << 48
_marked: dict[int, Step] = {}
_LARGE_BYTES = 1 << 20


class Geometry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        return Geometry(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor: Any = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


@dataclass(eq=False)
class Memory:
    """The storage that a deferred tensor and its views would share."""

    meta: UntypedStorage
    writer: Step | None = None
    real: UntypedStorage | None = None
    """Once it has one, nothing more is put off for it."""
    number: int = field(default_factory=lambda: next(_numbers))


@dataclass(eq=False)
class Use:
    """A deferred tensor as it was at some moment."""

    memory: Memory
    writer: Step | None
    geometry: Geometry


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    arguments: Any = ((), {})
    """Positional and named ones, with a `Use` for each deferred tensor and a copy of each real one."""
    results: dict[int, tuple[Memory, Geometry]] = field(default_factory=dict)
    """The new tensors among what it returns, by their place."""
    stored: Stored | None = None
    """Its one result, if a part of that can be read without the rest."""
    drawn_after: Step | Tensor | None = None
    """Of a random step: the draw before it, or the generator's state."""
    state_after: Tensor | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    number: int = field(default_factory=lambda: next(_numbers))

    def uses(self) -> list[Use]:
        return [leaf for leaf in leaves_of(self.arguments) if isinstance(leaf, Use)]

    def memories(self) -> list[Memory]:
        return [use.memory for use in self.uses()] + [memory for memory, _ in self.results.values()]


def next_number() -> int:
    """Higher than that of any memory so far."""
    return next(_numbers)


def put_off_draw(step: Step) -> None:
    """The step takes its turn at torch's generator, without drawing yet."""
    generator = torch.default_generator
    step.drawn_after = _marked.get(generator.initial_seed()) or generator.get_state()
    _marked[_MARK + step.number] = step
    generator.manual_seed(_MARK + step.number)


def draw_now(step: Step, generator: torch.Generator) -> None:
    """For a generator that others may draw from next. The result is dropped, and drawn again when it is needed."""
    catch_up()
    step.drawn_after = generator.get_state()
    generator.set_state(_state_after(step))


def catch_up() -> None:
    """Before a real draw: give torch's generator the state that its seed stands for."""
    if step := _marked.get(torch.default_generator.initial_seed()):
        torch.default_generator.set_state(_state_after(step))


def forget_draws() -> None:
    """When the generator has been seeded anew."""
    _marked.clear()


def _state_after(last: Step) -> Tensor:
    unknown: list[Step] = []
    step: Step | Tensor | None = last
    while isinstance(step, Step) and step.state_after is None:
        unknown.append(step)
        step = step.drawn_after
    for step in reversed(unknown):
        if step.state_after is None:
            _replay(step)
    assert last.state_after is not None
    return last.state_after


def history(last: Step | None) -> list[Step]:
    """The steps that it needs, and itself, in their order."""
    found, waiting = set[Step](), [last]
    while waiting:
        if (step := waiting.pop()) is not None and step not in found:
            found.add(step)
            waiting += [use.writer for use in step.uses()]
    return sorted(found, key=lambda step: step.number)


def seeds_of(steps: list[Step]) -> str:
    """A digest of the generator states from which these steps' draws follow."""
    states, seen = xxhash.xxh3_64(), set[Step]()
    for step in steps:
        earlier: Step | Tensor | None = step
        while isinstance(earlier, Step) and earlier not in seen:
            seen.add(earlier)
            earlier = earlier.drawn_after
        if isinstance(earlier, Tensor):
            states.update(earlier.numpy().tobytes())
    return states.hexdigest()


def storage_of(memory: Memory) -> UntypedStorage:
    """What it holds now."""
    if memory.real is not None:
        return memory.real
    with outside_dispatch_modes():
        return _replay(memory.writer)[memory] if memory.writer else _blank(memory)


def _blank(memory: Memory) -> UntypedStorage:
    return torch.zeros(memory.meta.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()


def _replay(last: Step) -> dict[Memory, UntypedStorage]:
    steps = history(last)
    if any(memory.meta.nbytes() > _LARGE_BYTES for step in steps for memory in step.memories()):
        return_freed_memory()  # that of the last replay
    last_reader = {use.memory: step for step in steps for use in step.uses()}
    live: dict[Memory, UntypedStorage] = {}

    def real(leaf: Any) -> Any:
        if isinstance(leaf, Use):
            if leaf.memory not in live:
                live[leaf.memory] = _blank(leaf.memory)
            return leaf.geometry.over(live[leaf.memory])
        return leaf

    for step in steps:
        with _as_it_was(step):
            positional, named = map_leaves(real, step.arguments)
            returned = leaves_of(step.function(*positional, **named))
        for at, (memory, geometry) in step.results.items():
            if (
                Geometry.of(returned[at]) == geometry
                and returned[at].untyped_storage().nbytes() == memory.meta.nbytes()
            ):
                live[memory] = returned[at].untyped_storage()
            else:  # the real kernel has chosen another layout than the meta device's
                live[memory] = _blank(memory)
                geometry.over(live[memory]).copy_(returned[at])
        del positional, named, returned
        for memory in {use.memory for use in step.uses()} if step is not last else ():
            if last_reader[memory] is step:
                del live[memory]
    return live


@contextmanager
def _as_it_was(step: Step) -> Iterator[None]:
    generator, before = torch.default_generator, step.drawn_after
    state, dtype = generator.get_state(), torch.get_default_dtype()
    if before is not None:
        generator.set_state(_state_after(before) if isinstance(before, Step) else before)
    torch.set_default_dtype(step.default_dtype)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
        if before is not None:
            step.state_after = generator.get_state()
    finally:
        generator.set_state(state)
        torch.set_default_dtype(dtype)
