"""Each parser of ours reads what it is given, or gives a clear error. TRAINER_TEST_EXAMPLES lengthens the search."""

import csv
import gzip
import io
import json
import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer
from trainer import InputError, TrainerError
from trainer.checkpoint.export import in_memory
from trainer.checkpoint.inventory import model_flaws
from trainer.checkpoint.manifest import find_damage
from trainer.checkpoint.tensor_file import TensorFile, write_checked_tensors
from trainer.cli.arguments import parse
from trainer.config import seconds
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.tabular import task as tabular
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.dates import date_readings
from trainer.report.metrics import latest, read_metrics
from trainer.report.tensorboard import read_back
from trainer.sources.numbers import readings

searching = settings(max_examples=int(os.environ.get("TRAINER_TEST_EXAMPLES", 40)))


def made_of(*parts, most=40):
    return st.lists(st.sampled_from(parts) | st.text(max_size=2), max_size=most).map("".join)


CELLS = made_of(*"0123456789,.-+eE$%() /:T", "NA", "Mar", "pm", "2021", "e999", "1e308", most=10)
TEXTS = made_of(
    *',;\t|"\n\r {}[]:\\\0\ufeff\x1a#', "a", "1", "1.5", "sep=", "total", '"a":', "null", '{"text":', "\\ud800"
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)


def values(*words):
    known = st.sampled_from(words)
    return st.recursive(SCALARS | known, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(known, inner))


@st.composite
def spoilt(draw, content):
    """A sound file with some bytes changed, added or taken out."""
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(content)))
        content[at : at + draw(st.sampled_from([0, 1, 1, 4, len(content)]))] = draw(st.binary(max_size=4))
    return bytes(content)


def read_all(name, content, **options):
    """The rows, or None after a refusal, which must name the file. Any other error fails."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        try:
            rows = list(trainer.source(Path(folder, name), **options))
        except InputError as refusal:
            assert name in str(refusal)
            return None
    assert all(isinstance(row, dict) for row in rows)
    return rows


WORDS = st.text("abé字 ,;\"'\t\n", min_size=1, max_size=6).map(lambda text: f"x{text}y")


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
@searching
@given(
    st.lists(st.fixed_dictionaries({"left": WORDS, "right": WORDS}), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_sound_text_files_give_their_rows(name, rows, encoding):
    (writer := csv.DictWriter(table := io.StringIO(), ["left", "right"])).writeheader()
    writer.writerows(rows)
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    text = {"a.csv": table.getvalue(), "a.json": f"[{', '.join(lines)}]", "a.jsonl": "\n".join(lines)}[name]
    assert read_all(name, text.encode(encoding)) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.txt"])
@searching
@given(TEXTS, st.sampled_from(["utf-8", "utf-16", "utf-16-be", "cp1252"]), st.booleans(), st.booleans())
def test_text_files(name, text, encoding, header, skips):
    read_all(name, text.encode(encoding, "replace"), header=header, skip_bad_rows=skips)


def sound_files():
    import openpyxl
    import pyarrow as pa
    import pyarrow.feather
    import pyarrow.parquet

    files = {name: io.BytesIO() for name in ("a.tar", "a.parquet", "a.arrow", "a.xlsx")}
    with tarfile.open(fileobj=files["a.tar"], mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in {"0.png": samples.png(samples.picture("red", 0, (2, 2))), "0.json": b'{"a": [1]}'}.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    notes = {"huggingface": json.dumps({"info": {"features": {"n": {"names": ["a", "b"], "_type": "ClassLabel"}}}})}
    table = pa.table({"text": ["é", "b"], "n": [0, 1]}, metadata=notes)
    pyarrow.parquet.write_table(table, files["a.parquet"], compression=None)
    pyarrow.feather.write_feather(table, files["a.arrow"], compression="uncompressed")
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, "x"]):
        book.active.append(row)
    book.save(files["a.xlsx"])
    found = {name: file.getvalue() for name, file in files.items()}
    return found | {"a.tar": found["a.tar"][:3072], "a.jsonl.gz": gzip.compress(b'{"a": 1}\n' * 9, mtime=0)}


@pytest.mark.parametrize("name", ["a.tar", "a.parquet", "a.arrow", "a.xlsx", "a.jsonl.gz"])
def test_binary_files(name):
    rows = read_all(name, sound := sound_files()[name])
    assert len(rows) == {"a.tar": 1, "a.xlsx": 1, "a.jsonl.gz": 9}.get(name, 2)

    @searching
    @given(spoilt(sound))
    def read(content):
        found = read_all(name, content)
        assert name != "a.jsonl.gz" or found in (None, rows), "gzip has a checksum"

    read()


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"\2\0\0\0\3\0\0\0", b"\0\0\0\x7f\3\0\0\0"), (b'{"info"', b'{\0info"'), (b'["a", "b"]', b"1234567890")],
    ids=["offsets", "notes", "class names"],
)
def test_a_damaged_arrow_file_is_named(sound, damaged, tmp_path):
    (tmp_path / "a.arrow").write_bytes(sound_files()["a.arrow"].replace(sound, damaged))
    with pytest.raises(InputError, match="not a sound Arrow file"):
        list(trainer.source(tmp_path / "a.arrow"))


@searching
@given(CELLS)
def test_numbers_dates_and_durations(text):
    assert all(abs(number) < float("inf") for number in readings(text).values())
    assert all(date.year > 0 for date in date_readings(text).values())
    with suppress(InputError):
        assert seconds(text, "time_limit") >= 0


@searching
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4))
def test_the_columns_of_a_table(rows):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        lines = [json.dumps({"x": x, "z": n % 3, "y": y}) for n, (x, y) in enumerate(rows * 6)]
        (path := Path(folder, "a.jsonl")).write_text("\n".join(lines))
        assert tabular.build(TabularConfig(data=str(path), label="y")).model


CHAT = values(
    *("messages", "conversations", "role", "from", "content", "value", "user", "assistant", "tool", "system", "type"),
    *("text", "tool_calls", "function_call", "function", "name", "arguments", "id", "weight", "tools", "history"),
    *("prompt", "completion", "chosen", "rejected", "input", "output", "instruction", "reasoning", "<think>", "{}"),
)
TURN = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "system"]), "content": st.just("a") | CHAT},
    optional=dict.fromkeys(["tool_calls", "function_call", "weight", "reasoning", "name", "tool_call_id"], CHAT),
)
ROW = st.fixed_dictionaries(
    {"messages": st.lists(TURN, max_size=3)},
    optional=dict.fromkeys(["tools", "system", "chat_template_kwargs", "label", "chosen", "rejected"], CHAT),
) | st.fixed_dictionaries({"instruction": CHAT, "output": CHAT}, optional={"history": CHAT, "input": CHAT})


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_conversations(objective, tmp_path):
    from trainer.recipes.finetune import task
    from trainer.recipes.finetune.config import FinetuneConfig

    model = str(samples.tiny_language_model(tmp_path / "model"))

    @settings(max_examples=searching.max_examples // 4)
    @given(ROW)
    def build(row):
        with tempfile.TemporaryDirectory() as folder, suppress(InputError):
            data = str(samples.jsonl_file(Path(folder, "a.jsonl"), [row] * 3))
            assert task.build(FinetuneConfig(model=model, data=data, objective=objective)).model

    build()


@searching
@given(st.dictionaries(st.sampled_from(["steps", "lr", "data", "out", "lines", "init_from", "trackers"]), SCALARS))
def test_a_file_of_settings(settings):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError, SystemExit):
        (path := Path(folder, "a.toml")).write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        assert parse(LMConfig, ["--config", str(path)])[0].steps != 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    import toy

    return trainer.train(toy.regression, trainer.Config(out=tmp_path_factory.mktemp("parsers"), steps=2)).folder


def read_the_run(run):
    from trainer.cli.inspection import inspect_run, print_runs

    latest(read_metrics(run))
    read_back(run / "tensorboard", 2)
    find_damage(run / "checkpoints" / "step-00000002")
    list(model_flaws(run / "model", reads_the_weights=True))
    print_runs([inspect_run(run)])
    assert isinstance(trainer.load(run).weights, dict)


@pytest.mark.parametrize(
    "name", ["config.json", "metrics.jsonl", "tensorboard/*", "checkpoints/*/manifest.json", "model/t*", "model/m*"]
)
def test_the_files_of_a_run(name, run):
    sound = (path := next(run.glob(name))).read_bytes()

    @searching
    @given(spoilt(sound))
    def read(content):
        path.write_bytes(content)
        with suppress(TrainerError):
            read_the_run(run)

    try:
        read()
    finally:
        path.write_bytes(sound)


def test_no_change_to_a_tensor_passes(tmp_path):
    write_checked_tensors(tensors := {"a": torch.arange(6.0), "b": torch.ones(2, 2).long()}, path := tmp_path / "a")

    @searching
    @given(st.integers(1, 56), st.integers(1, 255))
    def read(from_the_end, change):
        (content := bytearray(path.read_bytes()))[-from_the_end] ^= change
        (tmp_path / "b").write_bytes(content)
        with pytest.raises(InputError, match="damaged tensor"):
            in_memory(TensorFile(tmp_path / "b").tensors())

    torch.testing.assert_close(in_memory(TensorFile(path).tensors()), tensors)
    read()
