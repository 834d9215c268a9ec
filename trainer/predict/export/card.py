"""The model card: what the model learnt from, with which settings, how well, and how to use it."""

import json
import math
import re
from dataclasses import fields
from pathlib import Path, PurePath
from typing import Any

from trainer import __version__
from trainer.catalog import recipe_configs
from trainer.checkpoint.manifest import ADAPTER_CONFIG, RECIPE
from trainer.config import FREE, Config, flag, marked
from trainer.credentials import hide_credentials
from trainer.report.metrics import latest
from trainer.storage import disk

ADAPTER_IN_A_PIPELINE = (
    "given an adapter's folder, `pipeline` takes the tokenizer and the labels from the base model. So load it as the "
    "card shows, or export it with `--merge`"
)
_MADE_BY = "Trained with accelerate-trainer"
_DATA = ("data", "data_weights", "val_data", "subset", "split", "val_split")
_PLACES = ("data", "val_data", "model", "tokenizer", "arch", "reward", "init_from")
_ALWAYS = ("steps", "batch_size", "lr", "seed", "objective", "method")


def summary_of(step: int, record: dict[str, Any] | None, lines: list[dict[str, Any]]) -> dict[str, Any]:
    """What an export remembers of its run. `lines` are those of the run's metrics."""
    figures = latest([line for line in lines if line["step"] == step], step).items()
    validation = {tag: value for tag, value in figures if tag.startswith("val/") and math.isfinite(value)}
    return {"step": step, "validation": validation, "settings": _settings_that_matter(record) if record else {}}


def _settings_that_matter(record: dict[str, Any]) -> dict[str, Any]:
    """Those that shape the result and were changed. A script's own are left out, since one may be a secret."""
    kind = recipe_configs().get(record["recipe"], Config)
    free, found = marked(kind, FREE) - {*_DATA, *_PLACES, "revision", "precision"}, {}
    for setting in fields(kind):
        name, value = setting.name, record["settings"].get(setting.name)
        is_told = value != setting.default or name in (*_ALWAYS, "data")
        if name not in free and value not in (None, []) and is_told:
            found[name] = _without_private_parts(value) if name in _PLACES else hide_credentials(value, name)
    return found


def _without_private_parts(where: Any) -> Any:
    """A card gets published. A URL may hold a key, and a path tells of the machine."""
    if isinstance(where, list):
        return [_without_private_parts(each) for each in where]
    name, place = re.fullmatch(r"([\w.-]+=)?(.*)", str(where), re.DOTALL).groups("")  # type: ignore[union-attr]
    if ":/" in place:
        return name + re.sub(r"(?<=/)[^/]*@|[?#].*", "", place)
    return name + (PurePath(place).name if PurePath(place).is_absolute() else place)


def write_card(folder: Path, title: str, config: Any, summary: dict[str, Any], check: str, usage: str) -> None:
    settings, fence = summary["settings"], "`" * max(3, _longest_backticks(usage) + 1)
    recipe = disk.read_json(folder / RECIPE) if config else {}
    how = f"its `{config._recipe}` recipe" if config else "a script of its author's"
    figures = {tag.removeprefix("val/"): f"{value:.6g}" for tag, value in summary["validation"].items()}
    data = {flag(name): settings[name] for name in _DATA if name in settings}
    data |= {"classes": recipe["classes"]} if recipe.get("classes") else {}
    parts = [
        f"# {_code(title)}",
        f"{_MADE_BY} {__version__} and {how}. These are the weights of step {summary['step']:,}.",
        "## Use",
        f"In this folder:\n\n{fence}python\n{usage}\n{fence}",
        *[f"{ADAPTER_IN_A_PIPELINE.capitalize()}."] * bool(config and (folder / ADAPTER_CONFIG).exists()),
        f"The export was checked: {check}.",
        "## Data",
        _table(data) or "The run did not record its data's name.",
        "## Settings",
        _table({flag(name): value for name, value in settings.items() if name not in _DATA}) or "Not recorded.",
        "## Validation",
        _table(figures) or "This step was not evaluated.",
    ]
    path = folder / "README.md"
    if path.exists() and _MADE_BY.encode() not in path.read_bytes():  # the task's own
        path = folder / "MODEL_CARD.md"
    disk.write_text(path, _header(folder, config) + "\n\n".join(parts) + "\n")


def _header(folder: Path, config: Any) -> str:
    """What the Hugging Face Hub reads of a card."""
    model, entries = getattr(config, "model", None), {}
    if (folder / "model.onnx").exists():
        entries["library_name"] = "onnx"
    elif (folder / "adapter_config.json").exists():
        entries["library_name"] = "peft"
    if model and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not Path(model).exists():
        entries["base_model"] = model
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in entries.items())
    return f"---\n{lines}---\n\n" if lines else ""


def _table(rows: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        return ", ".join(map(cell, value)) if isinstance(value, list) else _code(str(value)).replace("|", "\\|")

    lines = [f"| {cell(name)} | {cell(value)} |" for name, value in rows.items()]
    return "\n".join(["| | |", "|---|---|", *lines]) if lines else ""


def _code(text: str) -> str:
    """Users' text stays text."""
    text, ticks = " ".join(text.split()), "`" * (_longest_backticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
