"""Exports give the trainer's predictions without the trainer, and their cards' lines run."""

import json
import re
import shutil
import sys

import finetunes
import numpy as np
import pytest
import samples
import torch
from harness import ROOT, cli, run
from PIL import Image
from safetensors.torch import load_file

import trainer
from trainer.predict.sampling import Sampling
from trainer.recipes.lm import gpt_neox

LM = "lm --data text.txt --layers 2 --width 32 --context 48"
TUNED = {name: f"finetune {flags} --lr 1e-2" for name, flags in finetunes.COMMANDS.items()}
COMMANDS = TUNED | {
    "tied-head": f"{TUNED['sft']} --lora-targets lm_head",
    "gpt": LM,
    "gpt-bytes": f"{LM} --tokenizer byte --lines",
    "gpt-tokens": f"{LM} --tokenizer bert",
    "lstm": f"{LM} --arch lstm",
    "image": "image --data pictures --width 8",
    "vit": "image --data pictures --model vit --size 48 --lr 1e-2",
    "table": "tabular --data table.csv --label kind --lr 1e-2",
    "regression": "tabular --data odd.csv --label y --missing=-999 --lr 1e-2",
    "numbers": "tabular --data odd.csv --label y --ignore value",
    "categories": "tabular --data odd.csv --label y --ignore linear",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = finetunes.fill(tmp_path_factory.mktemp("export"))
    samples.text_file(folder / "text.txt")
    samples.image_folder(folder / "pictures")
    samples.tiny_image_model(folder / "vit", "ViT")
    samples.table_file(folder / "table.csv")
    streets = ["Straße", "McDonald", "3", ""]
    rows = [[str(-999 if n % 9 == 0 else 1.7e9 + n % 7), streets[n % 4], str(n % 7 + n % 4 / 2)] for n in range(60)]
    samples.table_file(folder / "odd.csv", [["linear", "value", "y"], *rows])
    return folder


@pytest.fixture
def trained(home, monkeypatch):
    monkeypatch.chdir(home)

    def once(name):
        if not (home / "runs" / name).exists():
            cli("train", *COMMANDS[name].split(), "--steps", 8, "--batch-size", 8, "--out", f"runs/{name}")
        return home / "runs" / name

    return once


def lines_of(folder):
    return re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def use(folder, monkeypatch):
    """Runs the card's lines, and returns their variables."""
    samples.picture("red", 1, (70, 50)).save(folder / "photo.jpg")
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        assert "trainer" not in lines_of(folder)
        exec(lines_of(folder).replace("max_new_tokens=200", "max_new_tokens=6"), names := {})
    return names


def probabilities(rows):
    return np.array([list(row["probabilities"].values()) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt", ""),
        ("gpt-bytes", ""),
        ("gpt-tokens", ""),
        ("sft", ""),
        ("sft", "--merge"),
        ("sft-full", ""),
        ("tied-head", "--merge"),
        ("qlora", "--merge"),
    ],
)
def test_stock_transformers_generates_what_the_trainer_does(name, flags, trained, tmp_path, monkeypatch):
    cli("export", trained(name), tmp_path, "--format", "transformers", *flags.split())
    assert '"auto_map"' not in "".join(path.read_text() for path in tmp_path.glob("*.json"))
    names = use(tmp_path, monkeypatch)
    prompt, output = names["inputs"]["input_ids"][0].tolist(), names["output"][0].tolist()
    for source in (trained(name), tmp_path):
        predictor = trainer.load(source)._predictor
        (answer,) = predictor.answers([prompt], Sampling(len(output) - len(prompt), 0))
        assert prompt + answer.tokens == output[: -1 if answer.has_stopped else None]


@pytest.mark.parametrize("name", ["qlora", "qlora-gpt2"])
def test_stock_bitsandbytes_rounds_as_the_run_did(name, trained, tmp_path, capsys):
    cli("export", trained(name), tmp_path)
    assert float(re.search(r"with peft.* at most (.*)", capsys.readouterr().out)[1]) < 1e-4
    assert "quantization_config=BitsAndBytesConfig(load_in_4bit=True" in lines_of(tmp_path)


def test_the_gpt_comes_back_from_its_stock_form_unchanged(trained, tmp_path):
    cli("export", trained("gpt-bytes"), tmp_path / "stock", "--format", "transformers")
    cli("export", tmp_path / "stock", tmp_path / "plain")
    torch.testing.assert_close(
        load_file(tmp_path / "plain/model.safetensors"), trainer.load(trained("gpt-bytes")).weights, rtol=0, atol=0
    )
    from transformers import AutoTokenizer

    text = "naïve 🙂\t<|endoftext|>"
    assert AutoTokenizer.from_pretrained(tmp_path / "stock")(text)["input_ids"] == [256, *text.encode()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("image", "--format onnx"),
        ("vit", "--format onnx --dtype bf16"),
        ("vit", "--dtype bf16"),
        ("bert", "--format onnx"),
        ("causal", "--format onnx"),
        ("bert", ""),
        ("causal", "--merge"),
        ("roberta-full", "--dtype bf16"),
        ("causal-bf16", ""),
        ("qlora-gpt2", "--merge"),
    ],
)
def test_the_cards_lines_classify_as_the_trainer_does(name, flags, trained, tmp_path, monkeypatch):
    cli("export", trained(name), tmp_path, *flags.split())
    names = use(tmp_path, monkeypatch)
    given = {"bert": ["A text", "and its pair"], "causal": ["A text", "and its pair"]}.get(name, "A text")
    given = Image.open(tmp_path / "photo.jpg") if name in ("image", "vit") else given
    if "onnx" in flags:
        found = names["probabilities"]
    else:
        options = {"interpolate_pos_encoding": True} if name == "vit" else {}
        found = names["model"](**names["inputs"], **options).logits[0].float().softmax(0).detach()
    expected, is_rounded = (
        probabilities(trainer.load(trained(name)).predict(given))[0],
        re.search("bf16", name + flags),
    )
    np.testing.assert_allclose(found, expected, atol=0.03 if is_rounded else 1e-5)
    np.testing.assert_allclose(
        probabilities(trainer.load(tmp_path).predict(given))[0], expected, atol=0.03 if is_rounded else 1e-5
    )
    if name == "image":
        (pixels,) = names["session"].get_inputs()
        assert (pixels.type, pixels.shape) == ("tensor(uint8)", ["batch", 16, 16, 3])
        assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["regression", "numbers", "categories"])
def test_a_table_model_takes_raw_columns(name, trained, tmp_path, monkeypatch):
    cli("export", trained(name), tmp_path, "--format", "onnx")
    session = use(tmp_path, monkeypatch)["session"]
    numbers = [1.7e9 + 1, 1.7e9 + 2, np.nan, -999, 1.7e9, 1.7e9, 1.7e9]
    texts = ["Straße", "STRASSE", " mcDonald", "3.0", "", "McDonald.", "new"]
    feed = {"linear": np.array(numbers), "value:input": np.array(texts)}
    values, *unseen = session.run(None, {given.name: feed[given.name] for given in session.get_inputs()})
    rows = trainer.load(trained(name)).predict(
        *({"linear": n, "value": t} for n, t in zip(numbers, texts, strict=True))
    )
    np.testing.assert_allclose(values, [row["value"] for row in rows], atol=1e-5)
    assert [counts.tolist() for counts in unseen] == ([] if name == "numbers" else [[0] * 6 + [1]])


@pytest.mark.slow
def test_an_onnx_file_needs_neither_torch_nor_the_trainer(trained, tmp_path):
    cli("export", trained("table"), tmp_path, "--format", "onnx")
    script = f"import sys\nsys.modules.update(torch=None, trainer=None)\n{lines_of(tmp_path)}"
    assert re.search("Müller|007|Zoë", run(sys.executable, "-c", script, cwd=tmp_path))


def test_merging_into_a_bf16_base_keeps_small_changes(trained, tmp_path):
    flags = ["--base-dtype", "bf16", "--lr", 1e-5, "--steps", 2, "--batch-size", 4, "--out", tmp_path / "run"]
    cli("train", *COMMANDS["sft"].split(), *flags)
    cli("export", tmp_path / "run", tmp_path / "merged", "--merge")
    name, adapter = "model.layers.0.mlp.up_proj", load_file(tmp_path / "run" / "model" / "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    base = load_file("llama/model.safetensors")[f"{name}.weight"].bfloat16().float()
    change = load_file(tmp_path / "merged" / "model.safetensors")[f"{name}.weight"] - base
    assert (change - 2 * up @ down).norm() < 0.01 * change.norm()
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize(("name", "flags"), [("sft", "--merge"), ("gpt", "--format transformers"), ("lstm", "")])
def test_bf16_halves_the_weights(name, flags, trained, tmp_path):
    cli("export", trained(name), tmp_path, "--dtype", "bf16", *flags.split())
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    assert not flags or json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert trainer.load(tmp_path).predict("the", max_tokens=2)
    cli("export", tmp_path, tmp_path / "again", *(["--format", "transformers"] if flags else []))
    data = ["--data", "sums.jsonl" if name == "sft" else "text.txt"]
    cli("train", COMMANDS[name].split()[0], *data, "--init-from", tmp_path, "--steps", 1, "--out", tmp_path / "run")


def test_an_export_that_predicts_otherwise_is_not_written(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpt_neox, "_reordered", lambda qkv, *_, **__: qkv)
    cli("export", trained("gpt"), tmp_path / "a", "--format", "transformers", code=1)
    assert "failed its check" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "format", "remedy"),
    [
        ("sft", "onnx", "--format transformers"),
        ("table", "transformers", "--format onnx"),
        ("lstm", "transformers", "Drop"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(name, format, remedy, trained, tmp_path, capsys):
    cli("export", trained(name), tmp_path, "--format", format, code=2)
    assert remedy in capsys.readouterr().err


def test_the_card_has_the_runs_facts_and_none_of_its_secrets(trained, tmp_path):
    run = shutil.copytree(trained("table"), tmp_path / "run")
    record = json.loads((run / "config.json").read_text())
    record["settings"] |= {
        "data": "https://ann:secret@127.0.0.1/a.csv?key=secret",
        "val_data": "/home/secret/<b>|`.csv",
    }
    (run / "config.json").write_text(json.dumps(record))
    cli("export", run, tmp_path / "first", "--checkpoint", "last")
    cli("export", tmp_path / "first", tmp_path / "second")
    for name in ("first", "second"):
        card = (tmp_path / name / "README.md").read_text()
        assert (
            f"`{trainer.load(trained('table')).evaluate()['accuracy']:.6g}`" in card and "| `--lr` | `0.01` |" in card
        )
        assert "https://127.0.0.1/a.csv" in card and "`` <b>\\|`.csv ``" in card
        assert "secret" not in card + (tmp_path / name / "training.json").read_text()


def test_an_adapter_is_exported_also_without_its_base_model(trained, tmp_path, capsys):
    base = shutil.copytree("llama", tmp_path / "base")
    cli("train", "finetune", "--data", "sums.jsonl", "--model", base, "--steps", 1, "--out", tmp_path / "run")
    shutil.rmtree(base)
    cli("export", tmp_path / "run", tmp_path / "adapter")
    assert "without a trial" in capsys.readouterr().err and (tmp_path / "adapter/adapter_model.safetensors").exists()
