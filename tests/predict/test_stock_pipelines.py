"""Exports in `transformers.pipeline`, from raw input, with no code of ours."""

import json
import os
import shutil
from pathlib import Path

import finetunes
import numpy as np
import pytest
import samples
import torch
import transformers
from families import loaded_as_its_card_says
from harness import cli
from PIL import Image

import trainer
from trainer.recipes.image.positions import for_size

pytestmark = pytest.mark.slow
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 64}
VIT |= {"patch_size": 16}
BACKBONES = {
    "vit": (VIT, "ViT", {"size": {"height": 64, "width": 64}}),
    "deit": (VIT, "DeiT", {"size": {"height": 72, "width": 72}, "crop_size": {"height": 64, "width": 64}}),
    "beit": (VIT | {"use_relative_position_bias": True}, "Beit", {"size": {"height": 64, "width": 64}}),
    "dinov2": (VIT, "Bit", {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}),
    "convnext": (
        {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
        "ConvNext",
        {"size": {"shortest_edge": 64}},
    ),
    "swin": ({"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4, "image_size": 64}, "ViT", {}),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = finetunes.fill(tmp_path_factory.mktemp("pipelines"))
    samples.image_folder(folder / "pictures", 4)
    samples.text_file(folder / "text.txt")
    return folder


@pytest.fixture
def exported(home, tmp_path, monkeypatch):
    def export(command, *flags):
        monkeypatch.chdir(home)
        cli("train", *command.split(), "--steps", 4, "--batch-size", 4, "--lr", 1e-2, "--out", tmp_path / "run")
        monkeypatch.setattr(os, "symlink", None)  # as on Windows without that right
        cli("export", tmp_path / "run", tmp_path / "export", *flags)
        monkeypatch.chdir(tmp_path)
        return trainer.load(tmp_path / "run"), str(tmp_path / "export")

    return export


def pipeline(task, export, **options):
    """Given an adapter's folder, it would take the tokenizer and the labels from the base model."""
    if not Path(export, "adapter_config.json").exists():
        return transformers.pipeline(task, export, **options)
    return transformers.pipeline(task, loaded_as_its_card_says(Path(export)), tokenizer=export, **options)


@pytest.mark.parametrize("kind", BACKBONES)
def test_an_image_model_at_another_size(kind, exported, tmp_path):
    settings, processor, sizes = BACKBONES[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, architectures=[], **settings)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(tmp_path / "base")
    processor = {"image_processor_type": f"{processor}ImageProcessor", **sizes}
    (tmp_path / "base/preprocessor_config.json").write_text(json.dumps(processor))
    trained, export = exported(f"image --data pictures --model {tmp_path / 'base'} --size 32")
    stock = transformers.pipeline("image-classification", export)
    for number, shape in enumerate([(50, 83, 3), (97, 41, 3), (20, 20)]):
        Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8)).save(path := f"{number}.png")
        found = {row["label"]: row["score"] for row in stock(path)}
        assert found == pytest.approx(trained.predict(path)[0]["probabilities"], abs=1e-3)


def test_positions_that_are_resized_once_give_what_resizing_in_each_pass_gives():
    model, images = (
        transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)).eval(),
        torch.randn(2, 3, 32, 32),
    )
    expected = model(images, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(for_size(model, 32)(images).logits, expected)


@pytest.mark.parametrize("flags", ["", "--merge"])
@pytest.mark.parametrize("model", ["bert", "llama"])
def test_a_text_classifier(model, flags, exported, capsys):
    trained, export = exported(f"finetune {finetunes.CLASSIFY} --model {model} --context 16", *flags.split())
    stock = pipeline("text-classification", export, top_k=None, truncation=True)
    for text in ("loop in order", "seed " + "the loop resumes " * 9):
        found = {row["label"]: row["score"] for row in stock([text])[0]}
        assert found == pytest.approx(trained.predict(text)[0]["probabilities"], abs=1e-4)
    assert "1 of 1 input(s) are cut to 16 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--merge"])
def test_a_chat_model_that_had_no_template(flags, exported):
    trained, export = exported("finetune --data sums.jsonl --model gpt2", *flags.split())
    stock = pipeline("text-generation", export, max_new_tokens=5, do_sample=False)
    found = stock([{"role": "user", "content": "1 plus 1?"}])[0]["generated_text"][-1]["content"]
    assert found == trained.predict("1 plus 1?", max_tokens=5, temperature=0)[0]["output"]


@pytest.mark.parametrize(
    ("command", "flags", "holders"),
    [
        ("finetune --data sums.jsonl --model {}", "", {"adapter_config.json"}),
        ("finetune --data sums.jsonl --model {}", "--merge", set()),
        ("finetune --data pairs.jsonl --objective dpo --method full --model {}", "", set()),
        ("lm --data text.txt --layers 1 --width 16 --context 8 --tokenizer {}", "--format transformers", set()),
    ],
)
def test_an_export_has_a_path_only_where_peft_needs_it(command, flags, holders, exported, home, tmp_path, capsys):
    base = shutil.copytree(home / "llama", tmp_path / "base")
    trained, export = exported(command.format(base), *flags.split())
    files = (path for path in (tmp_path / "export").rglob("*") if path.is_file())
    assert {path.name for path in files if str(tmp_path).encode() in path.read_bytes()} == holders
    assert (f"holds the path {base}" in capsys.readouterr().out) == bool(holders)
    expected = trained.predict("the loop resumes", max_tokens=3)
    assert ("the prompt is cut to the last 8" in capsys.readouterr().out) == command.startswith("lm")
    if not holders:
        shutil.rmtree(base)
    assert trainer.load(export).predict("the loop resumes", max_tokens=3) == expected
    data = home / ("text.txt" if command.startswith("lm") else "sums.jsonl")
    cli("train", command.split()[0], "--data", data, "--init-from", export, "--steps", 1, "--out", "further")


def test_labels_that_differ_by_a_full_stop_are_named_and_a_test_files_are_matched(home, tmp_path, capsys):
    rows = [{"text": f"loop {n}", "label": ("positive", "negative", "negative.")[n % 3]} for n in range(30)]
    files = (
        samples.jsonl_file(tmp_path / "a.jsonl", rows),
        samples.jsonl_file(tmp_path / "b.jsonl", [rows[0] | {"label": "Positive."}]),
    )
    words = ["--objective", "classify", "--model", home / "bert", "--data", files[0], "--val-data", files[1]]
    cli("train", "finetune", *words, "--steps", 1, "--out", tmp_path / "run")
    assert "'negative' and 'negative.' are kept apart" in capsys.readouterr().err
