"""Tries the trainer on this machine's GPUs, and writes FOLDER/report.md. Without a GPU it rehearses on the CPU.

Each part ends within 8 minutes and can run alone: the page is made of all the parts that FOLDER holds so far.
"""

import argparse
import datetime
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import psutil
import torch

from gpu_report.parts import PARTS
from gpu_report.running import ROOT, Session, table
from trainer.devices.device import default_device, device_name

LIBRARIES = ("torch", "accelerate", "datasets", "transformers", "peft", "deepspeed", "lightning", "triton")


def hardware() -> str:
    device = default_device()
    if device.type == "cpu":
        gpus = "none: this is a rehearsal on the CPU, with the tests on the simulated device"
    else:
        count = torch.accelerator.device_count()
        gpus = ", ".join(device_name(torch.device(device.type, index)) for index in range(count))
    installed = {found.name.lower(): found.version for found in metadata.distributions() if found.name}
    versions = [f"{name} {installed[name]}" for name in LIBRARIES if name in installed]
    if torch.version.cuda:
        versions += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    memory = psutil.virtual_memory().total / 2**30
    facts = [
        ["GPUs", gpus],
        ["host", f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, {memory:.0f} GiB"],
        ["versions", ", ".join([f"Python {platform.python_version()}", *versions])],
        ["commit", commit.stdout.strip() or "unknown"],
        ["date", str(datetime.date.today())],
    ]
    return table(["", ""], facts)


def main() -> int:
    parser = argparse.ArgumentParser("gpu-report", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report"), metavar="FOLDER")
    parser.add_argument("--data", type=Path, help="the data of docs/benchmarks.md; by default stand-ins are generated")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.parts or PARTS:
        print(f"{name} ...", end=" ", flush=True)
        with tempfile.TemporaryDirectory() as scratch, (out / f"{name}.log").open("w") as log:
            began, session = time.monotonic(), Session(Path(scratch), log, options.data and options.data.resolve())
            text = PARTS[name](session)
        verdict = "FAILED" if session.has_failed else "skipped" if session.was_skipped else "passed"
        outcome = f"{verdict} in {time.monotonic() - began:.0f} s"
        print(outcome)
        failed += [name] if session.has_failed else []
        (out / f"{name}.md").write_text(f"## {name}: {outcome}\n\n{text}\n", encoding="utf-8")
        sections = [path.read_text(encoding="utf-8") for part in PARTS if (path := out / f"{part}.md").exists()]
        (out / "report.md").write_text("\n".join([f"# GPU report\n\n{hardware()}\n", *sections]), encoding="utf-8")
    print(f"the page is {out / 'report.md'}" + (f"; see the logs of {', '.join(failed)} beside it" if failed else ""))
    return 1 if failed else 0


sys.exit(main())
