"""Three scripts as people write them, each in its plain form and with `trainer.Checkpoints`."""

import ast
import difflib
import json
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, checkpoints, launcher, run
from own_scripts import run_script
from PIL import Image
from safetensors.torch import load_file
from samples import tiny_tokenizer
from transformers import BertConfig, BertModel, GPT2Config

import trainer
from trainer.cli.inspection import inspect_run

SCRIPTS, RUNNER = Path(__file__).with_name("scripts"), ROOT / "tests" / "support" / "own_scripts.py"
NAMES = ["text", "images", "stream"]
WORDS = [f"w{number}" for number in range(40)]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("inputs"), random.Random(0)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(3, 12)))

    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    BertModel(BertConfig(intermediate_size=16, **sizes)).save_pretrained(folder / "bert")
    GPT2Config(n_positions=16, bos_token_id=0, eos_token_id=0, **sizes).save_pretrained(folder / "gpt")
    for name in ("bert", "gpt"):
        tokenizer.save_pretrained(folder / name)
    rows = (json.dumps({"text": text(), "label": int(number % 5 == 0)}) + "\n" for number in range(86))
    (folder / "rows.jsonl").write_text("".join(rows))
    for number in range(4):
        (folder / f"{number}.txt").write_text("".join(text() + "\n" for _ in range(300)))
    for number in range(86):
        (own := folder / "pictures" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.RandomState(number).randint(256, size=(8, 8, 3), dtype=np.uint8)).save(
            own / f"{number}.png"
        )
    return {
        "text": ["--model", folder / "bert", "--data", folder / "rows.jsonl", "--batch-size", 4, "--every", 5],
        "images": ["--data", folder / "pictures", "--batch-size", 4, "--width", 4, "--every", 5],
        "stream": ["--model", folder / "gpt", "--data", folder / "*.txt", "--context", 8, "--steps", 32, "--every", 5],
    }


def assert_same(one, other):
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (one, other)), rtol=0, atol=0)


def statements(name):
    return ast.unparse(ast.parse((SCRIPTS / f"{name}.py").read_text())).splitlines()


@pytest.mark.parametrize("name", NAMES)
def test_at_most_five_lines_change(name):
    changed = [line for line in difflib.ndiff(statements(f"{name}_plain"), statements(name)) if line[0] == "+"]
    assert 3 <= len(changed) <= 5


def test_the_readme_shows_the_first_one():
    shown = (ROOT / "README.md").read_text().split("```diff\n")[1].split("```")[0].splitlines()
    for sign, name in (("-", "text_plain"), ("+", "text")):
        lines = {line.strip() for line in (SCRIPTS / f"{name}.py").read_text().splitlines()}
        assert {line[1:].strip() for line in shown if line[:1] in (sign, " ")} <= lines | {"..."}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_after_a_kill_it_ends_with_the_bits_of_the_plain_script(name, flags, tmp_path, capsys):
    plain, out, is_fp16 = tmp_path / "plain", tmp_path / "out", name == "text"
    run_script(SCRIPTS / f"{name}_plain.py", *flags[name], "--out", plain, is_fp16=is_fp16)
    command = [SCRIPTS / f"{name}.py", *flags[name], "--out", out]
    run(sys.executable, RUNNER, "SIGKILL:28", *["fp16"] * is_fp16, *command, code=-signal.SIGKILL)
    assert checkpoints(out) == [20, 25] and inspect_run(out)["state"] == "interrupted"
    run_script(*command, is_fp16=is_fp16)
    assert "resumed from step 25" in capsys.readouterr().out
    assert_same(out, plain)
    if name != "stream":  # which leaves its loop between two checkpoints
        assert inspect_run(out)["state"] == "finished"
        torch.testing.assert_close(trainer.load(out).weights, load_file(out / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.slow
def test_sigterm_to_the_whole_group_saves_and_exits_with_75(flags, tmp_path):
    command = [SCRIPTS / "images.py", *flags["images"], "--epochs", 1, "--out"]
    output = run(sys.executable, RUNNER, "SIGTERM:7", *command, tmp_path / "out", code=75)
    assert "stopped at step 7 by SIGTERM" in output and "Traceback" not in output
    assert inspect_run(tmp_path / "out")["state"] == "stopped" and checkpoints(tmp_path / "out") == [5, 7]
    run_script(*command, tmp_path / "out")
    run_script(*command, tmp_path / "whole")
    assert_same(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "processes"), [("ddp", 3), ("fsdp", 2), ("deepspeed_zero3", 2), ("deepspeed_zero2", 2)]
)
def test_any_launch_resumes_bit_for_bit_and_another_process_count_goes_on(config, processes, flags, tmp_path, capsys):
    jobs = [word for name in NAMES for word in ("and", SCRIPTS / f"{name}.py", tmp_path / name, *flags[name])]
    output = run(*launcher(config, "--num_processes", processes), RUNNER, "twice", *jobs[1:])
    assert output.count("resumed from step") == 3
    for name in NAMES:
        ends = (tmp_path / name / part for part in ("whole", "resumed"))
        torch.testing.assert_close(*(trainer.load(folder).weights for folder in ends), rtol=0, atol=0)
    assert_same(tmp_path / "images" / "whole", tmp_path / "images" / "resumed")

    run_script(SCRIPTS / "stream.py", *flags["stream"], "--out", tmp_path / "stream" / "whole")
    assert f"the checkpoint is of {processes} process(es) and this launch has 1" in (said := capsys.readouterr().out)
    assert "the data goes on from the same place" in said


@pytest.mark.slow
def test_a_signal_to_one_process_stops_all_at_one_step(flags, tmp_path, capsys):
    command = [SCRIPTS / "images.py", *flags["images"], "--out", tmp_path]
    output = run(*launcher("ddp", "--num_processes", 2), RUNNER, "SIGTERM:7", *command, code=None)
    assert "stopped at step 7 by SIGTERM" in output and checkpoints(tmp_path) == [5, 7]
    run_script(*command)
    assert "after 0 epoch(s) and 7 batch(es)" in (said := capsys.readouterr().out) and "in another order" in said
    assert checkpoints(tmp_path)[-1] == 7 + (22 - 14) + 2 * 22
