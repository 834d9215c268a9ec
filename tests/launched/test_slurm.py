import sys

import gated
import pytest
from harness import ROOT, TOY, assert_identical, launcher, run, started


@pytest.mark.slow
def test_a_run_outlives_a_time_limit_a_dead_node_a_slow_stop_and_scancel(tmp_path):
    command = [
        ROOT / "scripts" / "slurm-sandbox",
        sys.executable,
        ROOT / "tests" / "support" / "slurm_job.py",
        tmp_path / "a run",
    ]
    with started(*command, env={"PROCESSES_PER_NODE": "1"}) as sandbox:
        output = sandbox.communicate(timeout=550)[0]
    if sandbox.returncode == 77:
        pytest.skip(output.strip())
    assert sandbox.returncode == 0, output
    run(*launcher("ddp"), TOY, *gated.COMMAND[1:], "--out", tmp_path / "uninterrupted")
    assert_identical(tmp_path / "a run", tmp_path / "uninterrupted")
