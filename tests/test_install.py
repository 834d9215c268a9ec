"""The package as a user gets it, outside the checkout. The venv borrows the dependencies, to spare their download."""

import subprocess
import sys
import sysconfig
import zipfile

import pytest
from harness import ROOT, run

import trainer


@pytest.mark.slow
def test_the_wheel_works_in_a_new_venv(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "trainer/py.typed" in zipfile.ZipFile(wheel).namelist()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/trainer"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert str(packages) in run(python, "-c", "import trainer; print(trainer.__file__)", cwd=tmp_path)
    assert trainer.__version__ in run(command, "--version", cwd=tmp_path)
    words = ["train", "lm", "--layers", 1, "--width", 16, "--steps", 2, "--val-rows", 4]
    assert "the model of step 2" in run(command, *words, cwd=tmp_path)
    launch = [python, "-m", "accelerate.commands.launch", "-m", "trainer"]
    assert "resumed from step 2" in run(*launch, *words, "--steps", 3, "--allow-change", cwd=tmp_path)
    run(command, "new", "project", cwd=tmp_path)
    assert (tmp_path / "project" / "accelerate_configs" / "fsdp.yaml").exists()
