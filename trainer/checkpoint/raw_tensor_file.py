"""A safetensors file as its header and blocks of bytes. This module does not import torch.

The library's own reader maps a file, whose pages then count as this process's memory, and reads from no object store.
"""

import json
import weakref
from collections.abc import Iterator
from contextlib import nullcontext

import xxhash

from trainer.errors import InputError
from trainer.storage.locations import Location

CHECKSUMS = "xxh3_64"
"""In a model file's metadata, a JSON text with each tensor's checksum. Whoever saves the file anew drops it."""
MODEL_REMEDY = "If it is a run's model/, give that run's command again, which writes it anew; else export it again"
_LONGEST_HEADER = 100_000_000  # the limit of the format
_BLOCK_BYTES = 16 << 20


class DamagedFile(InputError):
    def __init__(self, path: Location, flaw: str) -> None:
        super().__init__(f"{path} {flaw}. {MODEL_REMEDY}")
        self.flaw = flaw


class RawTensorFile:
    def __init__(self, path: Location, stays_open: bool = True) -> None:
        """A local file that stays open can be read also after a running job has pruned it."""
        self.path, self._file = path, path.open("rb") if stays_open else None
        if self._file is not None:
            weakref.finalize(self, self._file.close)
        if (length := int.from_bytes(self._bytes(0, 8), "little")) > _LONGEST_HEADER:
            raise DamagedFile(path, "is no safetensors file, or its header is damaged")
        try:
            self.entries, self._first_byte = json.loads(self._bytes(8, length)), 8 + length
            self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}
            self.checksums: dict[str, str] = dict(json.loads(self.metadata.get(CHECKSUMS, "{}")))
            ranges = [range(*entry["data_offsets"]) for entry in self.entries.values()]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedFile(path, "has a damaged header") from error
        if (end := max((own.stop for own in ranges), default=0)) > 0:
            self._bytes(self._first_byte + min(end, 1 << 42) - 1, 1)  # raises if the file is cut short

    def blocks(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[bytearray]:
        """Of a tensor's bytes. One that is read whole is held against its checksum on the way."""
        first, end = self.entries[name]["data_offsets"][:2]
        stop = end - first if stop is None else stop
        checksum = xxhash.xxh3_64() if name in self.checksums and stop - start == end - first else None
        for at in range(start, stop, _BLOCK_BYTES):
            block = self._bytes(self._first_byte + first + at, min(_BLOCK_BYTES, stop - at))
            if checksum:
                checksum.update(block)
            yield block
        if checksum and checksum.hexdigest() != self.checksums[name]:
            raise DamagedFile(self.path, f"has a damaged tensor, {name}")

    def _bytes(self, offset: int, count: int) -> bytearray:
        with nullcontext(self._file) if self._file else self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(found := bytearray(count)) != count:
                raise DamagedFile(self.path, "is cut short")
        return found
