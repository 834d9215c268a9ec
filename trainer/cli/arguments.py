"""Flags and a TOML file to a config. This module does not import torch."""

import dataclasses
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from trainer.cli.help import Flag, field_docs, help_text
from trainer.config import SHAPE, Config, flag, marked, require_local
from trainer.errors import InputError, suggestion
from trainer.formats.records import stored_defaults
from trainer.messages import say
from trainer.predict.recipe_file import read_recipe
from trainer.run.folder import RunFolder

C = TypeVar("C", bound=Config)
_LAUNCHER_FLAGS = {
    *("config_file", "num_processes", "num_machines", "machine_rank", "mixed_precision", "multi_gpu", "cpu", "gpu_ids"),
    *("use_fsdp", "use_deepspeed", "zero_stage", "main_process_ip", "main_process_port", "max_restarts"),
    *("dynamo_backend", "num_cpu_threads_per_process", "gradient_accumulation_steps", "gradient_clipping"),
    *("nproc_per_node", "nnodes", "node_rank", "standalone"),
}
_OUR_WORD = {"mixed_precision": "precision", "gradient_accumulation_steps": "grad_accum", "gradient_clipping": "clip"}
# Either of a pair overrides both.
_PARTNERS = {"steps": "epochs", "epochs": "steps", "micro_batch_size": "grad_accum", "grad_accum": "micro_batch_size"}


@dataclasses.dataclass
class Mode:
    """Instead of training, or before it."""

    config: Path | None = None
    """Read settings from this TOML file. Flags override it."""
    check: tyro.conf.FlagCreatePairsOff[bool] = False
    """Look for silent bugs in the model, the data and the loss, instead of training."""
    profile: tyro.conf.FlagCreatePairsOff[bool] = False
    """Time a few steps and name the bottleneck, instead of training."""
    find_lr: tyro.conf.FlagCreatePairsOff[bool] = False
    """Try a range of learning rates and suggest one, instead of training."""
    replay: Annotated[int | None, tyro.conf.arg(metavar="STEP")] = None
    """Show the examples of this step, instead of training."""


def tool_flags() -> list[Flag]:
    values = {"config": " FILE", "replay": " STEP"}
    return [Flag(name, flag(name) + values.get(name, ""), meaning, None) for name, meaning in field_docs(Mode).items()]


def parse(defaults: type[C] | C, words: list[str], program: str | None = None) -> tuple[C, Mode]:
    kind = defaults if isinstance(defaults, type) else type(defaults)
    names = _field_names(kind)
    description = "" if (doc := kind.__doc__ or "").startswith(kind.__name__) else doc.partition("\n")[0]
    start = {} if isinstance(defaults, type) else {name: getattr(defaults, name) for name in names}
    if {"-h", "--help"} & set(words) and (page := help_text(kind, start, tool_flags(), program, description)):
        say(page)
        raise SystemExit(0)
    _refuse_launcher_flags(words, names)
    words = words if "local_rank" in names else without_local_rank(words)
    words = _with_sources_joined(words) if "data_weights" in names else words
    layered = _from_file(words, names)
    init_from, given_out, url = (_place_given(key, words, layered) for key in ("init_from", "out", "checkpoints"))
    require_local(out := given_out or kind.out)  # before anything looks into it
    if "--fresh" in words or layered.get("fresh"):  # the run that is there has no say
        out, url = os.devnull, None
    layered = _inherited(kind, init_from, out, url) | layered
    given = {_name_of(word).removeprefix("no_") for word in words} | {_name_of(word) for word in words}
    layered = _apart_from(given, layered)
    layered = _of_the_stored_run(kind, out, given | layered.keys()) | layered

    for name in given | layered.keys():
        if name in _PARTNERS:  # also over a default of the script's
            start[_PARTNERS[name]] = None
    for field in dataclasses.fields(kind):
        if field.default is field.default_factory is dataclasses.MISSING:
            start.setdefault(field.name, tyro.MISSING)
    unnamed = tyro.conf.arg(name="")
    both: Any = tuple[Annotated[kind, unnamed], Annotated[Mode, unnamed]]  # type: ignore[valid-type]
    config, mode = tyro.cli(
        both,
        args=[*(word for name, value in layered.items() for word in _as_words(name, value)), *words],
        default=(kind(**start), Mode()),
        prog=program,
        description=description,
        config=(tyro.conf.DisallowNone,),
    )
    if mode.check + mode.profile + mode.find_lr + (mode.replay is not None) > 1:
        raise InputError("--check, --profile, --find-lr and --replay each run alone. Give one of them")
    config.validate()
    return config, mode


def without_local_rank(words: list[str]) -> list[str]:
    """DeepSpeed's launcher puts it before all other words, and also sets LOCAL_RANK."""
    return [word for word in words if not re.fullmatch(r"--local[-_]rank=\d+", word)]


def _field_names(kind: type[Config]) -> list[str]:
    if "__dataclass_fields__" not in vars(kind) and vars(kind).get("__annotations__"):
        raise InputError(f"the fields of {kind.__name__} would not become flags. Put @dataclass above the class")
    return [field.name for field in dataclasses.fields(kind)]


def _name_of(word: str) -> str:
    return word[2:].partition("=")[0].replace("-", "_") if word.startswith("--") else ""


def _last_value(words: list[str], name: str) -> str | None:
    found = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        if _name_of(word) == name:
            found = word.partition("=")[2] if "=" in word else following
    return found


def _place_given(name: str, words: list[str], from_file: dict[str, Any]) -> str | None:
    """Before tyro has checked its type."""
    return _last_value(words, name) or (str(from_file[name]) if name in from_file else None)


def _with_sources_joined(words: list[str]) -> list[str]:
    """A flag that is repeated overrides itself, unless it names its sources, or weights show that all are meant."""
    for name in ("data", "val_data"):
        rest, values, times, is_ours = list[str](), list[str](), 0, False
        for word in words:
            if word.startswith("--"):
                is_ours = _name_of(word) == name
                times += is_ours
                word = word.partition("=")[2] if is_ours else word
            if word or not is_ours:
                (values if is_ours else rest).append(word)
        weighted = name == "data" and "data_weights" in map(_name_of, words)
        if times > 1 and (weighted or all(re.match(r"[\w.-]+=", value) for value in values)):
            words = [*rest, flag(name), *values]
    return words


def _refuse_launcher_flags(words: list[str], names: list[str]) -> None:
    for name in map(_name_of, words):
        if name in ("deepspeed", "deepspeed_config") and name not in names:
            raise InputError(
                f"--{name} is not how DeepSpeed's file is given here. Launch with `accelerate launch --use_deepspeed "
                "--deepspeed_config_file FILE SCRIPT ...`"
            )
        if name in _LAUNCHER_FLAGS and name not in names:
            ours = f", or use the trainer's own {flag(_OUR_WORD[name])}" if name in _OUR_WORD else ""
            needed = "--multi_gpu " if name == "num_processes" else ""  # without it, a CPU launch starts one process
            raise InputError(
                f"--{name} is a flag of the launcher. Put it before the script's name, as in "
                f"`accelerate launch {needed}--{name} ... SCRIPT ...`{ours}"
            )


def _from_file(words: list[str], names: list[str]) -> dict[str, Any]:
    if (path := _last_value(words, "config")) is None:
        return {}
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read --config {path}: {error.strerror}") from error
    except ValueError as error:
        is_yaml = path.endswith(("yaml", "yml"))
        hint = ". A launcher's YAML file goes before the script's name, as --config_file" if is_yaml else ""
        raise InputError(f"--config {path} is not valid UTF-8 TOML: {error}{hint}") from error
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for name, value in values.items():
        if "\\u0000" in json.dumps(value, default=str):
            raise InputError(f"in {path}, {name} holds a NUL character. Take it out")
        if name not in names:
            raise InputError(f"{path} has the unknown key {name}.{suggestion(name, names)} --help lists the settings")
    return values


def _inherited(kind: type[Config], init_from: str | None, out: str | Path, url: str | None) -> dict[str, Any]:
    """A model that starts from another's weights has that one's shape, unless told otherwise."""
    if init_from is None or kind._recipe is None:
        return {}
    if not (assets := (url and RunFolder(url).earlier_assets(None)) or RunFolder(out).earlier_assets(init_from)):
        return {}
    theirs = read_recipe(assets)["settings"]
    return {name: theirs[name] for name in sorted(marked(kind, SHAPE)) if theirs.get(name) is not None}


def _of_the_stored_run(kind: type[Config], out: str | Path, given: set[str]) -> dict[str, Any]:
    """A new default does not change a run that began before it."""
    record = RunFolder(out).begun()
    return _apart_from(given, stored_defaults(record, given)) if record and record["recipe"] == kind._recipe else {}


def _apart_from(given: set[str], values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not given & {name, _PARTNERS.get(name)}}


def _as_words(name: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [word for key, inner in value.items() for word in _as_words(f"{name}.{key}", inner)]
    if isinstance(value, bool):
        group, dot, last = name.rpartition(".")
        return [flag(name if value else f"{group}{dot}no_{last}")]
    return [flag(name), *map(str, value)] if isinstance(value, list) else [f"{flag(name)}={value}"]
