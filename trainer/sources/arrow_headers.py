"""How large the batches of an Arrow file will be. pyarrow tells that only once it has unpacked one.

A file is a row of messages. Each has a length, a FlatBuffers table as in Arrow's Message.fbs, and a body.
"""

import struct
from contextlib import suppress
from typing import Any

from flatbuffers.number_types import Int64Flags, Uint8Flags
from flatbuffers.table import Table

_LONGEST_HEADER = 64 << 20
_BEST_COMPRESSION = 1 << 16  # zstd reaches half of that
_RECORD_BATCH = 3
# The slots of the fields, in a Message and in a RecordBatch.
_KIND, _HEADER, _BODY_BYTES = 6, 8, 10
_ROWS, _BUFFERS, _COMPRESSION = 4, 8, 10


def first_row_above(mean_bytes: int, content: Any) -> int | None:
    """The number of the first row of the first batch whose rows are larger. Damage is left for pyarrow to name."""
    at, first = 8 if content.read(6) == b"ARROW1" else 0, 0
    with suppress(struct.error, OSError, OverflowError, ValueError, TypeError):
        while (length := _number_at(content, at + 4, "i")) in range(1, _LONGEST_HEADER):
            header, body = content.read(length), at + 8 + length
            message = Table(header, struct.unpack_from("<I", header)[0])
            size = body_bytes = max(message.GetSlot(_BODY_BYTES, 0, Int64Flags), 0)
            if message.GetSlot(_KIND, 0, Uint8Flags) == _RECORD_BATCH:
                message.Union(batch := Table(header, 0), message.Offset(_HEADER))
                most = mean_bytes * max(rows := batch.GetSlot(_ROWS, 0, Int64Flags), 1)
                if batch.Offset(_COMPRESSION) and body_bytes * _BEST_COMPRESSION > most:
                    slot = batch.Offset(_BUFFERS)
                    buffers = struct.iter_unpack("<qq", header[batch.Vector(slot) :][: 16 * batch.VectorLen(slot)])
                    # A compressed buffer begins with its full size, or with -1 if it was left as it is.
                    size = sum(max(_number_at(content, body + start, "q"), own) for start, own in buffers if own)
                if size > most:
                    return first
                first += rows
            at = body + body_bytes
    return None


def _number_at(content: Any, at: int, code: str) -> int:
    content.seek(at)
    return int(struct.unpack(f"<{code}", content.read(struct.calcsize(code)))[0])
