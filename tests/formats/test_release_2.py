"""What users wrote and stored with release 2 keeps working. Never edit or regenerate these fixtures.

`manual` and `examples` hold those of its programs that release 1 did not have. `stopped/stored` holds runs that it
stopped halfway, and `stopped/finished` what it made of them when it went on itself.
"""

import io
import runpy
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest
from harness import (
    RELEASE_1,
    RELEASE_2,
    ROOT,
    assert_follows,
    assert_identical,
    checkpoints,
    curve,
    in_turn,
    launcher,
    python,
    run,
)

import trainer

COMMIT = "31cdcde0cb1b07f5c7a02cde4b9495973a522150"
NEWER_FIGURES = ["val/bits_per_byte"]
STOPPED = tomllib.loads((RELEASE_2 / "stopped" / "commands.toml").read_text())


def command(name):
    return [*STOPPED["commands"][name].split(), *STOPPED["common"].split(), "--out", f"stored/{name}"]


def stopped_runs(folder):
    shutil.copytree(RELEASE_2 / "stopped", folder)
    shutil.copytree(RELEASE_1 / "stopped" / "data", folder / "data")
    shutil.copy(RELEASE_1 / "stopped" / "own.py", folder)
    return folder


def assert_ends_as_in_release_2(home, name):
    """To rounding, since the fixtures are from one kind of CPU."""
    shutil.rmtree(home / "stored" / name / "model" / "other_models", ignore_errors=True)
    assert_follows(home / "stored" / name, home / "finished" / name, relative=5e-3, apart_from=NEWER_FIGURES)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := stopped_runs(tmp_path / "home"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED["commands"])
def test_a_stopped_run_goes_on(name, home, capsys):
    python(*command(name))
    assert f"resumed from step {6 if name == 'own-evaluation-owed' else 5}" in capsys.readouterr().out
    assert_ends_as_in_release_2(home, name)


@pytest.mark.slow
def test_it_goes_on_with_the_bits_that_release_2_gives_on_this_machine(home, tmp_path):
    archive = subprocess.run(["git", "archive", COMMIT, "trainer"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    theirs = stopped_runs(tmp_path / "theirs")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(theirs / "source", filter="data")
    run(sys.executable, *in_turn(map(command, STOPPED["commands"])), cwd=theirs, env={"PYTHONPATH": "source"})
    assert (theirs / "source" / "trainer" / "__pycache__").exists()
    for name in STOPPED["commands"]:
        python(*command(name))
        assert_identical(home / "stored" / name, theirs / "stored" / name, apart_from=NEWER_FIGURES)


@pytest.mark.slow
def test_a_stopped_run_of_an_edited_loop_goes_on_in_two_processes(home):
    run(*launcher("ddp"), *command("own-loop-ddp"))
    assert_ends_as_in_release_2(home, "own-loop-ddp")


@pytest.mark.parametrize(
    ("name", "given"),
    [("lm", "the"), ("image", "data/pictures/red/0.png"), ("tabular", "data/table.csv"), ("finetune", "1 plus 1?")],
)
def test_a_stopped_run_predicts_evaluates_and_exports(name, given, home):
    trained = trainer.load(home / "stored" / name)
    assert trained.step == 5 and trained.evaluate()["count"] == curve(home / "stored" / name, "val/count")[-1]
    assert trainer.load(trained.export(home / "exported")).predict(given) == trained.predict(given)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["contrastive", "gan", "unfreezing"])
def test_the_examples_with_a_loop_of_their_own_resume_exactly(name, home, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    words = [RELEASE_2 / "examples" / f"{name}.py", "--steps", 6, "--batch-size", 8, "--log-every", 1]
    words += ["--eval-every", 2, "--save-every", 3, "--keep", 9]
    python(*words, "--out", "whole")
    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("model", "step-*[4-6]"))
    assert checkpoints("resumed")[-1] == 3
    python(*words, "--out", "resumed")
    assert_identical("resumed", "whole")


def test_the_manuals_programs_run(home):
    runpy.run_path(RELEASE_2 / "manual" / "from_python.py")
    python(RELEASE_2 / "manual" / "tutorial.py", "--steps", 20, "--out", "tutorial")
    assert curve("tutorial", "val/accuracy")[-1] > 0.2


@pytest.mark.slow
def test_the_manuals_way_to_onnx_runs(home):
    python(RELEASE_1 / "manual" / "readme.py", "--steps", 2)
    runpy.run_path(RELEASE_2 / "manual" / "to_onnx.py")
    assert (home / "model.onnx").exists()
