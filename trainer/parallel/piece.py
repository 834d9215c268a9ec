"""The one form in which every strategy shows its tensors."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainer.lazy.stored import Stored
from trainer.parallel.mesh import Mesh
from trainer.private.distributed import local_shard


@dataclass
class Piece:
    """A live view of this process's part of a tensor."""

    data: Tensor
    shape: tuple[int, ...]
    start: int | None = None
    """Where `data` begins in the row-major flattening of the tensor; None if every process holds all of it."""
    mesh: Mesh = field(default_factory=Mesh)
    """Under HSDP every replica holds this same part."""

    @staticmethod
    def of(tensor: Any) -> "Piece":
        """Of a plain tensor, or of one that FSDP has cut by rows."""
        if not hasattr(tensor, "to_local"):
            return Piece(tensor.detach(), tuple(tensor.shape))
        (rows, *rest), mesh = tensor.shape, Mesh.of(tensor)
        first_row = min(rows, math.ceil(rows / mesh.shards) * mesh.shard)
        return Piece(local_shard(tensor).view(-1), tuple(tensor.shape), first_row * math.prod(rest), mesh)

    def fill_from(self, whole: Tensor | Stored) -> None:
        start = self.start or 0
        if isinstance(whole, Stored):
            whole.read_into(self.data, start)
        else:
            self.data.copy_(whole.reshape(-1)[start : start + self.data.numel()].view(self.data.shape))
