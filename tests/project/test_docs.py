"""The manual's examples run, and its commands, flags and links exist."""

import os
import re
import shlex
import sys
from dataclasses import fields

import openai
import pytest
import samples
import torch
import toy
from harness import ROOT, cli, free_port, run, started, wait_until
from manual import PAGES, blocks, documented_reader

import trainer
from trainer.catalog import recipe_configs
from trainer.checkpoint.reader import Checkpoint
from trainer.cli import commands
from trainer.cli.arguments import Mode, parse
from trainer.config import flag


def test_the_readme_shows_the_loop_as_it_is_and_a_task_in_under_20_lines():
    _, task, loop = blocks("README.md", "python")
    source = (ROOT / "trainer" / "loop.py").read_text()
    assert loop == source[source.index("def train(") :] and len(task.splitlines()) < 20


@pytest.mark.parametrize("page", ["README.md", "own-model.md"])
@pytest.mark.parametrize("words", ["--steps 50 --lr 0.01", "--check"])
def test_the_example_scripts_run(page, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
    with pytest.raises(SystemExit) as ended:
        exec(blocks(page, "python")[page == "README.md"], {"__name__": "__main__"})
    assert ended.value.code == 0 and (tmp_path / "runs/train/model").exists() == ("--steps" in words)


def test_the_readmes_hugging_face_model_trains_and_opens_in_a_pipeline(tmp_path, monkeypatch):
    from transformers import pipeline

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    samples.tiny_encoder(tmp_path / "distilbert" / "distilbert-base-uncased")
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(samples.sentences(40))]
    samples.jsonl_file(tmp_path / "reviews.jsonl", rows)
    with pytest.raises(SystemExit) as ended:
        exec(blocks("README.md", "python")[0], {"__name__": "__main__"})
    assert ended.value.code == 0 and pipeline("text-classification", "runs/train/model")("the loop")[0]["score"] >= 0.5


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("own-model.md", "python")[1], {})
    cli("train", "tabular", "--data", samples.table_file(tmp_path / "penguins.csv"), "--label", "kind", "--steps", 5)
    exec(blocks("recipes.md", "python")[0], {})
    assert (tmp_path / "exported" / "model.safetensors").exists()


def test_the_way_from_your_own_model_to_onnx_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("README.md", "python")[1], names := {"__name__": "train"})
    trainer.train(names["build"], trainer.Config(steps=2))
    exec(blocks("export.md", "python")[0], {})
    assert (tmp_path / "model.onnx").exists()


def test_the_model_with_its_head_in_chunks_trains(tmp_path):
    exec(blocks("speed.md", "python")[0], names := {})
    rows = torch.arange(9).repeat(8, 1)
    task = trainer.Task(model=names["Model"](), train_data=rows, val_data=rows, loss=names["loss"])
    assert trainer.train(task, trainer.Config(out=tmp_path, steps=20, lr=0.03, batch_size=4)).metrics["val/loss"] < 1


def test_the_documented_reader_reads_a_checkpoint(tmp_path):
    model = toy.train(toy.ToyConfig(out=tmp_path, steps=2)).model
    tensors = documented_reader()(folder := tmp_path / "checkpoints" / "step-00000002")
    assert tensors.keys() == Checkpoint(folder).shapes.keys()
    assert torch.equal(tensors["model/blocks.1.mix.weight"], model.blocks[1].mix.weight)


@pytest.mark.parametrize("page", PAGES)
def test_commands_flags_and_links_exist(page):
    text = PAGES[page].read_text()
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        if found := re.search(rf"(?:train|train\.py) ({'|'.join(recipe_configs())}) (.*)", line):
            words = found[2].replace("scripts/", f"{ROOT}/scripts/")
            words = re.sub(r"\$(\w+)", lambda name: re.search(f'{name[1]}="(.*)"', text)[1], words)
            if found[1] == "finetune":  # the run that would name the model is not there
                words = words.replace("--init-from", "--model")
            parse(recipe_configs()[found[1]], shlex.split(words, comments=True))
    names = {field.name for kind in (*recipe_configs().values(), Mode) for field in fields(kind)}
    names |= {name for command in commands._COMMANDS.values() for name in command.__annotations__}
    others = {"--json", "--help", "--all", "--quick", "--logdir", "--rounds", "--no-header"}
    others |= {"--no-background-save", "--no-compile", "--no-deterministic"}
    others |= {"--cpu", "--nnodes", "--data-binary", "--signal", "--width", "--faults", "--no-deps"}  # other programs'
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w-])", text)) <= set(map(flag, names)) | others
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (PAGES[page].parent / target).exists(), target


def test_the_reference_is_that_of_the_source_and_leaves_nothing_out(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import reference

    assert (page := reference.page()) == reference.PAGE.read_text(), "run: python scripts/reference.py"
    pinned = (line.split() for line in (ROOT / "tests" / "fixtures" / "public-names.txt").read_text().splitlines())
    assert all((f"`trainer.{name}`" if group == "python" else f"| `{flag(name)}") in page for group, name in pinned)
    assert set(re.findall(r"TRAINER_[A-Z_]+", package_source())) == reference.VARIABLES.keys()
    assert not re.search(r"\|  \| (free|refused|`--allow-change`)|\|  \|$", page, re.MULTILINE), "a meaning is missing"


def package_source():
    source = "".join(path.read_text() for path in (ROOT / "trainer").rglob("*.py"))
    return re.sub(r'"\n\s+f?"', "", source)


def test_the_common_errors_are_in_the_words_of_the_messages():
    cells = re.findall(r"^\| (`.*?`) \|", PAGES["errors.md"].read_text(), re.MULTILINE)
    source, phrases = package_source(), re.findall(r"`(.*?)`", " ".join(cells))
    assert len(phrases) > 10 and [phrase for phrase in phrases if phrase not in source] == []


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    assert 'href="../source/examples/gan.py/"' in (tmp_path / "several-models" / "index.html").read_text()


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    """With fewer steps, and a kill at a step in place of the one by the clock."""
    train, export = blocks("tutorial.md", "python")
    kill = """
import os, sys
def kill(event, arguments):
    if event == "open" and str(arguments[0]).endswith("metrics.jsonl") and os.path.exists("runs/second/.saved"):
        os.kill(os.getpid(), 9)
if os.environ.get("DIES"):
    sys.addaudithook(kill)
"""
    (tmp_path / "train.py").write_text(kill + train.replace("= 3000", "= 150").replace("= 200", "= 20"))
    (tmp_path / "export.py").write_text(export)
    commands = "accelerate config default\n" + "".join(blocks("tutorial.md", "bash"))
    commands = re.sub(r"timeout --signal KILL \d+ (.*)", r"DIES=1 \1 || true", commands)
    commands = commands.replace("--multi_gpu", f"--multi_gpu --main_process_port {free_port()}")
    output = run("bash", "-ec", commands, cwd=tmp_path, env={"HF_HOME": os.fspath(tmp_path / "home")})
    assert all(words in output for words in ("interrupted", "resumed from step", "identical", "× 2 processes"))
    assert re.search(r"\[0 1 \d 3 4\]", output), "after so few steps it may still miss the 2"


@pytest.mark.slow
def test_the_way_from_tokens_to_a_served_chat_runs(tmp_path):
    """With a tenth of the steps."""
    (tmp_path / "prepare.py").write_text(blocks("project-pipeline.md", "python")[0])
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    commands, _, served = "".join(blocks("project-pipeline.md", "bash")).partition("trainer serve ")
    commands = re.sub(r"(--(?:steps|cooldown|val-rows) \d+)0", r"\1", commands).replace("--tokens 1M", "--tokens 100k")
    output = run("bash", "-ec", commands.replace("--exact-match", "--exact-match --max-tokens 4"), cwd=tmp_path)
    assert "exact_match" in output and "dropped" not in output
    port, log = free_port(), tmp_path / "serve.log"
    with started(sys.executable, "-m", "trainer", "serve", tmp_path / served.strip(), "--port", port, log=log):
        wait_until(lambda: "serving" in log.read_text())
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        answer = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "7"}], max_tokens=4)
    assert answer.usage.completion_tokens > 0
