"""Data with a length: how its rows are fetched, and the order in which a run sees them."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from trainer.seeding import derive, permutation, permuted


def is_hugging_face(data: Any) -> bool:
    # Importing `datasets` takes a second, and an object of it cannot exist before it is imported.
    return "datasets" in sys.modules and isinstance(data, sys.modules["datasets"].Dataset)


class Rows:
    """Indexed data as the loader sees it. This base serves any object with `__len__` and `__getitem__`."""

    may_draw = False
    """Whether fetching a row can use the global generators, which must then be seeded for it."""
    stacks_as_float32 = False
    is_vast = False
    """Whether an array with an entry for each row would be too large."""
    fingerprint: str | None = None
    checksums: np.ndarray | None = None
    """Of each row's content, once they have been computed."""
    weights: np.ndarray | None = None
    lengths: np.ndarray | None = None

    def __init__(self, data: Any) -> None:
        self.data = data
        self.counts: Counter[str] = Counter()
        """Records that were skipped, dropped or cut when the data was prepared."""

    def __len__(self) -> int:
        return len(self.data)

    def row(self, index: int) -> Any:
        return self.data[index]

    def rows(self, indices: np.ndarray) -> list[Any]:
        return [self.row(index) for index in indices.tolist()]

    def stacked(self, indices: np.ndarray) -> Any:
        """The collated batch in one go, where that is faster; else None."""
        return None

    def labels(self, key: str | int) -> Sequence[Any]:
        return [self.row(index)[key] for index in range(len(self))]

    def lengths_of(self, key: str) -> Any:
        """Of a column of sequences, or of their lengths."""
        return [len(value) if np.ndim(value) or isinstance(value, str) else value for value in self.labels(key)]


class _TorchRows(Rows):
    may_draw = True


class _TensorRows(Rows):
    def stacked(self, indices: np.ndarray) -> Any:
        at = torch.from_numpy(indices)
        return tuple(tensor.index_select(0, at.to(tensor.device)) for tensor in self.data.tensors)


class _ArrowRows(Rows):
    stacks_as_float32 = True

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.may_draw = data.format["type"] == "custom"
        self._arrays = data.with_format("numpy") if data.format["type"] is None and _all_numeric(data) else None

    def rows(self, indices: np.ndarray) -> list[Any]:
        return list(self.data.__getitems__(indices.tolist()))

    def stacked(self, indices: np.ndarray) -> Any:
        if self._arrays is None:
            return None
        columns = self._arrays[indices.tolist()]
        if any(column.dtype == object for column in columns.values()):
            return None
        return {name: torch.tensor(column) for name, column in columns.items()}

    def labels(self, key: str | int) -> Sequence[Any]:
        if key not in self.data.column_names:
            return super().labels(key)
        return self.data.with_format(None).select_columns([key])[:][key]

    def lengths_of(self, key: str) -> Any:
        import pyarrow.compute

        if key not in self.data.column_names or not hasattr(self.data.data.column(key).type, "value_type"):
            return super().lengths_of(key)
        tables = self.data.with_format("arrow").select_columns([key]).iter(10_000)
        return np.concatenate([pyarrow.compute.list_value_length(table[key]).to_numpy() for table in tables])


def _all_numeric(data: Any) -> bool:
    """Whether every column holds numbers or lists of them, none missing: NumPy would turn a gap into NaN."""
    import pyarrow as pa

    def numeric(kind: Any) -> bool:
        return numeric(kind.value_type) if hasattr(kind, "value_type") else pa.types.is_integer(kind) or floating(kind)

    floating = pa.types.is_floating
    return all(numeric(column.type) and not column.null_count for column in data.data.table.columns)


class Selection(Rows):
    """Some of the rows of other data."""

    def __init__(self, data: Rows, indices: np.ndarray) -> None:
        super().__init__(data)
        self._indices, self.may_draw, self.counts = indices, data.may_draw, data.counts
        self.stacks_as_float32 = data.stacks_as_float32
        for name in ("checksums", "weights", "lengths"):
            setattr(self, name, None if (values := getattr(data, name)) is None else values[indices])
        self.fingerprint = data.fingerprint and f"{data.fingerprint}[{len(indices)}]"

    def __len__(self) -> int:
        return len(self._indices)

    def row(self, index: int) -> Any:
        return self.data.row(int(self._indices[index]))

    def rows(self, indices: np.ndarray) -> list[Any]:
        return list(self.data.rows(self._indices[indices]))

    def stacked(self, indices: np.ndarray) -> Any:
        return self.data.stacked(self._indices[indices])

    def labels(self, key: str | int) -> Sequence[Any]:
        every = self.data.labels(key)
        return [every[index] for index in self._indices]


def as_rows(data: Any) -> Rows:
    if isinstance(data, Rows):
        return data
    if type(data) is Subset:
        return Selection(as_rows(data.dataset), np.asarray(data.indices, dtype=np.int64))
    if type(data) is TensorDataset:
        return _TensorRows(data)
    if is_hugging_face(data):
        return _ArrowRows(data)
    return Rows(data) if isinstance(data, list | tuple | range | np.ndarray | torch.Tensor) else _TorchRows(data)


class IndexedOrder:
    """An endless sequence of row numbers: one permutation after another, each decided by the seed and the epoch."""

    def __init__(
        self,
        size: int,
        seed: int,
        labels: Sequence[Any] | None = None,
        examples: int = 0,
        weights: np.ndarray | None = None,
    ) -> None:
        self.size, self._seed, self.examples, self._weights = size, seed, examples, weights
        self._classes = None if labels is None else _rows_by_class(labels)
        self._newest_epoch, offset = divmod(examples, size)
        self._ahead = self._epoch(self._newest_epoch)[offset:]

    def draw(self, count: int) -> np.ndarray:
        """The next rows, across the ends of epochs."""
        while len(self._ahead) < count:
            self._newest_epoch += 1
            self._ahead = np.concatenate([self._ahead, self._epoch(self._newest_epoch)])
        drawn, self._ahead, self.examples = self._ahead[:count], self._ahead[count:], self.examples + count
        return drawn

    def position(self) -> dict[str, Any]:
        return {"kind": "indexed", "examples": self.examples}

    def _epoch(self, epoch: int) -> np.ndarray:
        order = permutation(self.size, self._seed, "epoch", epoch)
        if self._weights is not None:
            # Evenly spaced draws over the shuffled weights give each row its expected count, rounded up or down.
            edges, offset = np.cumsum(self._weights[order]), derive(self._seed, "offset", epoch) / 2**63
            points = (np.arange(self.size) + offset) * (edges[-1] / self.size)
            drawn = np.searchsorted(edges, np.minimum(points, np.nextafter(edges[-1], 0)), side="right")
            return order[drawn][permutation(self.size, self._seed, "drawn", epoch)]
        if self._classes is None:
            return order
        # Classes take turns, and each goes through all its rows before it repeats one.
        count = len(self._classes)
        share = -(-self.size // count)
        turns = np.empty((share, count), dtype=np.int64)
        for column, number in enumerate(permutation(count, self._seed, "classes", epoch)):
            rows = self._classes[number]
            turns[:, column] = np.resize(rows[permutation(len(rows), self._seed, "class", epoch, number)], share)
        return turns.reshape(-1)[order]


class ComputedOrder(IndexedOrder):
    """The same for vast data. Each place's row is computed, so neither time nor memory grows with the rows."""

    _BLOCK = 1 << 14

    def __init__(self, size: int, seed: int, examples: int = 0) -> None:
        self.size, self._seed, self.examples, self._ahead = size, seed, examples, np.empty(0, np.int64)

    def draw(self, count: int) -> np.ndarray:
        while len(self._ahead) < count:
            epoch, first = divmod(self.examples + len(self._ahead), self.size)
            places = np.arange(first, min(first + self._BLOCK, self.size))
            self._ahead = np.concatenate([self._ahead, permuted(places, self.size, self._seed, "epoch", epoch)])
        return super().draw(count)


def plain_order(rows: Rows, seed: int, examples: int = 0) -> IndexedOrder:
    return ComputedOrder(len(rows), seed, examples) if rows.is_vast else IndexedOrder(len(rows), seed, None, examples)


def plain_label(label: Any) -> Any:
    return label.item() if hasattr(label, "item") else label


def _rows_by_class(labels: Sequence[Any]) -> list[np.ndarray]:
    rows: dict[Any, list[int]] = {}
    for index, label in enumerate(labels):
        rows.setdefault(plain_label(label), []).append(index)
    return [np.array(indices) for indices in rows.values()]
