"""The GPU report, rehearsed on the CPU, and the workflow."""

import re
import shutil
import sys

import pytest
from harness import ROOT, run

pytestmark = pytest.mark.slow


def test_the_gpu_report_joins_its_parts_and_says_which_failed(tmp_path):
    command, env = [ROOT / "scripts" / "gpu-report", "--out", tmp_path / "report"], {"PYTHON": sys.executable}
    run(*command, "tabular", env=env)
    (tmp_path / "no data").mkdir()
    run(*command, "speed-gpt", "--data", tmp_path / "no data", env=env, code=1)
    page = (tmp_path / "report" / "report.md").read_text()
    assert "a rehearsal on the CPU" in page and "torch 2." in page
    assert re.findall(r"^## (\S+) (\w+)", page, re.MULTILINE) == [("tabular:", "passed"), ("speed-gpt:", "FAILED")]
    assert re.findall(r"^\| (\w+) \| \d\.\d{4} \|", page, re.MULTILINE) == ["fp32", "bf16", "fp16", "compiled"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_is_sound_and_calls_the_test_command():
    run("actionlint", workflow := ROOT / ".github" / "workflows" / "test.yml")
    assert "run: scripts/test\n" in workflow.read_text()
