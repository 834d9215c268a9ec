"""The one form in which every strategy shows its tensors."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Piece:
    """A live view of this process's part of a tensor."""

    data: Tensor
    shape: tuple[int, ...]
    start: int | None = None
    """Where `data` begins in the row-major flattening of the tensor; None if every process holds all of it."""

    @staticmethod
    def of(tensor: Any) -> "Piece":
        """Of a plain tensor, or of one that FSDP has cut by rows."""
        if not hasattr(tensor, "to_local"):
            return Piece(tensor.detach(), tuple(tensor.shape))
        (rows, *rest), mesh = tensor.shape, tensor.device_mesh
        first_row = min(rows, math.ceil(rows / mesh.size()) * mesh.get_local_rank())
        return Piece(tensor._local_tensor.detach().view(-1), tuple(tensor.shape), first_row * math.prod(rest))

    def fill_from(self, whole: Tensor) -> None:
        start = self.start or 0
        self.data.copy_(whole.reshape(-1)[start : start + self.data.numel()].view(self.data.shape))
