"""Runs the GPU tests on the accelerator in simulation/."""

import re
import sys
from pathlib import Path

import pytest
from devices import SIMULATION
from harness import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("file", sorted(path.name for path in Path(__file__).parent.glob("test_gpu*.py")))
def test_the_gpu_tests_pass_on_the_simulated_device(file, tmp_path):
    options = ["-m", "gpu", "--quiet", "--basetemp", tmp_path, "-p", "no:cacheprovider"]
    output = run(sys.executable, "-m", "pytest", *options, Path(__file__).with_name(file), env=SIMULATION, cwd=ROOT)
    assert re.search(r"\d+ passed", output)
    assert set(re.findall(r"^SKIPPED .*: (.*)", output, re.MULTILINE)) <= {"the simulation does not cover this"}
