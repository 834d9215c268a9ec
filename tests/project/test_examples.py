"""Each program in examples/ is killed and resumed, as a user would run it."""

import ast
import sys

import pytest
import torch
from example_runs import EXAMPLES, commands, write_inputs
from harness import ROOT, assert_follows, assert_identical, curve, launcher, run, weights

import trainer

# Runs the examples named on its command line in turn. It dies when the log is opened for the KILL_AT-th time.
RUNNER = """
import itertools, os, runpy, signal, sys
opened, kill_at = itertools.count(1), int(os.environ.get("KILL_AT", 0))
def count(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/metrics.jsonl") and arguments[1] == "a":
        if next(opened) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
for is_separator, words in itertools.groupby(sys.argv[1:], lambda word: word == "THEN"):
    if not is_separator:
        sys.argv = list(words)
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as ended:
            assert ended.code == 0
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "runner.py").write_text(RUNNER)
    write_inputs(EXAMPLES, folder)
    run(sys.executable, "runner.py", *commands(EXAMPLES, "reference"), cwd=folder)
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_uses_public_names_only_and_the_manual_links_it(name):
    nodes = list(ast.walk(ast.parse(EXAMPLES[name].read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {node.attr for node in attributes if getattr(node.value, "id", "") == "trainer"} <= set(trainer.__all__)
    assert not any(node.attr.startswith("_") and node.attr != "__init__" for node in attributes)
    assert not any("trainer" in node.module for node in nodes if isinstance(node, ast.ImportFrom))
    assert any(f"(../examples/{name}.py)" in page.read_text() for page in (ROOT / "docs").glob("*.md"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_kill_resumes_bit_for_bit(name, home):
    words = list(commands([name], "killed", "--no-background-save"))
    run(sys.executable, "runner.py", *words, cwd=home, env={"KILL_AT": "10"}, code=-9)
    assert "resumed from step 6" in run(sys.executable, *words[:-1], cwd=home)
    assert_identical(home / "killed" / name, home / "reference" / name)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_launch_does_not_change_their_losses(strategy, home):
    run(*launcher(strategy), "runner.py", *commands(EXAMPLES, strategy), cwd=home)
    for name in EXAMPLES.keys() - {"unfreezing"}:  # its rate is set high enough to stall, and so blows rounding up
        assert_follows(home / strategy / name, home / "reference" / name)


@pytest.mark.slow
def test_they_do_what_they_show(home):
    from diffusers import DDPMScheduler, UNet2DModel
    from transformers import AutoModelForSeq2SeqLM, pipeline

    reference = home / "reference"
    assert (
        min(curve(reference / "unfreezing", "train/lr")) < 0.5
        and len(curve(reference / "classifier", "val/noisy/auc")) == 4
    )
    assert curve(reference / "distillation", "val/teacher_accuracy")[-1] > 0.9
    stock = AutoModelForSeq2SeqLM.from_pretrained(reference / "t5" / "model")
    assert stock.shared.weight.equal(weights(reference / "t5")["shared.weight"])
    tagger = pipeline("token-classification", reference / "token_classification" / "model", ignore_labels=[])
    assert {word["entity"] for word in tagger("the loop saves")} <= {"X", "O"}
    listener = pipeline("automatic-speech-recognition", reference / "whisper" / "model")
    assert listener.feature_extractor.chunk_length == 1 and curve(reference / "whisper")[-1] < 5
    drawer = UNet2DModel.from_pretrained(folder := reference / "diffusion" / "model")
    torch.testing.assert_close(drawer.state_dict(), trainer.load(folder).weights, rtol=0, atol=0)
    assert DDPMScheduler.from_pretrained(folder).config.num_train_timesteps == 1000
    assert curve(reference / "contrastive")[0] > 1.5, "more than chance among the 4 examples of a micro-batch"
