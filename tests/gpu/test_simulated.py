"""Runs the GPU tests on the accelerator in simulation/."""

import re
import sys
from pathlib import Path

import pytest
from devices import SIMULATION
from harness import ROOT, run

pytestmark = pytest.mark.slow
# Left to --all and to a real GPU, since the simulation is slow and others of their kind run.
REPEATED = {
    "test_gpu_recipes.py": "do_not_wait and (fp32 or fp16) or its_checks and (lstm or resized or lora)",
    "test_gpu_examples.py": "mixture or mapped_stream or unfreezing or t5 or whisper or diffusion",
    "test_gpu_finetune.py": "full",
}


@pytest.mark.parametrize("file", sorted(path.name for path in Path(__file__).parent.glob("test_gpu*.py")))
def test_the_gpu_tests_pass_on_the_simulated_device(file, tmp_path, pytestconfig):
    options = ["-m", "gpu", "--quiet", "--basetemp", tmp_path, "-p", "no:cacheprovider"]
    options += ["-k", f"not ({REPEATED[file]})"] if file in REPEATED and not pytestconfig.option.all else []
    output = run(sys.executable, "-m", "pytest", *options, Path(__file__).with_name(file), env=SIMULATION, cwd=ROOT)
    assert re.search(r"\d+ passed", output)
    assert set(re.findall(r"^SKIPPED .*: (.*)", output, re.MULTILINE)) <= {"the simulation does not cover this"}
