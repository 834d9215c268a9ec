"""`Task(outputs=..., metrics=...)`: each example's outputs, joined on the main process in the data's order."""

import json
import math
import mmap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor

from trainer import tree
from trainer.errors import InputError
from trainer.parallel.ranks import Ranks
from trainer.scoped import replaced

_JSON = "json"
_BLOCK_BYTES = 8 << 20


class Outputs:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._columns: dict[str, _Tensors | list[Any]] = {}

    def add(self, outputs: Any, examples: int) -> None:
        """Every process calls this once a turn; with 0 examples if its batch is only there to keep step."""
        for message in self._ranks.to_main(_packed(_checked(outputs, examples) if examples else {})):
            part = _unpacked(message)
            if part and self._columns and part.keys() != self._columns.keys():
                raise InputError(f"the task's outputs are {list(self._columns)} and then {list(part)}. Keep the names")
            for name, values in part.items():
                self._extend(name, values)

    def _extend(self, name: str, values: Tensor | list[Any]) -> None:
        column = self._columns.setdefault(name, _Tensors(values.dtype) if isinstance(values, Tensor) else [])
        if isinstance(column, _Tensors) and getattr(values, "dtype", None) != column.dtype:
            column = self._columns[name] = list(column.joined())
        column.extend(values)  # type: ignore[arg-type]

    def score(self, metrics: Callable[[dict[str, Any]], Any]) -> dict[str, float]:
        def on_main() -> dict[str, float]:
            joined = {name: c.joined() if isinstance(c, _Tensors) else c for name, c in self._columns.items()}
            # A torchmetrics object would wait in `compute` for the other processes, which do not run the metrics.
            with replaced(dist, "is_initialized", lambda: False):
                return _numbers(metrics(joined))

        return self._ranks.on_main(on_main)


class _Tensors:
    """Batches of one output, in blocks that go back to the system as they are joined. So none is ever held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._blocks: list[mmap.mmap] = []
        self._shapes: list[torch.Size] = []

    def extend(self, batch: Tensor) -> None:
        self._shapes.append(batch.shape)
        if not self._blocks or self._blocks[-1].tell() + batch.nbytes > len(self._blocks[-1]):
            self._blocks.append(mmap.mmap(-1, max(_BLOCK_BYTES, batch.nbytes)))
        self._blocks[-1].write(batch.reshape(-1).view(torch.uint8).numpy().data)

    def joined(self) -> Tensor | list[Tensor]:
        """One tensor; or one for each example, where the batches were padded to different lengths."""
        flat = torch.empty(sum(map(math.prod, self._shapes)), dtype=self.dtype)
        unfilled = flat.view(torch.uint8).numpy()
        for block in self._blocks:
            with block:
                size = block.tell()
                unfilled[:size] = np.frombuffer(block, np.uint8, size)
                unfilled = unfilled[size:]
        if len({shape[1:] for shape in self._shapes}) == 1:
            return flat.view(sum(shape[0] for shape in self._shapes), *self._shapes[0][1:])
        batches = flat.split([math.prod(shape) for shape in self._shapes])
        return [example for batch, shape in zip(batches, self._shapes, strict=True) for example in batch.view(shape)]


def _checked(outputs: Any, examples: int) -> dict[str, Any]:
    if not isinstance(outputs, Mapping) or not outputs:
        raise InputError(f"the task's outputs gave a {type(outputs).__name__}. Return a dict of tensors or lists")
    columns = {}
    for name, values in outputs.items():
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values.copy()) if values.dtype.kind in "biuf" else values.tolist()
        is_sequence = isinstance(values, list | tuple) or (isinstance(values, Tensor) and values.ndim > 0)
        if not is_sequence or len(values) != examples:
            found = f"has {len(values)} entries" if is_sequence else "is one value"
            raise InputError(
                f"the task's output {name!r} {found} for a batch of {examples}. Give one entry an example, in a "
                "tensor or a list; an entry may be a tensor of any length"
            )
        columns[name] = values if isinstance(values, Tensor) else list(values)
    return columns


def _packed(columns: dict[str, Any]) -> bytes:
    """As safetensors, since nothing is ever pickled. One process does the same, so that it accepts the same."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(tree.encode(columns, "outputs", tensors, holder="an output"))
    on_host = {name: _on_host(tensor) for name, tensor in tensors.items()}
    return save(on_host | {_JSON: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})


def _on_host(tensor: Tensor) -> Tensor:
    """NumPy, and so scikit-learn, has no bfloat16."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _unpacked(message: bytes) -> dict[str, Any]:
    tensors = load(message)
    return dict(tree.decode(json.loads(tensors[_JSON].numpy().tobytes()), tensors.__getitem__, on_host=True))


def _numbers(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise InputError(f'the task\'s metrics gave a {type(metrics).__name__}. Return a dict, as in {{"f1": 0.9}}')
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the task's metric {name!r} is not one number. Average it, or name each part") from error
    return numbers
