"""A tensor that is read only when it is needed, in chunks, so that no one has to hold all of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], Iterator[Tensor]]
    """(start, stop) in the row-major flattening, to those elements as flat tensors on the host."""

    @staticmethod
    def of(tensor: "Tensor | Stored") -> "Stored":
        if isinstance(tensor, Stored):
            return tensor

        def read(start: int, stop: int) -> Iterator[Tensor]:
            flat = tensor.detach().resolve_conj().reshape(-1)[start:stop]
            for chunk in flat.split(CHUNK_BYTES // flat.element_size()) if stop > start else ():
                yield chunk.cpu().contiguous()

        return Stored(tuple(tensor.shape), tensor.dtype, read)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def chunks(self) -> Iterator[Tensor]:
        return self.read(0, math.prod(self.shape))

    def to(self, dtype: torch.dtype) -> "Stored":
        return Stored(self.shape, dtype, lambda start, stop: (chunk.to(dtype) for chunk in self.read(start, stop)))

    def tensor(self) -> Tensor:
        self.read_into(tensor := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return tensor

    def read_into(self, target: Tensor, start: int = 0) -> None:
        """The target keeps its device, dtype and strides."""
        plain = target if target.is_contiguous() else torch.empty(target.shape, dtype=target.dtype, device="cpu")
        flat, filled = plain.view(-1), 0
        for chunk in self.read(start, start + target.numel()):
            flat[filled : filled + len(chunk)].copy_(chunk)
            filled += len(chunk)
        if plain is not target:
            target.copy_(plain)


def whole(value: Any) -> Any:
    """A state dict's entry, in memory."""
    return value.tensor() if isinstance(value, Stored) else value


def bytes_of(chunk: Tensor) -> memoryview:
    return chunk.as_strided(chunk.shape, (1,)).view(torch.uint8).numpy().data
