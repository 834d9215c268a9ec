"""Starting real processes, and reading what a run left behind."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from in_turn import run_as_main
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainer.cli.commands import command_line

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RELEASE_1, RELEASE_2 = FIXTURES / "release-1", FIXTURES / "release-2"
TOY, TRAIN = Path(__file__).with_name("toy.py"), ROOT / "scripts" / "train.py"
BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(config=None, *flags):
    """`accelerate launch` in fp32, with one of the project's files or a path."""
    file = config if isinstance(config, Path) else ROOT / "accelerate_configs" / f"{config}.yaml"
    port = ["--main_process_port", free_port()]
    return [
        BIN / "accelerate",
        "launch",
        *["--config_file", file] * bool(config),
        "--mixed_precision",
        "no",
        *port,
        *flags,
    ]


@contextmanager
def started(*command, env=None, cwd=None, log=None):
    """A process with its output in one pipe, or in the file `log`. What is left of its tree is killed at the end."""
    output = log.open("a") if log else subprocess.PIPE
    process = subprocess.Popen(
        [str(word) for word in command],
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {}),
        cwd=cwd,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for member in family(process) if process.poll() is None else []:
                member.kill()
        process.wait()
        (process.stdout or output).close()


def run(*command, code=0, **options):
    """The output of a command that must exit with `code`; None stands for any failure."""
    with started(*command, **options) as process:
        output = process.communicate(timeout=1100)[0]
    assert process.returncode == code or (code is None and process.returncode), output
    return output


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cli(*words, code=0):
    """The `trainer` command, in this process."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["trainer", *map(str, words)])
        command_line()
    assert ended.value.code == code


def python(*words):
    """The command, in this process."""
    assert run_as_main(words) == 0


def in_turn(commands):
    """The words after `python` or a launcher that run these `python` commands one after the other."""
    return [TOY.with_name("in_turn.py"), json.dumps([[str(word) for word in words] for words in commands])]


def weights(folder):
    return {name: value.clone() for name, value in load_file(next(Path(folder, "model").glob("*.safetensors"))).items()}


def other_models(folder):
    return {path.parent.name: load_file(path) for path in Path(folder).glob("model/other_models/*/model.safetensors")}


def lines(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def curve(folder, tag="train/loss"):
    return [line[tag] for line in lines(folder) if tag in line]


def points(folder, apart_from=()):
    """Every (step, tag, value) that does not depend on the clock."""
    triples = ((line["step"], tag, value) for line in lines(folder) for tag, value in line.items())
    return [triple for triple in triples if not triple[1].startswith(("perf/", "step", *apart_from))]


def events(folder):
    return EventAccumulator(
        str(Path(folder, "tensorboard")), size_guidance={"scalars": 0, "tensors": 0, "histograms": 0}
    ).Reload()


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def contents(folder):
    """To show that a refusal changed nothing."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name[0] != "."}


def assert_same_weights(folder, reference, tolerance=0.0):
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=tolerance)
    torch.testing.assert_close(other_models(folder), other_models(reference), rtol=0, atol=tolerance)


def assert_identical(folder, reference, apart_from=()):
    assert_same_weights(folder, reference)
    assert points(folder, apart_from) == points(reference)


def assert_follows(folder, reference, tolerance=1e-4, relative=1e-6, apart_from=()):
    ours, theirs = points(folder, apart_from), points(reference)
    assert [point[:2] for point in ours] == [point[:2] for point in theirs]
    for (step, tag, value), (_, _, expected) in zip(ours, theirs, strict=True):
        assert value == pytest.approx(expected, abs=tolerance, rel=relative), (step, tag)
    assert_same_weights(folder, reference, 10 * tolerance)


def rewound(folder, copy, step):
    """A copy of a finished run, as a kill after that step's checkpoint would have left it."""
    later = [f"step-{number:08d}" for number in checkpoints(folder) if number > step]
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("model", *later))
