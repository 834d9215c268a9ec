"""What the launcher was asked for.

Several of `accelerate launch`'s settings never reach the script, and some launches quietly run something else.
So this reads the launcher's own command line and config file.
"""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from trainer.credentials import command_without_credentials
from trainer.errors import InputError
from trainer.process.other_launchers import MPI_VARIABLES

_LAUNCHERS = {
    "accelerate": "accelerate",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "accelerate.commands.accelerate_cli": "accelerate",
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
}
_alone = False


@dataclass(frozen=True)
class Launch:
    """None means that the launcher did not say."""

    launcher: psutil.Process | None = None
    processes: int | None = None
    accumulation: int | None = None
    clip: float | None = None
    cpu: bool = False
    threads_chosen: bool = False
    script: str = "train.py ..."
    precision: str | None = None


def env_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def asked_strategy() -> str:
    if env_flag("ACCELERATE_USE_DEEPSPEED"):
        return "DeepSpeed"
    if env_flag("ACCELERATE_USE_FSDP"):
        return "FSDP"
    return "DDP" if "LOCAL_RANK" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1 else "single"


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def is_elastic() -> bool:
    """Whether torchrun was given a range of machines."""
    found = _find_launcher()
    return found is not None and re.search(r"--nnodes[ =]\d+:\d", " ".join(found[2])) is not None


def is_orphan() -> bool:
    """A launcher started this process, and died before the process could look for it."""
    launched = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_USE_FULLGRAPH" in os.environ
    return launched and os.getppid() == 1 and _find_launcher() is None and not _was_started_by_its_parent()


def _was_started_by_its_parent() -> bool:
    """In a container, process 1 may be a launcher that we do not know by name. Any launcher has loaded torch."""
    try:
        parent = psutil.Process(os.getppid())
        return any("libtorch" in mapped.path for mapped in parent.memory_maps())
    except (psutil.Error, AttributeError):  # the system's own process 1 is not ours to read
        return False


def leave_the_others() -> None:
    """From here on this process runs as if it had been launched alone."""
    global _alone
    _alone = True
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", *MPI_VARIABLES):
        os.environ.pop(name, None)
    for name in (
        "USE_FSDP",
        "USE_DEEPSPEED",
        "USE_PARALLELISM_CONFIG",
        "GRADIENT_ACCUMULATION_STEPS",
        "GRADIENT_CLIPPING",
    ):
        os.environ.pop(f"ACCELERATE_{name}", None)


def read_launch() -> Launch:
    cpu = env_flag("ACCELERATE_USE_CPU")
    accumulation = number(os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"), int)
    clip = number(os.environ.get("ACCELERATE_GRADIENT_CLIPPING"), float)
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower() or None
    found = _find_launcher()
    if found is None:
        return Launch(None, None, accumulation, clip, cpu, "OMP_NUM_THREADS" in os.environ, precision=precision)
    process, kind, words = found
    given = _accelerate_settings(words) if kind == "accelerate" else {}
    if given and precision == "no" and not given.get("mixed_precision"):  # it passes that on when nothing was named
        precision = None
    if given.get("tpu") or given.get("distributed_type") == "XLA":
        raise InputError(
            "distributed_type XLA, for TPUs, is not supported. Launch with a file from accelerate_configs/"
        )
    try:
        threads_chosen = "OMP_NUM_THREADS" in process.environ()
    except psutil.Error:
        threads_chosen = True
    if kind == "torchrun" or _alone:
        return Launch(process, None, accumulation, clip, cpu, threads_chosen, precision=precision)
    script = [*(["-m"] if given.get("module") else []), given["training_script"], *given["training_script_args"]]
    return Launch(
        launcher=process,
        processes=given.get("num_processes"),
        accumulation=accumulation or number(given.get("gradient_accumulation_steps"), int),
        clip=clip if clip is not None else number(given.get("gradient_clipping"), float),
        cpu=cpu or bool(given.get("use_cpu")),
        threads_chosen=threads_chosen or "num_cpu_threads_per_process" in given,
        script=shlex.join(command_without_credentials(script)),
        precision=precision,
    )


def command_line() -> str:
    """The command that resumes this run, launcher included, without its credentials."""
    return shlex.join(word for word in command_without_credentials(_command()) if word != "--fresh")


def _command() -> list[str]:
    found = _find_launcher()
    if found is None:
        installed = Path(sys.argv[0]).stem == "trainer"
        return ["trainer", *sys.argv[1:]] if installed else ["python", *sys.orig_argv[1:]]
    _, kind, words = found
    return (["accelerate", "launch"] if kind == "accelerate" else ["torchrun"]) + words


@cache
def _find_launcher() -> tuple[psutil.Process, str, list[str]] | None:
    try:
        parent = psutil.Process(os.getppid())
        words = parent.cmdline()
    except psutil.Error:
        return None
    program, *rest = _without_the_interpreter(words) or [""]
    if kind := _LAUNCHERS.get(Path(program).name.removesuffix(".exe")):
        return parent, kind, rest[1:] if rest[:1] == ["launch"] else rest
    return None


def _without_the_interpreter(words: list[str]) -> list[str]:
    """Of `python -u -X dev -m torch.distributed.run ...`, the module or script and what follows it."""
    if not words or not Path(words[0]).name.lower().startswith(("python", "pypy")):
        return words
    rest = words[1:]
    while rest and rest[0].startswith("-"):
        if module := re.fullmatch(r"-[^WXmc-]*m(.+)", rest[0]):
            return [module[1], *rest[1:]]
        rest = rest[2:] if re.fullmatch(r"-[^WXmc-]*[WX]", rest[0]) else rest[1:]
    return rest


def _accelerate_settings(words: list[str]) -> dict[str, Any]:
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags = launch_command_parser().parse_known_args(words)[0]
    given: dict[str, Any] = {}
    if flags.config_file or (os.path.isfile(default_config_file) and not flags.cpu):
        given = dict(vars(load_config_from_file(flags.config_file)))
    given |= {name: value for name, value in vars(flags).items() if value is not None and value is not False}
    return given


def number(text: Any, kind: type) -> Any:
    try:
        return kind(text)
    except (TypeError, ValueError):
        return None  # unset, "auto" or "none"
