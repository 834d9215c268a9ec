"""The processes of one part, under its time limit."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from gpu_report import stand_ins

ROOT = Path(__file__).resolve().parents[2]
LIMIT_SECONDS = 7.5 * 60


class Outcome(NamedTuple):
    output: str
    failure: str | None


class Session:
    def __init__(self, scratch: Path, log: IO[str], real_data: Path | None) -> None:
        self.scratch, self._log, self.real_data = scratch, log, real_data
        self._deadline = time.monotonic() + LIMIT_SECONDS
        self.has_failed = self.was_skipped = False

    @cached_property
    def data(self) -> Path:
        return self.real_data or stand_ins.write_data(self.scratch / "data")

    def python(self, *words: Any, env: dict[str, str] | None = None, kill_if: Callable[[], bool] = bool) -> Outcome:
        output, command = self.scratch / "output", [sys.executable, *map(str, words)]
        with output.open("w") as file:
            env = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"} | (env or {})
            process = subprocess.Popen(command, cwd=self.scratch, env=env, stdout=file, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None and time.monotonic() < self._deadline and not kill_if():
                time.sleep(0.02)
        finally:
            code = process.poll()
            _kill(process)
        text = output.read_text(errors="replace")
        print(f"$ {' '.join(command)}\n{text}", file=self._log, flush=True)
        if code == 0 or (code is None and kill_if()):
            return Outcome(text, None)
        self.has_failed = True
        last_line = (text.strip().splitlines() or [f"exit code {code}"])[-1]
        return Outcome(text, "out of time" if code is None else last_line[:200])


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            with suppress(psutil.Error):
                child.kill()
    process.kill()
    process.wait()


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([*row, *[""] * (len(header) - len(row))] for row in rows)]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
