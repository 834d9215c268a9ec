"""Shards of numbered rows."""

import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq


def numbers(shards):
    return ({"id": number} for shard in shards for number in shard)


def write_shards(folder, sizes, first=0):
    folder.mkdir(exist_ok=True)
    shards = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=first))))
    for number, shard in enumerate(shards):
        rows = list(numbers([shard]))
        (folder / f"{number:03d}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{number:03d}.parquet", row_group_size=7)
    return shards
