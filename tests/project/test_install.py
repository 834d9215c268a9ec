"""The package as a user gets it, outside the checkout, with only the libraries that it asks for.

The venv links to those of this one, to spare their download.
"""

import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
import samples
from harness import ROOT, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import trainer

pytestmark = pytest.mark.slow
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def needed_for(requirements, extra="", found=None):
    """Pairs of a distribution and one of its extras."""
    found = set() if found is None else found
    for wanted in map(Requirement, requirements or ()):
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            name = canonicalize_name(wanted.name)
            for own in {(name, own) for own in ("", *wanted.extras)} - found:
                found.add(own)
                is_ours = name == PROJECT["name"]
                inner = PROJECT["optional-dependencies"].get(own[1]) if is_ours else metadata.requires(name)
                needed_for(inner, own[1], found)
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def installed(wheel, folder, *extras):
    """The venv's Python, and its `trainer` command."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    python, (packages,) = folder / "venv/bin/python", folder.glob("venv/lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    wanted = [*PROJECT["dependencies"], *(line for extra in extras for line in PROJECT["optional-dependencies"][extra])]
    for name in {name for name, _ in needed_for(wanted)} - {PROJECT["name"]}:
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return python, folder / "venv/bin/trainer"


def test_the_wheel_works_without_any_extra(wheel, tmp_path):
    assert "trainer/py.typed" in zipfile.ZipFile(wheel).namelist()
    python, command = installed(wheel, tmp_path)
    assert str(tmp_path) in run(python, "-c", "import trainer; print(trainer.__file__)", cwd=tmp_path)
    assert trainer.__version__ in run(command, "--version", cwd=tmp_path)
    words = ["train", "lm", "--layers", 1, "--width", 16, "--steps", 2, "--val-rows", 4]
    assert "the model of step 2" in run(command, *words, cwd=tmp_path)
    launch = [python, "-m", "accelerate.commands.launch", "-m", "trainer"]
    assert "resumed from step 2" in run(*launch, *words, "--steps", 3, "--allow-change", cwd=tmp_path)
    run(command, "new", "project", cwd=tmp_path)
    assert (tmp_path / "project" / "accelerate_configs" / "fsdp.yaml").exists()

    samples.image_folder(tmp_path / "photos", each=4)
    samples.table_file(tmp_path / "a.csv")
    program = """
import trainer
from trainer.cli.commands import train_recipe

for words in ("image --data photos --width 6 --batch-size 4", "tabular --data a.csv --label kind"):
    train_recipe([*words.split(), "--steps", "2"])
    (trained := trainer.load(f"runs/{words.split()[0]}")).evaluate()
    trained.export(f"{trained.recipe}-export")
try:
    trained.export("onnx", format="onnx")
except trainer.InputError as error:
    print(error)
"""
    assert "pip install" in run(python, "-c", program, cwd=tmp_path)


def test_fine_tuning_needs_its_own_extra_only(wheel, tmp_path):
    _, command = installed(wheel, tmp_path, "finetune")
    model, data = samples.tiny_language_model(tmp_path / "model"), samples.sums_file(tmp_path / "sums.jsonl")
    run(command, "train", "finetune", "--model", model, "--data", data, "--steps", 1, "--batch-size", 2, cwd=tmp_path)
    assert "is in merged" in run(command, "export", "runs/finetune", "merged", "--merge", cwd=tmp_path)
