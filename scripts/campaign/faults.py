"""The faults. One strikes from inside a process of the run, at a drawn function call, so that a trial repeats."""

import os
import random
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Scene:
    """The files of one trial."""

    folder: Path
    switches: Path

    @property
    def run(self) -> Path:
        return self.folder / "run"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def moved(self) -> Path:
        return self.folder / "moved"

    @property
    def struck(self) -> Path:
        """Holds what the fault did, once it has."""
        return self.folder / "struck"

    def remove_the_causes(self) -> None:
        for switch in self.switches.iterdir():
            switch.unlink()
        if self.moved.exists():
            self.moved.rename(self.run)


Strike = Callable[[Scene, random.Random], str | None]
"""Returns what it did, or None if there was nothing to strike at."""


@dataclass(frozen=True)
class Fault:
    strike: Strike
    cause: str | None
    """What a run that fails must say. A process that is killed says nothing."""
    needs: str | None = None
    may_be_fatal: bool = False
    """The process may end by a signal."""


def _to_itself(scene: Scene, number: signal.Signals) -> str:
    scene.struck.write_text(number.name)
    os.kill(os.getpid(), number)
    return number.name


def _stop_signal(scene: Scene, draw: random.Random) -> str:
    return _to_itself(scene, draw.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]))


def _stop_file(scene: Scene, _: random.Random) -> str | None:
    with suppress(FileNotFoundError):
        (scene.run / "STOP").touch()
        return "STOP"
    return None


def _to_a_worker(*numbers: signal.Signals) -> Strike:
    def strike(scene: Scene, draw: random.Random) -> str | None:
        if not (workers := [child for child in psutil.Process().children() if child.cmdline() == _own_command()]):
            return None
        draw.choice(workers).send_signal(number := draw.choice(numbers))
        return number.name

    return strike


def _own_command() -> list[str]:
    return list(psutil.Process().cmdline())


def _hang(scene: Scene, _: random.Random) -> None:
    scene.struck.write_text("a sleep")
    time.sleep(3600)


def _fill_the_disk(scene: Scene, draw: random.Random) -> str:
    """No file can grow past the size, which fails a write as a full disk does."""
    scene.struck.write_text(what := f"files of at most {(size := draw.choice([0, 100, 3000, 20_000]))} bytes")
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    return what


def _move_the_folder(scene: Scene, _: random.Random) -> str | None:
    """One that is moved before the job has locked it was moved between runs, and the job rightly begins a new one."""
    from trainer.run.folder import RunFolder

    if not (scene.run / "config.json").exists() or not RunFolder(scene.run).is_in_use():
        return None
    scene.run.rename(scene.moved)
    return "moved"


def _fail(server: str) -> Strike:
    def strike(scene: Scene, draw: random.Random) -> str:
        way, seconds = draw.choice(["hangs", "refuses"]), draw.choice([0.5, 3600])
        (scene.switches / server).write_text(f"{way} {time.time() + seconds}")
        return f"{way} for {seconds} s"

    return strike


def damage_a_file(scene: Scene, draw: random.Random) -> str | None:
    """A kind of file is drawn first, so that the checkpoints' many files do not crowd out the others."""
    kinds: dict[str, list[Path]] = {}
    for root in (scene.run, scene.cache):
        for path in sorted(root.rglob("*")):
            parts = path.relative_to(root).parts
            if path.is_file() and not any(part.startswith(".") for part in parts) and parts != ("STOP",):
                kinds.setdefault(parts[0] if root == scene.run else "cache", []).append(path)
    if not kinds:
        return None
    path, how = draw.choice(kinds[draw.choice(sorted(kinds))]), draw.choice(["cut", "zeroed", "emptied", "gone"])
    try:
        (scene.folder / "copy").write_bytes(content := path.read_bytes())
        with path.open("r+b") as file:
            if how == "zeroed":
                file.seek(start := int(draw.random() * len(content) * 0.8))
                file.write(bytes(len(content) - start if draw.random() < 0.5 else len(content) // 8 + 1))
            elif how != "gone":
                file.truncate(int(draw.random() * len(content)) if how == "cut" else 0)
        if how == "gone":
            path.unlink()
    except FileNotFoundError:  # it was pruned meanwhile
        return None
    return f"{how} {path.relative_to(scene.folder)}"


_STALLED = r"has stalled .*: .*"
_DAMAGE = r"damaged|is sound: |cache .* changed|config\.json|cut short"
FAULTS = {
    "kill of a process": Fault(lambda scene, _: _to_itself(scene, signal.SIGKILL), None, may_be_fatal=True),
    "kill of a worker": Fault(_to_a_worker(signal.SIGKILL), r"worker.* died", needs="workers"),
    "signal to a process": Fault(_stop_signal, r"stopped .*by (SIG|Ctrl-C)"),
    "signal to a worker": Fault(_to_a_worker(signal.SIGTERM, signal.SIGINT), None, needs="workers"),
    "stop file": Fault(_stop_file, r"stopped .*by the stop file"),
    "hanging process": Fault(_hang, _STALLED),
    "suspended rank": Fault(
        lambda scene, _: _to_itself(scene, signal.SIGSTOP), rf"{_STALLED}(suspended|not answer|to start|begun)", "ranks"
    ),
    "suspended worker": Fault(_to_a_worker(signal.SIGSTOP), rf"{_STALLED}worker", needs="workers"),
    "full disk": Fault(_fill_the_disk, r"File too large"),
    "file damaged in a run": Fault(damage_a_file, _DAMAGE),
    "file damaged between runs": Fault(lambda scene, _: _to_itself(scene, signal.SIGKILL), _DAMAGE, may_be_fatal=True),
    "moved run folder": Fault(_move_the_folder, r"was moved"),
    "failing data server": Fault(_fail("data"), rf"cannot read http|{_STALLED}the server", needs="server"),
    "failing store": Fault(_fail("store"), rf"the store has failed|cannot reach s3|{_STALLED}the store", needs="store"),
    "another process count": Fault(lambda scene, _: _to_itself(scene, signal.SIGKILL), None, may_be_fatal=True),
}
