"""Writes docs/reference.md from the source: python scripts/reference.py"""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import trainer
from trainer.catalog import recipe_configs
from trainer.cli import commands
from trainer.cli.arguments import tool_flags
from trainer.cli.help import Flag, field_docs, flag_groups
from trainer.config import FIXED, FREE, Config, flag, marked
from trainer.predict.trained import Trained

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
VARIABLES = {
    "TRAINER_CACHE": "The folder of prepared data. By default it is `~/.cache/accelerate-trainer`.",
    "TRAINER_RETRIES": "How often a failed read from a data server is tried again. The default is 10.",
    "TRAINER_STORE_SECONDS": "How long an object store may fail before the run ends. The default is 300.",
    "TRAINER_LEASE_SECONDS": "How long a job waits for a dead job's lease on a store. The default is 15.",
    "TRAINER_SHARD_MB": "The size of a large model's files. The default is 5000.",
    "TRAINER_ONEDNN": "1 sends linear layers through oneDNN, and 0 does not. The default is 1 on AMD with AVX-512.",
}
_INTRODUCTION = """# Reference

`python scripts/reference.py` makes this page from the source. Every name on it is kept in later releases.

Each flag is also a field of the config, and a key of a `--config` file, with `_` in place of `-`. The last column says
what a resume does if the flag has changed: it may be free to, need `--allow-change`, or be refused.
"""


def _text(doc: str | None) -> str:
    """Flags are set as code, and the rest stays as it is in a table's cell."""
    parts = re.split(r"(`[^`]*`)", " ".join((doc or "").split()))
    parts[::2] = (
        re.sub(r"(?<![\w-])--[a-z][a-z-]*[a-z]", r"`\g<0>`", part).replace("<", "&lt;") for part in parts[::2]
    )
    return "".join(parts).replace("|", "\\|")


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)) + "\n"


def _flags(kind: type[Config], flags: Iterable[Flag]) -> str:
    def on_a_resume(name: str) -> str:
        if name == "epochs":  # it is compared as the steps that it gives
            return "`--allow-change`"
        is_free = name in marked(kind, FREE) or name == "allow_change"
        return "refused" if name in marked(kind, FIXED) else "free" if is_free else "`--allow-change`"

    rows = ([f"`{own.spelling}`", own.default or "", _text(own.meaning), on_a_resume(own.name)] for own in flags)
    return _table(["flag", "default", "meaning", "a change"], rows)


def _training_flags() -> Iterator[str]:
    yield "## Flags of every training script\n"
    general = flag_groups(Config, {})
    for title, flags in general.items():
        yield f"### {title.capitalize()}\n\n{_flags(Config, flags)}"
    yield "### Settings from a file, and diagnosis\n"
    yield _table(["flag", "meaning"], ([f"`{own.spelling}`", _text(own.meaning)] for own in tool_flags()))
    yield "## Flags of the recipes\n\nA recipe has all the flags above. These are its own, and those that differ.\n"
    known = {own for flags in general.values() for own in flags}
    of_recipes = {
        name: [f for flags in flag_groups(kind, {}).values() for f in flags] for name, kind in recipe_configs().items()
    }
    shared = [own for own in of_recipes["lm"] if own not in known and all(own in each for each in of_recipes.values())]
    yield f"### Every recipe\n\n{_flags(recipe_configs()['lm'], shared)}"
    for name, kind in recipe_configs().items():
        own = [each for each in of_recipes[name] if each not in known and each not in shared]
        yield f"### `trainer train {name}`\n\n{kind.__doc__}\n\n{_flags(kind, own)}"


def _commands() -> Iterator[str]:
    yield "## Commands\n"
    for name, command in commands._COMMANDS.items():
        if name == "train":
            continue
        summary, _, described = (inspect.getdoc(command) or "").partition("\n\nArgs:")
        meanings = dict(re.findall(r"^    (\w+): (.*(?:\n        .*)*)", described, re.MULTILINE))
        rows = []
        for own in inspect.signature(command).parameters.values():
            spelling = own.name.upper() if own.default is own.empty else flag(own.name.removeprefix("as_"))
            default = (
                "" if own.default is own.empty or own.default is None or own.default is False else str(own.default)
            )
            rows.append([f"`{spelling}`", default, _text(meanings[own.name])])
        yield f"### `trainer {name}`\n\n{summary}\n\n{_table(['argument', 'default', 'meaning'], rows)}"


def _call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    plain = [own.replace(annotation=own.empty) for own in signature.parameters.values() if own.name != "self"]
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", f"{name}{inspect.Signature(plain)}")


def _members(kind: type) -> Iterator[list[str]]:
    yield from ([f"`{name}`", _text(doc)] for name, doc in field_docs(kind).items() if not name.startswith("_"))
    for name, member in vars(kind).items():
        if not name.startswith("_") and name not in getattr(kind, "__annotations__", {}) and name != "exit_code":
            yield [f"`{_call(name, member) if inspect.isfunction(member) else name}`", _text(member.__doc__)]


def _python() -> Iterator[str]:
    yield "## Python\n"
    for name in trainer.__all__:
        thing = getattr(trainer, name)
        yield f"### `trainer.{name}`\n"
        if not dataclasses.is_dataclass(thing) and not hasattr(thing, "exit_code"):
            yield f"```text\n{_call(name, thing)}\n```\n"
        code = f" A script exits with {thing.exit_code}." if hasattr(thing, "exit_code") else ""
        yield "\n\n".join(map(_text, (inspect.getdoc(thing) or "").split("\n\n"))) + f"{code}\n"
        if name in ("Checkpoints", "Result", "Run", "Task"):
            yield _table(["name", "meaning"], _members(thing))
        if name == "load":
            yield f"{Trained.__doc__}\n\n{_table(['name', 'meaning'], _members(Trained))}"


def page() -> str:
    variables = _table(["variable", "meaning"], ([f"`{name}`", text] for name, text in VARIABLES.items()))
    return "\n".join([_INTRODUCTION, *_training_flags(), *_commands(), *_python(), "## Environment\n", variables])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
