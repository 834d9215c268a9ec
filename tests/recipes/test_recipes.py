"""Each recipe from the command line, and what can be done with it afterwards."""

import csv
import io
import json
import shutil
import sys

import numpy as np
import pytest
import samples
import torch
from harness import TRAIN, assert_identical, checkpoints, cli, curve, events, started, wait_until, weights
from recipe_runs import (
    COMMANDS,
    LM,
    home,  # noqa: F401
)

import trainer
from trainer.data.records import Tally
from trainer.recipes.image import task as image
from trainer.recipes.image.augmentation import CropAndFlip
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.lm import task as lm
from trainer.recipes.lm.config import LMConfig


def command(name, out):
    return [
        *COMMANDS[name].split(),
        "--steps",
        30,
        "--batch-size",
        8,
        "--save-every",
        5,
        "--log-every",
        5,
        "--out",
        out,
    ]


@pytest.fixture
def trained(home, monkeypatch):
    monkeypatch.chdir(home)

    def once(name):
        if not (home / "runs" / name).exists():
            cli("train", *command(name, f"runs/{name}"))
        return home / "runs" / name

    return once


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_it_learns_and_its_moved_folder_gives_its_own_figure_again(name, trained, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(trained(name), tmp_path / "moved")
    assert curve(run)[-1] < curve(run)[0]
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    cli("evaluate", "moved", "--json")
    printed = capsys.readouterr()
    scores = json.loads(printed.out)
    assert scores["loss"] == pytest.approx(curve(run, "val/loss")[-1], abs=1e-5) and "warning" not in printed.err
    assert scores["count"] == curve(run, "val/count")[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "lstm-lines", "image", "image-stream", "pretrained", "tabular", "lora"])
def test_kill_and_resume(name, trained, tmp_path, capsys):
    reference = trained(name)
    with started(sys.executable, TRAIN, *command(name, tmp_path), "--workers", 1) as process:
        wait_until(lambda: checkpoints(tmp_path) or process.poll() is not None)
        process.kill()
    cli("train", *command(name, tmp_path))
    assert "resumed from step" in capsys.readouterr().out
    assert_identical(tmp_path, reference)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in COMMANDS])
def test_check_raises_no_false_alarm(name, trained, tmp_path, capsys):
    cli("train", *command(name, tmp_path / "run"), "--check")
    assert capsys.readouterr().out.count("\nok ") >= 11 and not (tmp_path / "run").exists()


def test_moved_data_resumes_and_changed_data_is_refused(trained, tmp_path, capsys):
    run = shutil.copytree(trained("gpt"), tmp_path / "run", ignore=shutil.ignore_patterns("model", "step-00000030"))
    text = (trained("gpt").parent.parent / "text.txt").read_text()
    (tmp_path / "moved.txt").write_text(text.replace(" 200.", " 201."))
    cli("train", *command("gpt", run), "--data", tmp_path / "moved.txt", code=2)
    assert "the training data was" in capsys.readouterr().err
    (tmp_path / "moved.txt").write_text(text)
    cli("train", *command("gpt", run), "--data", tmp_path / "moved.txt")
    assert_identical(run, trained("gpt"))


@pytest.mark.parametrize("streaming", [False, True])
def test_documents_are_packed_with_a_separator_and_no_token_is_lost(streaming, tmp_path):
    documents = samples.sentences(30)
    path = str(samples.jsonl_file(tmp_path / "a.jsonl", [{"text": text} for text in documents]))
    task = lm.build(LMConfig(data=path, val_data=path, context=16, tokenizer="byte", streaming=streaming))
    expected = [token for text in documents for token in (256, *text.encode())]
    for data in (task.train_data, task.val_data):
        if streaming:
            sequences = list(data.in_order(Tally(skip_bad=False)))
        else:
            sequences = [task.transform(data.row(n), 0, 0) for n in range(len(data))]
        targets = np.concatenate([sequence[1:] for sequence in sequences]).tolist()
        assert targets[: len(expected) - 1] == expected[1:] and len(targets) < len(expected) + 16
        assert data is task.val_data or {len(sequence) for sequence in sequences} == {17}


def test_one_text_file_holds_out_its_end(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 900 + "b" * 99)
    task = lm.build(LMConfig(data=str(tmp_path / "a.txt"), context=10))
    train, val = (
        "".join(task.show(data.row(n)) for n in range(len(data))) for data in (task.train_data, task.val_data)
    )
    assert "b" not in train and val.count("a") == 1


def test_lines_are_padded_to_their_batch_and_padding_is_not_counted(tmp_path):
    (tmp_path / "a.txt").write_text("ann\r\n\r\nbo \r\nchristopher\r\n")
    path = str(tmp_path / "a.txt")
    task = lm.build(LMConfig(data=path, val_data=path, lines=True, context=8))
    batch = task.collate([task.val_data.row(0), task.val_data.row(1)])
    assert batch["inputs"].shape == (2, 4) and task.count(batch) == 4 + 3
    assert task.val_data.counts == {"truncated_rows": 1}


def test_generation_follows_its_seed_temperature_and_top_k(trained, capsys):
    model = trainer.load(trained("gpt"))

    def text(**options):
        return model.predict("the ", max_tokens=40, **options)[0]["output"]

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text(seed=1, temperature=0) == text(seed=2, top_k=1)
    capsys.readouterr()
    cli("predict", trained("gpt"), "the ", "--max-tokens", 40, "--seed", 1)
    assert capsys.readouterr().out == f"the {text(seed=1)}\n"
    cli("predict", trained("gpt"), "Ω", code=2)
    assert events(trained("gpt")).Tensors("sample")


def test_crop_and_flip_shift_and_mirror():
    pixels = np.arange(32 * 32 * 3).reshape(32, 32, 3)
    for flip in (True, False):
        views = [CropAndFlip(32, flip)({"image": pixels, "label": 0}, seed)["image"] for seed in range(200)]
        assert len({view.tobytes() for view in views}) == 25 * (1 + flip)
        assert any((view == pixels[:, ::-1]).all() for view in views) == flip
        assert any((view[:-2, 1:] == pixels[2:, :-1]).all() for view in views)


def test_images_are_labelled_by_class_with_probabilities(trained, tmp_path, capsys):
    run, new = trained("image"), samples.image_folder(tmp_path / "new", 2, ["red", "green"], seed=100)
    assert events(run).Images("predictions")
    capsys.readouterr()
    cli("predict", run, new)
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["label"] for row in rows] == ["green", "green", "red", "red"]
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    assert trainer.load(run).predict(samples.picture("blue", 0, (50, 30)))[0]["label"] == "blue"
    (new / "green" / "0.png").rename(new / "red" / "green.png")
    by_class = trainer.load(run).evaluate(new)["classes"]
    assert by_class["blue"]["count"] == 0, "a class that is absent must not shift the others"
    assert (by_class["red"]["recall"], by_class["green"]["precision"]) == (2 / 3, 1 / 2)


@pytest.mark.parametrize("flags", [[], ["--streaming"], ["--model", "resnet"]])
def test_a_corrupt_image_is_named_or_skipped_and_counted(flags, trained, tmp_path, capsys):
    data = samples.image_folder(tmp_path / "train", 4).parent
    samples.image_folder(tmp_path / "val", 1)
    (data / "train" / "red" / "broken.jpg").write_bytes(b"\xff\xd8\xff half")
    words = [
        "train",
        "image",
        "--data",
        data,
        "--steps",
        2,
        "--batch-size",
        13,
        "--width",
        4,
        "--out",
        tmp_path / ".run",
    ]
    cli(*words, *flags, code=2)
    assert "broken.jpg" in capsys.readouterr().err
    cli(*words, *flags, "--skip-bad-rows")
    assert curve(tmp_path / ".run", "data/skipped_rows")[-1] == (2 if flags else 1)


def test_defaults_suit_the_images(tmp_path, capsys):
    for name, size in (("a/1.png", (200, 150)), ("a/2.png", (90, 300)), ("b/1.png", (20, 20))):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        samples.picture("red", 0, size).convert("L").save(tmp_path / name)
    image.build(ImageConfig(data=str(tmp_path)))
    assert "at 64 pixels, not mirrored" in capsys.readouterr().out


def test_a_pretrained_backbone_gets_its_own_input_and_loads_in_stock_transformers(trained, home):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    folder, picture = trained("pretrained") / "model", samples.picture("red", 0, (32, 32))
    stock = AutoModelForImageClassification.from_pretrained(folder)
    expected = stock(**AutoImageProcessor.from_pretrained(folder)(picture, return_tensors="pt")).logits.softmax(1)[0]
    found = trainer.load(folder).predict(picture)[0]["probabilities"]
    assert found == pytest.approx(dict(zip(stock.config.id2label.values(), expected.tolist(), strict=True)), abs=1e-4)
    before = AutoModelForImageClassification.from_pretrained(home / "vit").base_model.state_dict()
    after = AutoModelForImageClassification.from_pretrained(trained("frozen") / "model").base_model.state_dict()
    for state, patches in ((before, 4), (after, 9)):  # resized for --size
        assert state.pop("embeddings.position_embeddings").shape[1] == 1 + patches
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_prediction_stays_text_in_a_spreadsheet(tmp_path, capsys):
    rows = [["kind", "x"], *([["=1+1", "@b"][n % 2], str(n % 2 * 5 + n % 3)] for n in range(30))]
    table = samples.table_file(tmp_path / "a.csv", rows)
    cli("train", "tabular", "--data", table, "--label", "kind", "--steps", 50, "--out", tmp_path / "run")
    capsys.readouterr()
    cli("predict", tmp_path / "run", samples.table_file(tmp_path / "b.csv", [["X"], ["0"], ["7"]]), "--format", "csv")
    printed = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["label"] for row in printed] == ["'=1+1", "'@b"] and float(printed[0]["p(=1+1)"]) > 0.5


def test_export_writes_any_kept_checkpoint_and_overwrites_nothing(trained, tmp_path, capsys):
    run = trained("tabular")
    cli("export", run, tmp_path / "last" / "model", "--checkpoint", "last")
    torch.testing.assert_close(weights(tmp_path / "last"), weights(run), rtol=0, atol=0)
    cli("export", run, tmp_path / "early" / "model", "--checkpoint", 25)
    assert not torch.equal(weights(tmp_path / "early")["head.weight"], weights(run)["head.weight"])
    assert trainer.load(tmp_path / "early" / "model").evaluate("table.csv")["count"] == 60
    cli("export", run, tmp_path / "early", code=2)
    cli("export", run, tmp_path / "other", "--checkpoint", 7, code=2)
    assert "Choose last, best, or 25, 30" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt", "tabular", "lora"])
def test_init_from_starts_where_the_other_run_ended(name, trained, tmp_path):
    source = shutil.copytree(trained(name), tmp_path / "source")
    recipe, *words = COMMANDS[name].split()
    again = ["train", recipe, "--data", words[words.index("--data") + 1], "--init-from", source, "--lr", 1e-9]
    cli(*again, "--steps", 1, "--out", tmp_path / "run")
    assert curve(tmp_path / "run", "val/loss") == pytest.approx(curve(source, "val/loss")[-1:], abs=1e-4)
    shutil.rmtree(source)
    cli(*again, "--steps", 2, "--out", tmp_path / "run", "--allow-change")


def test_init_from_with_other_classes_gets_a_new_head(trained, tmp_path, capsys):
    data = samples.image_folder(tmp_path / "data", 5, ["red", "blue"])
    (data / "red").rename(data / "warm")
    words = ["train", "image", "--data", data, "--init-from", trained("image"), "--steps", 1, "--batch-size", 4]
    cli(*words, "--out", tmp_path / "run")
    assert "head.weight starts anew" in capsys.readouterr().out
    cli(*words, "--out", tmp_path / "other", "--width", 16, code=2)
    assert "is of another model" in capsys.readouterr().err


@pytest.mark.slow
def test_real_text_and_images_train(real_data, tmp_path):
    cli(
        "train",
        *LM.split(),
        "--data",
        real_data / "tinyshakespeare.txt",
        "--steps",
        100,
        "--val-rows",
        99,
        "--out",
        tmp_path / "lm",
    )
    assert curve(tmp_path / "lm", "val/loss")[-1] < 2.9
    words = [
        "--streaming",
        "--width",
        8,
        "--steps",
        60,
        "--batch-size",
        32,
        "--val-rows",
        500,
        "--out",
        tmp_path / "image",
    ]
    cli("train", "image", "--data", real_data / "cifar10", *words)
    assert curve(tmp_path / "image", "val/accuracy")[-1] > 0.2
    assert "truck" in trainer.load(tmp_path / "image").predict(samples.picture("red", 0))[0]["probabilities"]


def test_as_many_other_classes_also_get_a_new_head(trained, tmp_path, capsys):
    data = samples.image_folder(tmp_path / "data", 5)
    (data / "red").rename(data / "amber")
    rows = [[cell.replace("007", "008") for cell in row] for row in samples.table_rows()]
    for name, source in (("image", data), ("tabular", samples.table_file(tmp_path / "a.csv", rows))):
        words = ["train", name, "--data", source, "--init-from", trained(name), "--steps", 1, "--batch-size", 4]
        cli(*words, "--out", tmp_path / name)
        assert "head.weight starts anew" in capsys.readouterr().out
    cli(*words, "--ignore", "site", "--out", tmp_path / "other", code=2)


def test_listed_images_are_found_beside_their_list_and_are_part_of_the_data(tmp_path):
    def first_pixels():
        rows = image.build(ImageConfig(data=f"{tmp_path}/*/list.csv")).train_data
        return [int(rows.row(n)["image"][0, 0].argmax()) for n in range(2)], rows.fingerprint

    for colour in ("green", "red"):
        (tmp_path / colour).mkdir()
        samples.picture(colour, 0).save(tmp_path / colour / "a.png")
        (tmp_path / colour / "list.csv").write_text(f"image,label\na.png,{colour}\n")
    before = first_pixels()
    samples.picture("blue", 0).save(tmp_path / "red" / "a.png")
    after = first_pixels()
    assert (before[0], after[0]) == ([1, 0], [1, 2]) and before[1] != after[1]
