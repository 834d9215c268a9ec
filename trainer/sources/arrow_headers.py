"""How large the batches of an Arrow file will be, from their headers, which pyarrow does not show.

A file is a row of messages. Each has a length, a FlatBuffers table as in Arrow's Message.fbs, and a body.
"""

import struct
from contextlib import suppress
from typing import Any, NamedTuple

_LONGEST_HEADER = 64 << 20
_BEST_COMPRESSION = 1 << 16  # zstd reaches half of that
_RECORD_BATCH = 3
# The numbers of the fields, in a Message and in a RecordBatch.
_KIND, _HEADER, _BODY_BYTES = 1, 2, 3
_ROWS, _BUFFERS, _COMPRESSION = 0, 2, 3


class _Table(NamedTuple):
    data: bytes
    at: int

    def _value(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def place(self, field: int) -> int:
        """0 if the field is absent."""
        index, entry = self.at - self._value("i", self.at), 4 + 2 * field
        offset = self._value("H", index + entry) if entry < self._value("H", index) else 0
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return self._value(code, at) if (at := self.place(field)) else 0

    def child(self, field: int) -> "_Table":
        return _Table(self.data, self.place(field) + self.number(field, "I"))

    def pairs(self, field: int) -> list[tuple[int, ...]]:
        start = self.child(field).at
        return list(struct.iter_unpack("<qq", self.data[start + 4 :][: 16 * self._value("I", start)]))


def first_row_above(mean_bytes: int, content: Any) -> int | None:
    """The number of the first row of the first batch whose rows are larger. Damage is left for pyarrow to name."""
    at, first = 8 if content.read(6) == b"ARROW1" else 0, 0
    with suppress(struct.error, OSError, OverflowError, ValueError):
        while (length := _number_at(content, at + 4, "i")) in range(1, _LONGEST_HEADER):
            header = content.read(length)
            message, body = _Table(header, struct.unpack_from("<I", header)[0]), at + 8 + length
            body_bytes = max(message.number(_BODY_BYTES, "q"), 0)
            if message.number(_KIND, "B") == _RECORD_BATCH:
                rows = (batch := message.child(_HEADER)).number(_ROWS, "q")
                size, most = body_bytes, mean_bytes * max(rows, 1)
                if batch.place(_COMPRESSION) and body_bytes * _BEST_COMPRESSION > most:
                    # A compressed buffer begins with its full size, or with -1 if it was left as it is.
                    buffers = ((start, stored) for start, stored in batch.pairs(_BUFFERS) if stored)
                    size = sum(max(_number_at(content, body + start, "q"), stored) for start, stored in buffers)
                if size > most:
                    return first
                first += rows
            at = body + body_bytes
    return None


def _number_at(content: Any, at: int, code: str) -> int:
    content.seek(at)
    return int(struct.unpack(f"<{code}", content.read(struct.calcsize(code)))[0])
