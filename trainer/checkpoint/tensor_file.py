"""safetensors files, read and written in chunks. The library's own writer needs all tensors in memory at once."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from trainer.checkpoint.raw_tensor_file import CHECKSUMS, RawTensorFile
from trainer.errors import InputError
from trainer.lazy.stored import Stored, bytes_of
from trainer.process import progress

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
CODES: dict[torch.dtype, str] = {getattr(torch, name): code for name, code in _CODES.items()}
DTYPES = {code: dtype for dtype, code in CODES.items()}


class TensorFile(RawTensorFile):
    def tensors(self) -> dict[str, Stored]:
        return {name: self.tensor(name) for name in self.entries}

    def tensor(self, name: str) -> Stored:
        entry = self.entries[name]
        dtype, (start, stop) = DTYPES.get(entry["dtype"]), entry["data_offsets"]
        if dtype is None or stop - start != math.prod(entry["shape"]) * dtype.itemsize:
            raise InputError(f"{name} in {self.path} is damaged, or {entry['dtype']} cannot be read. Restore that file")
        return Stored(tuple(entry["shape"]), dtype, partial(self._read, name, dtype))

    def _read(self, name: str, dtype: torch.dtype, start: int, stop: int) -> Iterator[Tensor]:
        for block in self.blocks(name, start * dtype.itemsize, stop * dtype.itemsize):
            yield torch.frombuffer(block, dtype=dtype)


def write_tensors(
    tensors: Mapping[str, Tensor | Stored],
    path: Path,
    metadata: dict[str, str],
    look: Callable[[str, Tensor], None] = lambda name, chunk: None,
) -> dict[str, Any]:
    """Returns the file's `bytes` and `sha256`. `look` sees each chunk, in the order of `in_file_order`."""
    ordered = in_file_order(tensors)
    checksum = hashlib.sha256(head := _head(ordered, metadata))
    with path.open("wb") as file:
        file.write(head)
        for name, stored in ordered.items():
            for chunk in stored.chunks():
                look(name, chunk)
                checksum.update(bytes_of(chunk))
                file.write(bytes_of(chunk))
                progress.made()
        file.flush()
        with progress.waiting_for(progress.THE_DISK):
            os.fsync(file.fileno())
        return {"bytes": file.tell(), "sha256": checksum.hexdigest()}


def write_checked_tensors(tensors: Mapping[str, Tensor | Stored], path: Path) -> None:
    """For a file without a manifest. The header is written twice, and a checksum's length never changes."""
    ordered = in_file_order(tensors)
    checksums = {name: xxhash.xxh3_64() for name in ordered}

    def metadata() -> dict[str, str]:
        return {CHECKSUMS: json.dumps({name: checksum.hexdigest() for name, checksum in checksums.items()})}

    write_tensors(ordered, path, metadata(), lambda name, chunk: checksums[name].update(bytes_of(chunk)))
    with path.open("r+b") as file:
        file.write(_head(ordered, metadata()))


def _head(ordered: dict[str, Stored], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for name, stored in ordered.items():
        if stored.dtype not in CODES:
            raise InputError(f"{name} is {stored.dtype}, which a safetensors file cannot hold. Keep it in another type")
        header[name] = {"dtype": CODES[stored.dtype], "shape": stored.shape, "data_offsets": [end, end + stored.nbytes]}
        end += stored.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def in_file_order(tensors: Mapping[str, Tensor | Stored]) -> dict[str, Stored]:
    """The widest types first, which aligns every tensor."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    return {name: Stored.of(tensors[name]) for name in names}
