"""What users wrote and stored with release 1 keeps working. Never edit or regenerate these fixtures.

`project` is what its `trainer new` wrote, and `manual` holds the programs of its manual. `stopped/stored` holds runs
that it stopped halfway, and `stopped/finished` what it made of them when it went on itself.
"""

import runpy
import shutil
import tomllib

import pytest
import samples
import torch
from harness import BIN, RELEASE_1, assert_follows, cli, curve, launcher, python, run

import trainer

NEWER_FIGURES = ["val/bits_per_byte"]
STOPPED = tomllib.loads((RELEASE_1 / "stopped" / "commands.toml").read_text())


def command(name):
    return [*STOPPED["commands"][name].split(), *STOPPED["common"].split(), "--out", f"stored/{name}"]


def assert_ends_as_in_release_1(home, name):
    shutil.rmtree(home / "stored" / name / "model" / "other_models", ignore_errors=True)  # it exported none
    # They ran on one kind of CPU. Another rounds differently, which a BatchNorm over two pictures magnifies:
    # on an Intel Xeon, release 1 itself gives a gradient norm that is 0.13% off.
    assert_follows(home / "stored" / name, home / "finished" / name, relative=5e-3, apart_from=NEWER_FIGURES)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(RELEASE_1 / "stopped", tmp_path / "home"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED["commands"])
def test_a_stopped_run_goes_on_with_the_same_examples(name, home, capsys):
    python(*command(name))
    assert "resumed from step" in capsys.readouterr().out
    assert_ends_as_in_release_1(home, name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy"), [("own-loop", "fsdp"), ("own-loop-ddp", "ddp")])
def test_a_stopped_run_of_an_edited_loop_goes_on_in_two_processes(name, strategy, home):
    run(*launcher(strategy), *command(name))
    assert_ends_as_in_release_1(home, name)


@pytest.mark.parametrize(
    ("name", "given"),
    [("lm", "the"), ("image", "data/pictures/red/0.png"), ("tabular", "data/table.csv"), ("finetune", "1 plus 1?")],
)
def test_a_stopped_run_predicts_evaluates_and_exports(name, given, home):
    trained = trainer.load(home / "stored" / name)
    assert trained.step == 5 and trained.evaluate()["count"] == curve(home / "stored" / name, "val/count")[-1]
    assert trainer.load(trained.export(home / "exported")).predict(given) == trained.predict(given)


@pytest.mark.parametrize("script", ["readme.py", "own_flags.py"])
@pytest.mark.parametrize("words", ["--steps 50 --lr 0.01", "--check"])
def test_the_manuals_scripts_run(script, words, home):
    python(RELEASE_1 / "manual" / script, *words.split())
    assert (home / "runs" / "train" / "model").exists() == ("--steps" in words)


def test_the_manuals_python_runs(home):
    runpy.run_path(RELEASE_1 / "manual" / "from_python.py")
    table = samples.table_file(home / "penguins.csv")
    cli("train", "tabular", "--data", table, "--label", "kind", "--steps", 5, "--ema", 0)
    runpy.run_path(RELEASE_1 / "manual" / "after_training.py")
    read_tensors = runpy.run_path(RELEASE_1 / "manual" / "read_tensors.py")["read_tensors"]
    tensors = read_tensors(home / "runs" / "tabular" / "checkpoints" / "step-00000005")
    assert torch.equal(tensors["model/head.weight"], trainer.load(home / "exported").weights["head.weight"])


@pytest.mark.slow
def test_its_new_project_passes_its_tests_and_trains_under_fsdp(tmp_path):
    project = shutil.copytree(RELEASE_1 / "project", tmp_path / "project")
    assert "2 passed" in run(BIN / "pytest", "-p", "no:cacheprovider", cwd=project)
    words = ["train.py", "--steps", 20, "--micro-batch-size", 16, "--out"]
    run(BIN / "accelerate", "launch", *words, "one", cwd=project)
    run(*launcher(project / "accelerate_configs" / "fsdp.yaml"), *words, "two", cwd=project)
    assert_follows(project / "two", project / "one")
