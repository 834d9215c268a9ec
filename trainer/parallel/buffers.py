"""Keeps a model's buffers, such as BatchNorm's statistics, equal on all processes and clear of bad steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.messages import listing, warn
from trainer.parallel.buffer_shares import Place, Shares
from trainer.parallel.ranks import Ranks


def saved_buffers(model: nn.Module) -> dict[str, Place]:
    """The buffers that belong in a state dict, by owner, since a module may rebind them."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


class Buffers:
    """Remembers the buffers as they were before a forward pass. It waits for a GPU only when one changes its shape."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._owners = self._find_owners()
        self._shares, self._has_run = Shares(ranks), False
        self._before_reshaping: dict[Place, Tensor | None] = {}
        self._shapes: dict[Place, torch.Size] = {}
        self._floats: list[Place] = []
        self._counters: list[Place] = []
        self._kept: list[Tensor] = []

    def _find_owners(self) -> list[nn.Module]:
        return [module for module in self._model.modules() if set(module._buffers) - module._non_persistent_buffers_set]

    def _present(self) -> dict[Place, Tensor]:
        """Other types hold masks and quantised weights, which are large and do not change."""
        return {
            (module, name): buffer
            for module in self._owners
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set and not buffer.is_sparse
            if buffer.is_floating_point() or buffer.dtype == torch.int64
        }

    def remember(self, earlier: dict[Place, Tensor] | None = None) -> None:
        if not self._owners:
            return
        buffers = self._present() | (earlier or {})
        self._shapes = {place: buffer.shape for place, buffer in buffers.items()}
        self._floats = [place for place, buffer in buffers.items() if buffer.is_floating_point()]
        self._counters = [place for place, buffer in buffers.items() if not buffer.is_floating_point()]
        self._kept = [_flat([buffers[place] for place in places]) for places in (self._floats, self._counters)]

    def begin_micro_batch(self, index: int) -> None:
        """`index` is its place in the global batch."""

    def _remembered(self) -> dict[Place, Tensor]:
        return {
            place: part.view(self._shapes[place])
            for places, kept in zip((self._floats, self._counters), self._kept, strict=False)
            if places
            for place, part in zip(places, kept.split([self._shapes[place].numel() for place in places]), strict=True)
        }

    def _is_reshaped(self) -> bool:
        return {place: buffer.shape for place, buffer in self._present().items()} != self._shapes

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
        only_norms = all(isinstance(module, _BatchNorm) for module in self._owners)
        if not only_norms and self._ranks.sum(self._is_reshaped())[0]:
            self._follow_reshaping()
        self._merge_processes()
        return self.flaw()

    def _changed_beside_norms(self) -> list[str]:
        before = self._remembered()
        changed = {
            place
            for place, now in self._present().items()
            if not isinstance(place[0], _BatchNorm) and not (place in before and before[place].to(now).equal(now))
        }
        return [name for name, place in saved_buffers(self._model).items() if place in changed] if changed else []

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
        for (place, buffer), shape in zip(present.items(), shapes, strict=True):
            if list(buffer.shape) != shape:
                setattr(*place, buffer.new_zeros(shape))
        present = self._present()
        same = {place: old for place, old in before.items() if place in present and old.shape == present[place].shape}
        self._before_reshaping = {place: before.get(place) for place in before | present if place not in same}
        self.remember(same)

    def keep_unless(self, bad: Tensor | bool) -> None:
        if not self._owners:
            return
        for index, places in enumerate((self._floats, self._counters)):
            if places and bad is not True:
                now = flatten(places)
                self._kept[index] = now if bad is False else torch.where(bad, self._kept[index], now)
            if places and bad is not False:
                unflatten(self._kept[index], places)
        reshaped, self._before_reshaping = self._before_reshaping, {}
        if reshaped and bad:
            for place, old in reshaped.items():
                setattr(*place, None if old is None else old.clone().to(getattr(*place).dtype))
            self.remember()

    def _sizes(self) -> list[dict[Place, int]]:
        return [{place: self._shapes[place].numel() for place in places} for places in (self._floats, self._counters)]

    def _merge_processes(self) -> None:
        if self._ranks.size == 1:
            return
        kinds = (self._floats, self._counters)
        shares = self._shares.of(self._sizes(), self._kept, [flatten(places) for places in kinds])
        for share, places in zip(shares, kinds, strict=True):
            if places:
                dist.all_reduce(share)
                unflatten(share, places)


@contextmanager
def held_still(models: list[nn.Module]) -> Iterator[None]:
    """Some buffers change in any forward pass, as quantisation's observers do. Looking at a model must not train it."""
    places = [place for model in models for place in saved_buffers(model).values()]
    before = {
        place: buffer.clone()
        for place in places
        if not nn.parameter.is_lazy(buffer := getattr(*place)) and not buffer.is_sparse
        if buffer.is_floating_point() or buffer.dtype == torch.int64
    }
    yield
    with torch.no_grad():
        for place, old in before.items():
            if (buffer := getattr(*place)) is not None and buffer.shape == old.shape and not buffer.equal(old):
                buffer.copy_(old)


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]) if tensors else torch.empty(0)


def flatten(places: list[Place]) -> Tensor:
    return _flat([getattr(*place) for place in places])


@torch.no_grad()
def unflatten(flat: Tensor, places: list[Place]) -> None:
    buffers = [getattr(*place) for place in places]
    parts = flat.split([buffer.numel() for buffer in buffers])
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):  # older torch copies a mixed list wrongly on CUDA
        pairs = [(buffer, part) for buffer, part in zip(buffers, parts, strict=True) if buffer.dtype == dtype]
        torch._foreach_copy_([buffer for buffer, _ in pairs], [part.view(buffer.shape) for buffer, part in pairs])
