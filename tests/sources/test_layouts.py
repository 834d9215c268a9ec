"""Splits and labels against those of `load_dataset`, and the layouts that it is known to misread."""

import io
import json
import struct
import zlib

import datasets
import numpy as np
import pandas
import pytest
import samples
from data_files import opened, read
from harness import cli, curve
from PIL import Image

import trainer
from trainer.formats import splits as stored_splits
from trainer.rules import Rules, following
from trainer.sources.images import levels_of, open_image
from trainer.sources.locate import locate

ONE = "-00000-of-00001"


def lay_out(root, names):
    for number, name in enumerate(names.split()):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.new("RGB", (8, 8), (number, 0, 0)).save(path)
        else:
            samples.jsonl_file(path, [{"text": name}])
    return str(root)


def files_by_split(where, subset=None):
    return {name: sorted(map(str, files)) for name, files in locate(where, subset, None).splits.items()}


def theirs_by_split(where, subset=None):
    found = datasets.load_dataset_builder(where, subset).config.data_files
    return {str(name): sorted(files) for name, files in found.items()}


@pytest.mark.parametrize(
    "names",
    [
        f"data/train{ONE}-3fa94c07be15d268.jsonl data/test{ONE}-c81d5e0a7b92f634.jsonl",
        f"data/train_sft{ONE}.jsonl data/test_sft{ONE}.jsonl data/train_gen{ONE}.jsonl",
        f"data/train{ONE}.jsonl data/unsupervised{ONE}.jsonl data/validation{ONE}.jsonl data/dev{ONE}.jsonl",
        f"train{ONE}-3fa94c07be15d268.jsonl test{ONE}-c81d5e0a7b92f634.jsonl",
        f"train_sft{ONE}.jsonl test_sft{ONE}.jsonl",
        "train.jsonl validation.jsonl test.jsonl other.jsonl",
        "train_0.jsonl train_1.jsonl test_0.jsonl train_extra.jsonl",
        "my_train_file.jsonl my_test_file.jsonl my_dev_file.jsonl",
        "c4-train.00000-of-01024.jsonl c4-validation.00000-of-00008.jsonl",
        "training.jsonl evaluation.jsonl",
        "data/train/a.jsonl data/train/b.jsonl data/test/a.jsonl data/valid/a.jsonl",
        "sft_train_v2/a.jsonl sft_eval/a.jsonl",
        "a.jsonl b.jsonl contest.jsonl testfile.jsonl",
        f"shard{ONE}.jsonl part{ONE}.jsonl",
    ],
)
def test_the_splits_are_those_of_load_dataset(names, tmp_path):
    assert files_by_split(where := lay_out(tmp_path, names)) == theirs_by_split(where)


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        ("a.jsonl b.jsonl night_train.jsonl", {"train": 3}),
        ("urine.jsonl blood_test.jsonl dev_notes.jsonl", {"train": 3}),
        ("reviews_2020.jsonl reviews_2021.jsonl reviews_test.jsonl", {"train": 2, "test": 1}),
        ("a.jsonl night_train.jsonl test.jsonl", {"train": 2, "test": 1}),
        ("train.jsonl eval.jsonl test.jsonl", {"train": 1, "validation": 1, "test": 1}),
        ("train.jsonl train_labels.jsonl test.jsonl", {"train": 1, "test": 1}),
        ("train_test_split/train.jsonl train_test_split/test.jsonl", {"train": 1, "test": 1}),
    ],
)
def test_names_that_load_dataset_misreads(names, counts, tmp_path):
    ours = files_by_split(where := lay_out(tmp_path, names))
    assert {name: len(files) for name, files in ours.items()} == counts and ours != theirs_by_split(where)


def test_a_stored_run_keeps_the_files_that_it_had(tmp_path):
    with following(Rules(matches_libraries=False, split_names=stored_splits)):
        assert len(files_by_split(lay_out(tmp_path, f"train_sft{ONE}.jsonl test_sft{ONE}.jsonl"))["train"]) == 2


def test_a_split_is_validated_on_its_own_kind(tmp_path):
    where = lay_out(tmp_path, f"data/train_sft{ONE}.jsonl data/test_sft{ONE}.jsonl data/test_gen{ONE}.jsonl")
    assert [source.name for source in opened(where)] == [f"{where}/data/{s}_sft{ONE}.jsonl" for s in ("train", "test")]
    lay_out(tmp_path, f"data/train_gen{ONE}.jsonl")
    with pytest.raises(trainer.InputError, match="Name one with --split"):
        opened(where)
    assert "test_gen" in opened(where, split="train_gen")[1].name


def test_a_card_says_where_the_subsets_and_splits_are(tmp_path):
    where = lay_out(tmp_path, "en/a.jsonl en/b.jsonl de/a.jsonl de/b.jsonl")
    paths = {
        own: [{"split": "train", "path": f"{own}/a.*"}, {"split": "test", "path": f"{own}/b.*"}] for own in ("en", "de")
    }
    card = [{"config_name": name, "data_files": files} for name, files in paths.items()]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
    assert files_by_split(where, "de") == theirs_by_split(where, "de")
    with pytest.raises(trainer.InputError, match="Give --subset"):
        locate(where, None, None)


@pytest.mark.parametrize("where", [".", "**/*.jsonl"])
def test_runs_and_models_beside_the_data_are_passed_over(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINER_CACHE", "cache")
    samples.jsonl_file(tmp_path / "notes.jsonl", [{"text": text} for text in samples.sentences(60)])
    samples.tiny_language_model(tmp_path / "llama")
    for _ in range(2):
        cli("train", "lm", "--data", where, *["--steps", "1", "--layers", "1", "--width", "16", "--context", "16"])
    assert files_by_split(where) == {"train": ["notes.jsonl"]}


def labels_in(rows):
    names = getattr((rows.features or {}).get("label"), "names", None)
    return {row["image"].getpixel((0, 0))[0]: names[row["label"]] if names else row["label"] for row in rows}


LISTED = {"file_name": ["a/0.png", "a/1.png", "b/2.png"], "label": ["ripe", "unripe", "ripe"]}


@pytest.mark.parametrize(
    ("names", "tables"),
    [
        ("cat/0.png dog/1.png dog/2.png", ""),
        ("images/cat/0.png images/dog/1.png", ""),
        ("train/cat/0.png train/dog/1.png test/cat/2.png test/dog/3.png", ""),
        ("data/training_set/cat/0.png data/training_set/dog/1.png data/valid/dog/2.png", ""),
        ("a/0.png a/1.png b/2.png b/unlisted.png", "metadata.jsonl"),
        ("train/a/0.png train/a/1.png train/b/2.png test/a/0.png test/a/1.png test/b/2.png", "*/metadata.csv"),
        ("train/a/0.png train/a/1.png train/b/2.png", "train/metadata.parquet"),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_the_labels_of_images_are_those_of_imagefolder(names, tables, streaming, tmp_path):
    where, frame = lay_out(tmp_path, names), pandas.DataFrame(LISTED)
    for name in [tables.replace("*", split) for split in ("train", "test")] if tables else ():
        writers = {"csv": frame.to_csv, "parquet": frame.to_parquet}
        writers.get(name.split(".")[1], lambda path, index: frame.to_json(path, orient="records", lines=True))(
            tmp_path / name, index=False
        )
    theirs = datasets.load_dataset("imagefolder", data_dir=where)
    assert set(files_by_split(where)) == set(theirs)
    for split, rows in theirs.items():
        assert labels_in(trainer.source(where, split=split, streaming=streaming)) == labels_in(rows)


@pytest.mark.parametrize(
    ("names", "lists", "expected"),
    [
        (
            "train/n1/images/0.png train/n2/images/1.png val/images/2.png val/images/3.png test/images/4.png",
            {"val/val_annotations.txt": "2.png\tn2\t0\t0\t7\t7\n3.png\tn1\t0\t0\t7\t7\n", "wnids.txt": "n1\nn2\n"},
            {"train": {0: "n1", 1: "n2"}, "validation": {2: "n2", 3: "n1"}},
        ),
        ("cat/train/0.png dog/train/1.png cat/test/2.png", {}, {"train": {0: "cat", 1: "dog"}, "test": {2: "cat"}}),
        ("train/0.png car/1.png car/test_2.png", {}, {"train": {0: "train", 1: "car", 2: "car"}}),
        (
            "train/0.png train/1.png test/2.png",
            {"metadata.csv": "file_name,label\ntrain/0.png,a\ntrain\\1.png,b\n./test/2.png,a\n"},
            {"train": {0: "a", 1: "b"}, "test": {2: "a"}},
        ),
    ],
)
def test_image_layouts_that_load_dataset_misreads(names, lists, expected, tmp_path):
    where = lay_out(tmp_path, names)
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    assert {split: labels_in(trainer.source(where, split=split)) for split in files_by_split(where)} == expected


def test_splits_are_never_taken_for_classes_and_a_listed_image_must_be_there(tmp_path):
    with pytest.raises(trainer.InputError, match="not in class folders"):
        locate(where := lay_out(tmp_path, "train/0.png test/1.png"), None, True)
    (tmp_path / "train/metadata.csv").write_text("file_name,label\n0.png,a\nlost.png,b\n")
    with pytest.raises(trainer.InputError, match=r"line 3: there is no image lost\.png"):
        list(trainer.source(where))


def png_of_48_bits(values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    head = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "colour", "float", "signed"])
def test_deep_images_are_scaled_by_the_range_of_all_of_them(kind):
    ramp, files = np.arange(256).reshape(16, 16), []
    for values in (7000 + ramp * 4, 7000 + ramp // 2 * 4):
        typed = {"float": np.float32(values / 3), "signed": np.int32(values - 8000)}.get(kind, np.uint16(values))
        Image.fromarray(typed).save(file := io.BytesIO(), "PNG" if kind == "PNG" else "TIFF")
        files.append(png_of_48_bits(np.stack([values] * 3, 2)) if kind == "colour" else file.getvalue())
    found = [np.asarray(open_image(file, "", levels=levels_of(files)))[..., 1] for file in files]
    assert (found[0] == ramp).all() and (found[1] == ramp // 2).all()
    assert levels_of([samples.png(samples.picture("red", 0))]) is None


@pytest.mark.slow
def test_a_run_learns_dim_images_and_keeps_their_range(tmp_path):
    draw = np.random.default_rng(0)
    for number in range(40):
        pixels = draw.integers(0, 25, (16, 16))
        (pixels[6:10] if number % 2 else pixels[:, 6:10])[...] += 90
        (folder := tmp_path / "scans" / ("across" if number % 2 else "down")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint16(pixels)).save(folder / f"{number}.png")
    flags = ["--width", 8, "--steps", 40, "--batch-size", 8, "--out", tmp_path / "run"]
    cli("train", "image", "--data", tmp_path / "scans", *flags)
    assert curve(tmp_path / "run", "val/accuracy")[-1] == 1
    assert {row["label"] for row in trainer.load(tmp_path / "run").predict(tmp_path / "scans/down")} == {"down"}
    assert np.asarray(next(iter(trainer.source(tmp_path / "scans")))["image"]).max() > 240


@pytest.mark.parametrize(
    "text",
    [
        '"mpg"\t"kind"\n"Mazda RX4"\t21\t"a"\n"Valiant"\t18.1\t"b"\n"Duster"\t14.3\t"a"\n',
        "mpg,kind\n1,21,a\n2,18.1,b\n3,14.3,a\n",
        "mpg,kind\n21,a,\n18.1,b,\n14.3,a,\n",
        "Cars,2021\nname,mpg,kind\nx,21,a\ny,18.1,b\nz,14.3,a\n",
    ],
)
def test_a_header_that_is_one_cell_short_as_r_writes_it(text, tmp_path):
    (tmp_path / "cars.tsv").write_text(text)
    assert [(row["mpg"], row["kind"]) for row in read(tmp_path / "cars.tsv")] == [
        ("21", "a"),
        ("18.1", "b"),
        ("14.3", "a"),
    ]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_pandas_index_is_no_feature_even_where_it_repeats(name, tmp_path):
    frame = pandas.DataFrame({"noise": np.random.default_rng(0).normal(size=60), "y": ["a"] * 30 + ["b"] * 30})
    frame = pandas.concat([frame, frame[50:]]).sample(frac=1, random_state=0)
    getattr(frame, f"to_{name[5:]}")(tmp_path / name)
    cli("train", "tabular", "--data", tmp_path / name, "--label", "y", "--steps", 1, "--out", tmp_path / "run")
    assert trainer.load(tmp_path / "run")._predictor.features.names == ["noise"]
