"""Keeps a model's buffers, such as BatchNorm's statistics, equal on all processes and clear of bad steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.errors import listing
from trainer.messages import warn
from trainer.parallel.buffer_shares import BufferRef, Shares
from trainer.parallel.ranks import Ranks
from trainer.private.modules import BatchNorm, buffer_slots, saved_buffer_names
from trainer.private.tensors import foreach_copy_


def saved_buffers(model: nn.Module) -> dict[str, BufferRef]:
    """The buffers that belong in a state dict, by owner, since a module may rebind them."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name in saved_buffer_names(module)
        if getattr(module, name) is not None
    }


class Buffers:
    """Remembers the buffers as they were before a forward pass. It waits for a GPU only when one changes its shape."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._owners = self._find_owners()
        self._shares, self._has_run = Shares(ranks), False
        self._before_reshaping: dict[BufferRef, Tensor | None] = {}
        self._shapes: dict[BufferRef, torch.Size] = {}
        self._floats: list[BufferRef] = []
        self._counters: list[BufferRef] = []
        self._kept: list[Tensor] = []

    def _find_owners(self) -> list[nn.Module]:
        return [module for module in self._model.modules() if saved_buffer_names(module)]

    def _present(self) -> dict[BufferRef, Tensor]:
        """Other types hold masks and quantised weights, which are large and do not change."""
        return {
            (module, name): buffer
            for module in self._owners
            for name in saved_buffer_names(module)
            if (buffer := buffer_slots(module)[name]) is not None and not buffer.is_sparse
            if buffer.is_floating_point() or buffer.dtype == torch.int64
        }

    def remember(self, earlier: dict[BufferRef, Tensor] | None = None) -> None:
        if not self._owners:
            return
        buffers = self._present() | (earlier or {})
        self._shapes = {ref: buffer.shape for ref, buffer in buffers.items()}
        self._floats = [ref for ref, buffer in buffers.items() if buffer.is_floating_point()]
        self._counters = [ref for ref, buffer in buffers.items() if not buffer.is_floating_point()]
        self._kept = [_flat([buffers[ref] for ref in refs]) for refs in (self._floats, self._counters)]

    def begin_micro_batch(self, index: int) -> None:
        """`index` is its place in the global batch."""

    def _remembered(self) -> dict[BufferRef, Tensor]:
        return {
            ref: part.view(self._shapes[ref])
            for refs, kept in zip((self._floats, self._counters), self._kept, strict=False)
            if refs
            for ref, part in zip(refs, kept.split([self._shapes[ref].numel() for ref in refs]), strict=True)
        }

    def _is_reshaped(self) -> bool:
        return {ref: buffer.shape for ref, buffer in self._present().items()} != self._shapes

    def flaw(self) -> Tensor | None:
        """NaN if a value that was finite no longer is, and else 0. A mask's infinities were there before."""
        if not self._floats or self._is_reshaped():
            return None
        spoilt = (self._kept[0].isfinite() & ~flatten(self._floats).isfinite()).any()
        return torch.where(spoilt, torch.nan, 0.0)

    def merge(self) -> Tensor | None:
        """Give every process the same buffers, and return their `flaw`."""
        if not self._has_run:  # some modules register a buffer in their first forward pass
            self._owners, self._has_run = self._find_owners(), True
            self._warn_of_unmerged()
        if not self._owners:
            return None
        only_norms = all(isinstance(module, BatchNorm) for module in self._owners)
        if not only_norms and self._ranks.sum(self._is_reshaped())[0]:
            self._follow_reshaping()
        self._merge_processes()
        return self.flaw()

    def _changed_beside_norms(self) -> list[str]:
        before = self._remembered()
        changed = {
            ref
            for ref, now in self._present().items()
            if not isinstance(ref[0], BatchNorm) and not (ref in before and before[ref].to(now).equal(now))
        }
        return [name for name, ref in saved_buffers(self._model).items() if ref in changed] if changed else []

    def _warn_of_unmerged(self) -> None:
        if self._ranks.size > 1 and (changed := self._changed_beside_norms()):
            warn(
                f"{listing(changed, 3)} changes in each forward pass and is taken from the main process, so this run "
                "depends on the number of processes. It still resumes exactly on the same launch"
            )

    def _follow_reshaping(self) -> None:
        """Take the main process's shapes, and keep aside what cannot be put back element by element."""
        present, before = self._present(), self._remembered()
        shapes = self._ranks.on_main(lambda: [list(buffer.shape) for buffer in present.values()])
        for (ref, buffer), shape in zip(present.items(), shapes, strict=True):
            if list(buffer.shape) != shape:
                setattr(*ref, buffer.new_zeros(shape))
        present = self._present()
        same = {ref: old for ref, old in before.items() if ref in present and old.shape == present[ref].shape}
        self._before_reshaping = {ref: before.get(ref) for ref in before | present if ref not in same}
        self.remember(same)

    def keep_unless(self, bad: Tensor | bool) -> None:
        if not self._owners:
            return
        for index, refs in enumerate((self._floats, self._counters)):
            if refs and bad is not True:
                now = flatten(refs)
                self._kept[index] = now if bad is False else torch.where(bad, self._kept[index], now)
            if refs and bad is not False:
                unflatten(self._kept[index], refs)
        reshaped, self._before_reshaping = self._before_reshaping, {}
        if reshaped and bad:
            for ref, old in reshaped.items():
                setattr(*ref, None if old is None else old.clone().to(getattr(*ref).dtype))
            self.remember()

    def _sizes(self) -> list[dict[BufferRef, int]]:
        return [{ref: self._shapes[ref].numel() for ref in refs} for refs in (self._floats, self._counters)]

    def _merge_processes(self) -> None:
        if self._ranks.size == 1:
            return
        kinds = (self._floats, self._counters)
        shares = self._shares.of(self._sizes(), self._kept, [flatten(refs) for refs in kinds])
        for share, refs in zip(shares, kinds, strict=True):
            if refs:
                dist.all_reduce(share)
                unflatten(share, refs)


@contextmanager
def held_still(models: list[nn.Module]) -> Iterator[None]:
    """Some buffers change in any forward pass, as quantisation's observers do. Looking at a model must not train it."""
    refs = [ref for model in models for ref in saved_buffers(model).values()]
    before = {
        ref: buffer.clone()
        for ref in refs
        if not nn.parameter.is_lazy(buffer := getattr(*ref)) and not buffer.is_sparse
        if buffer.is_floating_point() or buffer.dtype == torch.int64
    }
    yield
    with torch.no_grad():
        for ref, old in before.items():
            if (buffer := getattr(*ref)) is not None and buffer.shape == old.shape and not buffer.equal(old):
                buffer.copy_(old)


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]) if tensors else torch.empty(0)


def flatten(refs: list[BufferRef]) -> Tensor:
    return _flat([getattr(*ref) for ref in refs])


@torch.no_grad()
def unflatten(flat: Tensor, refs: list[BufferRef]) -> None:
    buffers = [getattr(*ref) for ref in refs]
    parts = flat.split([buffer.numel() for buffer in buffers])
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):  # older torch copies a mixed list wrongly on CUDA
        pairs = [(buffer, part) for buffer, part in zip(buffers, parts, strict=True) if buffer.dtype == dtype]
        foreach_copy_([buffer for buffer, _ in pairs], [part.view(buffer.shape) for buffer, part in pairs])
