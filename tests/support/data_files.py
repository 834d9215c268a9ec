"""The same rows in every format."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.sources.options import DataConfig
from trainer.sources.rows import columns_of
from trainer.sources.splits import open_sources

ROWS = [{"text": f"línea {n}, “2024-01-0{n % 9 + 1}”", "code": f"{n:03d}"} for n in range(50)]


def opened(where, usual="json", **options):
    return open_sources(DataConfig(data=str(where), **options), usual)


def read(where, usual="json", **options):
    return [{name: row[name] for name in columns_of(row)} for row in opened(where, usual, **options)[0].rows()]


def tar_of(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", data)
    return buffer.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO(), row_group_size=7)
    return buffer.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.jsonl": LINES.encode(),
    "bom-crlf.jsonl": b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode(),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-bom.jsonl": LINES.encode("utf-16-be"),
    "windows.jsonl": LINES.encode("cp1252"),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "pretty.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "two-frames.jsonl.zst": b"".join(pa.compress(part, "zstd", asbytes=True) for part in (b"", LINES.encode())),
    "unpacked-by-a-browser.jsonl.gz": LINES.encode(),
    "a.jsonl.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "a.jsonl.zip": zipped(LINES),
    "secretly-gzip.jsonl": gzip.compress(LINES.encode()),
    "A.PARQUET": parquet(ROWS),
    "a.parquet.zst": pa.compress(parquet(ROWS), "zstd", asbytes=True),
    "no-ending": parquet(ROWS),
    "a.csv.gz": gzip.compress(("text,code\n" + "".join(f'"{r["text"]}",{r["code"]}\n' for r in ROWS)).encode()),
    "a.tar": tar_of((f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(ROWS)),
    "a.tar.gz": gzip.compress(tar_of((f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(ROWS))),
}
