"""Finding files, and reading each format as it really is."""

import gzip
import io
import itertools
import json
import pickle
import socket
import tracemalloc
import unicodedata

import datasets
import numpy as np
import pytest
from data_files import FILES, ROWS, opened, read, tar_of
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from samples import image_folder, jsonl_file, picture, png
from torch.utils.data import DataLoader

import trainer
from trainer import InputError
from trainer.errors import BadRecord
from trainer.sources import limits, source
from trainer.sources.images import open_image
from trainer.sources.locate import locate
from trainer.sources.options import DataConfig
from trainer.sources.rows import WHERE
from trainer.sources.splits import open_sources


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows_from_any_start(name, streaming, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "UNIT_BYTES", 500)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("local data went to the network"))
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name, streaming=streaming) == ROWS
    dataset = trainer.source(tmp_path / name, streaming=streaming)
    assert type(dataset) is (datasets.IterableDataset if streaming else datasets.Dataset) and list(dataset) == ROWS
    for unit in opened(tmp_path / name, streaming=streaming)[0].units:
        assert list(unit.rows(3)) == list(unit.rows())[3:]


@pytest.mark.parametrize(
    "name",
    [
        "a.jsonl.gz",
        "a.jsonl.xz",
        "a.jsonl.zst",
        "a.jsonl.lz4",
        "a.jsonl.bz2",
        "a.jsonl.zip",
        "A.PARQUET",
        "a.tar",
        "array.json",
        "a.jsonl",
    ],
)
def test_a_file_that_is_cut_short_is_refused_by_name(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name][: len(FILES[name]) // 2 + 3])
    with pytest.raises(InputError, match=name):
        read(tmp_path / name)


texts = st.text(
    st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1a") | st.sampled_from("\n\n ab"), min_size=1
)


@given(st.lists(texts, min_size=2), st.integers(1, 200), st.sampled_from(["\n", "\r\n"]))
def test_byte_ranges_share_out_the_lines_exactly(tmp_path_factory, documents, unit_bytes, end):
    folder = tmp_path_factory.mktemp("ranges")
    (folder / "a.jsonl").write_bytes(end.join(json.dumps({"text": d}, ensure_ascii=False) for d in documents).encode())
    text = "start " + "".join(documents)
    (folder / "a.txt").write_bytes(text.replace("\n", end).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "UNIT_BYTES", unit_bytes)
        assert [row["text"] for row in read(folder / "a.jsonl", streaming=True)] == documents
        assert "".join(row["text"] for row in read(folder / "a.txt", streaming=True)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zoë’s café costs 5 € — naïve.\n", "cp1252"),
        ("Съешь же ещё этих мягких французских булок, да выпей чаю.\n", "cp1251"),
        ("Zażółć gęślą jaźń, mały żółw był tam długo i miał się dobrze.\n", "cp1250"),
        ("これは日本語の文章です。学習を再開します。\n", "cp932"),
        ("Tromsø, £5\n", "cp1252"),
        ("Москва и Киев\n", "utf-16-be"),
        ("plain\n", "utf-16-le"),
        ("plain\n", "utf-32"),
        ("plain\n", "utf-8-sig"),
    ],
)
def test_text_is_read_in_its_encoding_and_says_which(text, encoding, tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes((text * 3).encode(encoding))
    assert read(tmp_path / "a.txt") == [{"text": text * 3}]
    assert f"text ({encoding.removesuffix('-sig')})" in capsys.readouterr().out


def test_the_encoding_is_found_after_a_long_ascii_start_and_a_flag_overrides_it(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"plain line\n" * 50_000 + "café\n".encode("cp1252"))
    assert read(tmp_path / "a.txt")[-1]["text"].endswith("café\n")
    assert read(tmp_path / "a.txt", encoding="cp1251")[-1]["text"].endswith("cafй\n")
    with pytest.raises(InputError, match=r"a.txt, line 50001: the byte 0xe9.*--encoding"):
        read(tmp_path / "a.txt", streaming=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"text": "\xff"}', "0xff"),
        (b"\0", "0x00"),
        (b"{},{}", "not valid JSON"),
    ]
    + [(b'{"a":' * depth + b"1" + b"}" * depth, "nested deeper") for depth in (150, 100_000)],
    ids=range(7),
)
def test_a_corrupt_line_is_named_or_skipped_and_counted(line, cause, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(FILES["a.jsonl"] + line + b"\n" + FILES["a.jsonl"])
    with pytest.raises(InputError, match=f"a.jsonl, line 51: .*{cause}.*--skip-bad-rows"):
        read(tmp_path / "a.jsonl")
    skipping = opened(tmp_path / "a.jsonl", skip_bad_rows=True)[0]
    assert len(list(skipping.rows(tally := skipping.tally()))) == 100
    assert tally.counts == {"skipped_rows": 1}


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{}\n{}\n{"a": "'), ("a.json", b'[{"a": "'), ("a.csv", b'a,b\n1,"')]
)
def test_a_record_past_the_limit_is_refused_in_bounded_memory(name, start, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 100_000)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start + b"x" * 50_000_000, 1))
    tracemalloc.start()
    with pytest.raises(InputError, match="longer than the limit"):
        read(tmp_path / f"{name}.gz", streaming=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_json_lines_keep_their_numbers_and_odd_edges_across_blocks(tmp_path):
    lines = [json.dumps({"text": "x" * 900, "n": n}) for n in range(1, 301)]
    lines[99], lines[149], lines[199] = f" {lines[99]}\t", "\ufeff" + lines[149], ""
    (tmp_path / "a.jsonl").write_text("\r\n".join(lines) + "\x1a", newline="", encoding="utf-8")
    rows = list(open_sources(DataConfig(data=str(tmp_path / "a.jsonl")), "json")[0].rows())
    assert [row["n"] for row in rows] == [n for n in range(1, 301) if n != 200]
    assert all(row[WHERE].endswith(f"line {row['n']}") for row in rows)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@given(st.lists(json_values, min_size=2, max_size=4))
@example([2**64 + 1, -(10**30), 0.1 + 0.2, 5e-324])
@example([float("nan"), "\ud800"])
def test_json_lines_hold_what_pythons_own_parser_finds(tmp_path_factory, values):
    file = jsonl_file(tmp_path_factory.mktemp("values") / "a.jsonl", [{"value": value} for value in values])
    assert repr(read(file)) == repr([json.loads(line) for line in file.read_text().splitlines()])


def test_a_tar_member_is_never_unpickled(tmp_path):
    pickled = b"cos\nmkdir\n(V" + str(tmp_path / "ran").encode() + b"\ntR."
    (tmp_path / "a.tar").write_bytes(tar_of([("0.txt", b"hello"), ("0.pkl", pickled), ("0.cls", b"3\n")]))
    assert read(tmp_path / "a.tar") == [{"text": "hello", "pkl": pickled, "cls": "3"}]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_save_to_disk_folder_with_its_splits(streaming, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:5])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    assert read(tmp_path, streaming=streaming) == read(tmp_path / "train") == ROWS
    assert len(list(opened(tmp_path)[1].rows())) == 5


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            ["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl", "test.jsonl", "README.md"],
            {"train": 2, "test": 1},
        ),
        (["Train/a.jsonl", "val/a.jsonl", "Train/._a.jsonl", ".git/b.jsonl"], {"train": 1, "validation": 1}),
        (["train_station.jsonl", "test_tube.jsonl", "contest.jsonl"], {"train": 3}),
        (["wiki.train.jsonl", "wiki.valid.jsonl"], {"train": 1, "validation": 1}),
    ],
)
def test_splits_are_told_from_names(names, expected, tmp_path):
    for name in names:
        jsonl_file(tmp_path / name, ROWS)
    for where in (tmp_path, tmp_path / "**" / "*.jsonl", *[tmp_path.as_uri()] * (".git/b.jsonl" not in names)):
        assert {split: len(files) for split, files in locate(str(where), None, False).splits.items()} == expected


def test_class_folders_may_have_any_name(tmp_path):
    for name in (
        "test/a.png",
        "test_tube/a.PNG",
        "train/a.JPG",
        "dog/test_1.jpg",
        "dog/Thumbs.db",
        "__MACOSX/dog/a.jpg",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(png(picture("red", 0)))
    train, val = opened(tmp_path, "parquet")
    assert val is None and train.folder_labels == ["dog", "test", "test_tube", "train"]


def test_split_folders_above_class_folders(tmp_path):
    image_folder(tmp_path / "seg_Train", 2)
    image_folder(tmp_path / "VAL", 1, ["red"])
    image_folder(tmp_path / "test", 3)
    train, val = opened(tmp_path, "parquet")
    assert (len(train.files), val.folder_labels) == (6, ["red"])
    assert len(opened(tmp_path, "parquet", val_split="test")[1].files) == 9


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


GREY = np.array([[0, 64, 128], [192, 255, 32]], np.uint8).repeat(8, 0).repeat(8, 1)
ROTATED = Image.Exif()
ROTATED[0x0112] = 6


@pytest.mark.parametrize(
    "data",
    [
        saved(Image.fromarray(GREY), "PNG"),
        saved(Image.fromarray(GREY).convert("P"), "GIF"),
        saved(Image.fromarray(GREY).convert("RGBA"), "PNG"),
        saved(Image.fromarray(np.stack([GREY * 0, 255 - GREY], 2)), "PNG"),
        saved(Image.fromarray(GREY).convert("RGB").convert("CMYK"), "JPEG", quality=100),
        saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"),
        saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
        saved(Image.fromarray(np.rot90(GREY)), "JPEG", quality=100, exif=ROTATED),
    ],
    ids=["grey", "palette", "RGBA", "black ink on nothing", "CMYK", "16-bit", "float", "EXIF rotation"],
)
def test_any_image_becomes_the_same_upright_rgb(data):
    np.testing.assert_allclose(np.asarray(open_image(data, "x"), int), np.stack([GREY] * 3, 2), atol=2)


def test_a_broken_or_huge_image_is_named():
    huge = saved(Image.new("1", (13_000, 13_000)), "PNG")
    for data, cause in (
        (png(picture("red", 0))[:200], "cannot be read"),
        (b"<html>", "not an image"),
        (huge, "pixels"),
    ):
        with pytest.raises(BadRecord, match=f"a.png: .*{cause}"):
            open_image(data, "a.png")


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    changed = [*ROWS[:30], ROWS[30] | {"code": "999"}, *ROWS[31:]]
    files = [jsonl_file(tmp_path / name, rows) for name, rows in (("a", ROWS), ("b/c", ROWS), ("d", changed))]
    first, moved, other = (opened(file)[0].fingerprint for file in files)
    assert first == moved != other


def test_unicode_forms_are_one_text(tmp_path):
    from trainer.sources.rows import text_cell

    assert text_cell({"Text": unicodedata.normalize("NFD", "Zoë")}, "text") == "Zoë"


def test_a_source_is_a_stream_like_any_of_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "UNIT_BYTES", 500)
    stream = trainer.source(jsonl_file(tmp_path / "a.jsonl", ROWS))
    assert stream.num_shards > 5 and [row for n in (0, 1) for row in stream.shard(2, n)] == ROWS
    assert sorted(stream.shuffle(seed=0)["code"]) == [row["code"] for row in ROWS]
    assert sorted(row["code"] for row in DataLoader(stream, None, num_workers=2)) == [row["code"] for row in ROWS]
    assert list(itertools.islice(stream, 23)) == ROWS[:23]
    stream.load_state_dict(stream.state_dict())
    assert list(stream) == list(pickle.loads(pickle.dumps(stream))) == ROWS[23:]


def test_a_source_gives_text_as_passages_or_lines_and_a_split_by_name(tmp_path):
    text = "".join(f"  line {number}\n\n" for number in range(300))
    (tmp_path / "train.txt").write_text(text)
    (tmp_path / "valid.txt").write_text("other\n")
    (tmp_path / "logo.png").write_bytes(png(picture("red", 0)))
    assert "".join(trainer.source(tmp_path)["text"]) == text
    assert list(trainer.source(tmp_path, lines=True).take(2)) == [{"text": "line 0"}, {"text": "line 1"}]
    assert list(trainer.source(tmp_path, split="validation")) == [{"text": "other\n"}]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_source_decodes_images_and_numbers_classes_alike_in_every_split(streaming, tmp_path):
    image_folder(tmp_path / "folder" / "train", 2)
    image_folder(tmp_path / "folder" / "val", 2, ["red"])
    (tmp_path / "folder" / "val" / "red" / "1.png").write_bytes(b"<html>")
    val = trainer.source(tmp_path / "folder", split="val", streaming=streaming, skip_bad_rows=True)
    val.to_parquet(tmp_path / "val.parquet")
    for dataset in (val, trainer.source(tmp_path / "val.parquet", streaming=streaming)):
        (row,) = dataset.map(lambda row: row | {"width": row["image"].width})
        assert (row["width"], row["label"], dataset.features["label"].names) == (16, 2, ["blue", "green", "red"])
    with pytest.raises(InputError, match=r"1.png: it is not an image"):
        list(trainer.source(tmp_path / "folder", split="val", streaming=streaming))


def test_a_row_about_a_sum_is_data_and_a_subtotal_is_warned_of(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("word,kind\nrun,verb\nSubtotal,1\nred,adjective\nsum,noun\n")
    assert [row["word"] for row in trainer.source(tmp_path / "a.csv")] == ["run", "Subtotal", "red", "sum"]
    assert "line 3 looks like a subtotal" in capsys.readouterr().err
