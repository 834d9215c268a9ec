"""Runs the GPU tests on the accelerator in simulation/."""

import re
import sys

import pytest
from devices import SIMULATION
from harness import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("file", sorted(path.name for path in (ROOT / "tests").glob("test_gpu*.py")))
def test_the_gpu_tests_pass_on_the_simulated_device(file, tmp_path):
    options = ["-m", "gpu", "--quiet", "--basetemp", tmp_path, "-p", "no:cacheprovider"]
    output = run(sys.executable, "-m", "pytest", *options, ROOT / "tests" / file, env=SIMULATION, cwd=ROOT)
    assert re.search(r"\d+ passed", output)
    assert set(re.findall(r"^SKIPPED .*: (.*)", output, re.MULTILINE)) <= {"the simulation does not cover this"}
