"""Whole runs on streams: real processes, the stored format, and data that changes or is damaged under them."""

import os
import shutil
from functools import partial
from pathlib import Path

import datasets
import pytest
import samples
import streamed
import toy
from harness import ROOT, assert_follows, assert_identical, checkpoints, cli, launcher, rewound, run
from shards import write_shards

import trainer
from trainer import InputError
from trainer.sources import source

STORED = ROOT / "tests" / "fixtures" / "format-2-lanes"


@pytest.mark.slow
def test_one_two_and_three_processes_agree_and_take_over_from_each_other(tmp_path):
    write_shards(data := tmp_path / "data", [30, 12, 45, 20, 33, 8, 26])
    names = ["plain", "workers", "mixed", "mixed-workers"]
    for name in ("plain", "mixed"):
        streamed.train(data, out=tmp_path / name, mixed=name == "mixed")

    def launch(processes, *folders):
        return run(*launcher("ddp", "--num_processes", processes), streamed.__file__, data, *folders)

    launch(2, *(two := [tmp_path / "two" / name for name in names]))
    three = [rewound(folder, tmp_path / "three" / folder.name, 8) for folder in two]
    assert launch(3, *three).count("resumed from step 8") == 4
    for name, by_two, by_three in zip(names, two, three, strict=True):
        streamed.train(data, out=(last := rewound(by_three, tmp_path / "last" / name, 16)), mixed="mixed" in name)
        for folder in (by_two, by_three, last):
            assert_follows(folder, tmp_path / ("mixed" if "mixed" in name else "plain"))


@pytest.mark.parametrize("name", ["plain", "mixed"])
def test_a_stored_run_with_lanes_resumes(name, tmp_path, capsys):
    """Never regenerate this fixture: users' runs of this format must always go on with the same examples."""
    streamed.train(STORED / "data", out=rewound(STORED / name, tmp_path / "run", 8), mixed=name == "mixed")
    assert "resumed from step 8" in capsys.readouterr().out
    assert_follows(tmp_path / "run", STORED / name)


def rewritten(path):
    path.write_text(path.read_text().replace("1", "2"))


@pytest.mark.slow
@pytest.mark.parametrize("change", [rewritten, lambda path: path.write_text(""), Path.unlink])
@pytest.mark.parametrize("mixed", [False, True], ids=["load_dataset", "trainer.source"])
def test_shards_that_change_stop_the_run_by_name_and_it_goes_on_when_they_are_back(change, mixed, tmp_path):
    write_shards(tmp_path / "kept", [60] * 5)
    data, weights = shutil.copytree(tmp_path / "kept", tmp_path / "data"), (0, 1, 0)
    streamed.train(data, weights, out=tmp_path / "reference", mixed=mixed, eval_every=0)

    def build(config):
        task, steps = streamed.make_build(data, weights)(config), iter(range(1, 999))

        def loss(model, batch):
            for path in data.glob("*.jsonl") if next(steps) == 6 else ():
                change(path)
            return streamed.loss(model, batch)

        task.loss = loss
        return task

    with pytest.raises(InputError, match=r"data/00\d.jsonl (changed|was removed) during the run"):
        trainer.train(build, streamed.Settings(out=tmp_path / "run", mixed=mixed, eval_every=0))
    assert checkpoints(tmp_path / "run")
    shutil.copytree(tmp_path / "kept", data, dirs_exist_ok=True, copy_function=shutil.copyfile)
    streamed.train(data, weights, out=tmp_path / "run", mixed=mixed, eval_every=0)
    assert_identical(tmp_path / "run", tmp_path / "reference")


def test_a_resume_refuses_a_users_shard_that_changed_even_if_it_was_not_open(tmp_path):
    write_shards(data := tmp_path / "data", [60] * 9)
    streamed.train(data, out=tmp_path / "run", steps=4)
    for path in sorted(data.glob("*.jsonl")):
        text = path.read_text()
        path.write_text(text + '{"id": 1}\n')
        with pytest.raises(InputError, match="cannot go on with a change to the training data"):
            streamed.train(data, out=tmp_path / "run", steps=8, allow_change=True)
        path.write_text(text)


def test_a_picture_that_changes_under_a_streamed_run_is_not_skipped_as_corrupt(tmp_path):
    stream = trainer.source(samples.image_folder(tmp_path, 2), skip_bad_rows=True)
    (tmp_path / "red" / "1.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"1.png changed during the run"):
        list(stream)


def zeroed(path):
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(min(9, len(data) // 2)) + data[len(data) // 2 + 9 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("damage", [zeroed, lambda path: os.truncate(path, path.stat().st_size // 2), Path.unlink])
@pytest.mark.parametrize("pattern", ["*/rows.arrow", "*/value.json", "*/*"])
def test_a_damaged_cache_is_noticed_and_rebuilt(damage, pattern, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    command = [
        "train",
        "lm",
        "--data",
        samples.text_file(tmp_path / "a.txt"),
        "--steps",
        2,
        "--width",
        8,
        "--layers",
        1,
    ]
    cli(*command, "--out", tmp_path / "a")
    for path in (tmp_path / "cache").glob(pattern):
        damage(path)
    cli(*command, "--out", tmp_path / "b")
    assert "is damaged, so it is rebuilt" in capsys.readouterr().err
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_recipes_stream_is_the_same_with_workers_and_in_many_lanes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(source, "UNIT_BYTES", 1000)
    command = ["train", "lm", "--data", samples.text_file(tmp_path / "a.txt"), "--streaming", "--width", 8]
    command += ["--layers", 1, "--context", 32, "--steps", 30, "--save-every", 10, "--keep", 3, "--log-every", 1]
    cli(*command, "--lanes", 5, "--out", tmp_path / "a")
    cli(*command, "--lanes", 5, "--workers", 2, "--out", rewound(tmp_path / "a", tmp_path / "b", 10))
    assert_identical(tmp_path / "b", tmp_path / "a")
    cli(*command, "--lanes", 4, "--allow-change", "--out", tmp_path / "b", code=2)
    said = capsys.readouterr()
    assert "read in 5 lanes" in said.out and "cannot go on with a change to --lanes" in said.err


@pytest.mark.parametrize("reader", ["load_dataset", "trainer.source"])
def test_an_error_in_a_users_map_names_the_file_and_the_row(reader, tmp_path):
    for name, first in (("a", 0), ("b", 1000)):
        samples.jsonl_file(tmp_path / f"{name}.jsonl", [{"x": [n * 1.0] * 4} for n in range(first, first + 300)])
    files = f"{tmp_path}/*.jsonl"
    load = partial(datasets.load_dataset, "json", data_files=files, split="train", streaming=True)
    stream = (load() if reader == "load_dataset" else trainer.source(files)).map(
        lambda r: {"y": 1 / (r["x"][0] - 1170)}
    )
    with pytest.raises(ZeroDivisionError, match=r"b.jsonl had given 170 rows"):
        trainer.train(toy.regression(train_data=stream), trainer.Config(out=tmp_path / "run", steps=2))
