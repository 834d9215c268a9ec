"""Small files that unpack to more than the memory. `python oversized.py FOLDER` reads each under a cap."""

import io
import json
import os
import resource
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import samples

import trainer
from trainer.sources import limits

MB = 1 << 20
MEMORY_CAP, SECONDS_CAP = 1024 * MB, 60


def repeated(start, part, megabytes, end=b""):
    """As zstd, whose frames may follow one another."""
    packed = [pa.compress(piece, "zstd", asbytes=True) for piece in (start, part * (MB // len(part)), end)]
    return packed[0] + packed[1] * megabytes + packed[2]


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def tar_of(name, content):
    return tar_header(name, len(content)) + content + bytes(-len(content) % 512 + 1024)


def long_values(rows, size):
    offsets = pa.py_buffer(np.arange(rows + 1) * size)
    return pa.Array.from_buffers(pa.large_binary(), rows, [None, offsets, pa.py_buffer(bytes(rows * size))])


def parquet(table, **options):
    pq.write_table(
        table, file := io.BytesIO(), compression="zstd", write_statistics=False, store_schema=False, **options
    )
    return file.getvalue()


def arrow(table, new=pa.ipc.new_file):
    with new(file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write(table)
    return file.getvalue()


def long_row():
    return pa.table(dict.fromkeys("abcdefghijklmnop", long_values(1, 128 * MB)))


def repeated_value():
    return pa.table({"a": pa.DictionaryArray.from_arrays([0] * 300, long_values(1, 8 * MB))})


def wide_table():
    return pa.table(dict.fromkeys((f"c{n}" for n in range(limits.COLUMNS + 1)), pa.array([1], pa.int8())))


def workbook(part, start, piece, count, end):
    """A sound workbook with one part replaced."""
    import openpyxl

    (book := openpyxl.Workbook()).active.append(["a", "b"])
    book.save(sound := io.BytesIO())
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in set((parts := zipfile.ZipFile(sound)).namelist()) - {part}:
            archive.writestr(name, parts.read(name))
        with archive.open(part, "w", force_zip64=True) as member:
            member.writelines([start, *[piece] * count, end])
    return file.getvalue()


def sheet(start, piece, count, end):
    head = b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData><row>'
    return workbook("xl/worksheets/sheet1.xml", head + start, piece, count, end + b"</row></sheetData></worksheet>")


def large_png():
    sound = samples.png(samples.picture("red", 0, (2, 2)))
    header = b"IHDR" + struct.pack(">II", 13_000, 13_000) + sound[24:29]
    return sound[:12] + header + struct.pack(">I", zlib.crc32(header)) + sound[33:]


DEEP = b'{"a": ' + b"[" * 10**6 + b"]" * 10**6 + b"}"
# Each file's content, and what the refusal says.
PAST_A_LIMIT = {
    "line.txt.zst": (lambda: repeated(b"a\n", b"x", 4096), "line 2: .*longer than the limit"),
    "record.jsonl.zst": (lambda: repeated(b'{}\n{}\n{"a": "', b"x", 4096), "line 3: .*longer than the limit"),
    "record.json.zst": (lambda: repeated(b'[{"a": "', b"x", 4096), "line 1: .*longer than the limit"),
    "numbers.json.zst": (lambda: repeated(b'[{"a": [', b"0.25,", 4096), "line 1: .*longer than the limit"),
    "cell.csv.zst": (lambda: repeated(b"a,b\n1,", b"x", 4096), "line 2: .*longer than the limit"),
    "quoted.csv.zst": (lambda: repeated(b'a,b\n1,"', b"x" * 31 + b"\n", 4096), "line 2: .*longer than the limit"),
    "deep.jsonl": (lambda: b"{}\n{}\n" + DEEP, "line 3: .*deeper than the limit"),
    "deep.json": (lambda: b"[" + DEEP + b"]", "line 1: .*deeper than the limit"),
    "deep.tar": (lambda: tar_of("0.json", DEEP), "0.json: .*deeper than the limit"),
    "wide.csv.zst": (lambda: repeated(b"a,b\n", b"12,", 60), "line 2: .*100,000 columns"),
    "wide-quoted.csv.zst": (lambda: repeated(b"a,b\n", b'"12",', 60), "line 2: .*100,000 columns"),
    "wide-lines.csv.zst": (lambda: repeated(b'a,b\n"\n",', b"12,", 60), "line 2: .*100,000 columns"),
    "wide.parquet": (lambda: parquet(wide_table()), "100,000 columns"),
    "wide.arrow": (lambda: arrow(wide_table()), "100,000 columns"),
    "wide.xlsx": (lambda: sheet(b"", b"<c><v>1</v></c>" * 10**5, 100, b""), "100,000 columns"),
    "member.tar.zst": (
        lambda: repeated(tar_header("0.bin", 4096 * MB), b"\0", 4097),
        "0.bin, its sample exceeds the limit",
    ),
    "name.tar.zst": (lambda: repeated(tar_header("a", 4096 * MB, tarfile.GNUTYPE_LONGNAME), b"x", 4097), "limit"),
    "sample.tar.zst": (
        lambda: b"".join(repeated(tar_header(f"0.b{n}", 128 * MB), b"\0", 128) for n in range(32)),
        "0.b2, its sample exceeds the limit",
    ),
    "row.parquet": (lambda: parquet(long_row()), "rows from 1 on exceed the limit"),
    "row.arrow": (lambda: arrow(long_row()), "rows from 1 on exceed the limit"),
    "streamed-row.arrow": (lambda: arrow(long_row(), pa.ipc.new_stream), "rows from 1 on exceed the limit"),
    "cell.xlsx": (
        lambda: sheet(b'<c t="inlineStr"><is><t>', b"x" * MB, 1024, b"</t></is></c>"),
        "longer than the limit",
    ),
    "large.xlsx": (lambda: sheet(b"", b" " * MB, 2049, b""), "limit of 2 GiB"),
    "pixels.tar": (lambda: tar_of("0.png", large_png()), "limit of 150,000,000"),
}
# These hold no record past a limit, so they are read, a record at a time.
WITHIN_THE_LIMITS = {
    "repeats.parquet": (lambda: parquet(repeated_value()), "^300 rows"),
    "batch.arrow": (lambda: arrow(pa.table({"a": long_values(100, 3 * MB)})), "^100 rows"),
    "spaces.json.zst": (lambda: repeated(b'[{"a": 1},', b" ", 1100, b'{"a": 2}]'), "^2 rows"),
    "long-rows.csv.zst": (lambda: repeated(b"a,b\n", b"1," + b"x" * (MB - 3) + b"\n", 300), "^300 rows"),
}
FILES = PAST_A_LIMIT | WITHIN_THE_LIMITS


def read_under_the_caps(path):
    """In a process of its own, which tells what came of it."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY_CAP,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP,) * 2)
        try:
            said = f"{sum(1 for _ in trainer.source(path, lines='.txt' in path.name))} rows"
        except BaseException as error:
            said = f"{type(error).__name__}: {error}"
        os.write(writing, said[:1000].encode())
        os._exit(0)
    os.close(writing)
    status = os.waitpid(child, 0)[1]
    return os.read(reading, 4096).decode() or f"it died with status {status}"


if __name__ == "__main__":
    assert trainer.source  # imported once for all
    folder = Path(sys.argv[1])
    (folder / "said.json").write_text(json.dumps({name: read_under_the_caps(folder / name) for name in FILES}))
