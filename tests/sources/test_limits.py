"""The stated limits, at their true sizes, under a cap on memory and on the processor's time."""

import io
import json
import re
import sys

import oversized
import pyarrow as pa
import pytest
from harness import run
from hypothesis import given
from hypothesis import strategies as st

from trainer.sources.arrow_headers import first_row_above


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oversized")
    for name, (content, _) in oversized.FILES.items():
        (folder / name).write_bytes(content())
    run(sys.executable, oversized.__file__, folder)
    return json.loads((folder / "said.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", oversized.PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_by_name(name, said):
    assert re.match(f"InputError: .*{name}.*{oversized.FILES[name][1]}", said[name]), said[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", oversized.WITHIN_THE_LIMITS)
def test_a_large_file_within_the_limits_is_read(name, said):
    assert re.match(oversized.FILES[name][1], said[name]), said[name]


@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from([10, 3000])), min_size=1, max_size=4),
    st.sampled_from([None, "zstd", "lz4"]),
    st.sampled_from([pa.ipc.new_file, pa.ipc.new_stream]),
)
def test_arrows_headers_tell_the_first_batch_of_large_rows(shapes, compression, new):
    kinds = pa.array(["a"] * 5).dictionary_encode()
    batches = [pa.record_batch({"a": ["x" * size] * rows, "kind": kinds[:rows]}) for rows, size in shapes]
    with new(file := io.BytesIO(), batches[0].schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as out:
        for batch in batches:
            out.write(batch)
    starts = [sum(map(len, batches[:at])) for at, (_, size) in enumerate(shapes) if size > 1000]
    assert first_row_above(1000, io.BytesIO(file.getvalue())) == next(iter(starts), None)
