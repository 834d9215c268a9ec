"""One run through all that a cluster does to a job. test_slurm.py runs this inside scripts/slurm-sandbox."""

import re
import subprocess
import sys
from pathlib import Path

import gated
from harness import ROOT, checkpoints, wait_until


def slurm(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, cwd=ROOT).stdout.strip()


class Job:
    def __init__(self, folder):
        self.log = folder.with_name("log")
        self.id = slurm("sbatch", "--parsable", "--output", self.log, "scripts/train.slurm", folder, *gated.COMMAND)

    def fact(self, name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    def change(self, setting):
        slurm("scontrol", "update", f"JobId={self.id}", setting)

    def wait_for(self, name, value):
        wait_until(lambda: self.fact(name) == value)


def live_through_it_all(folder):
    gate = gated.Gate(folder)
    gate.allow(6)
    job = Job(folder)
    gate.wait_for(7, 2)
    assert " CPUs=64 " in slurm("scontrol", "show", "step", f"{job.id}.0"), "the job's 32 cores on each node"

    print("the signal before the time limit", flush=True)
    job.change("TimeLimit=4")
    wait_until((folder / "STOP").exists)
    job.change("TimeLimit=60")
    gate.allow(12)
    gate.wait_for(13, 2)
    assert job.fact("Restarts") == "1" and "resumed from step 7" in job.log.read_text()

    print("a node dies", flush=True)
    wait_until(lambda: 10 in checkpoints(folder))
    slurm("node", "kill", "node2")
    gate.allow(16)
    job.wait_for("Restarts", "2")
    slurm("node", "start", "node2")
    gate.wait_for(17, 2)
    assert "resumed from step 10" in job.log.read_text()

    print("a stop that is still under way at the time limit", flush=True)
    wait_until(lambda: 15 in checkpoints(folder))
    job.change("EndTime=now+2")
    job.wait_for("Restarts", "3")
    job.wait_for("JobState", "PENDING")
    job.change("TimeLimit=60")
    assert not (folder / "STOP").exists()
    gate.allow(21)
    gate.wait_for(22, 2)
    assert "resumed from step 15" in job.log.read_text()

    print("scancel", flush=True)
    slurm("scancel", job.id)
    wait_until(lambda: job.log.read_text().count("closing signal SIGTERM") > 2)
    gate.allow(99)
    job.wait_for("JobState", "CANCELLED")
    assert job.fact("Restarts") == "3" and max(checkpoints(folder)) == 22

    Job(folder).wait_for("JobState", "COMPLETED")
    assert "resumed from step 22" in job.log.read_text()


if __name__ == "__main__":
    try:
        live_through_it_all(Path(sys.argv[1]))
    finally:
        print(Path(sys.argv[1]).with_name("log").read_text())
