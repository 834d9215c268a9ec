"""--help, with the flags in groups and the common ones first. The manual's reference is made from the same groups."""

import argparse
import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from trainer.config import Config, flag
from trainer.credentials import hide_credentials
from trainer.sources.options import TextDataConfig

_COMMON = "data label model out steps epochs batch_size micro_batch_size lr"
_GROUPS = {
    "data files": "data_weights val_data subset split val_split group_column streaming format encoding "
    "separator header",
    "the order of examples": "seed balance group_by_length batch_tokens lanes shuffle_window shuffle_units "
    "skip_bad_rows",
    "the optimizer": "optimizer schedule warmup cooldown weight_decay clip ema init_from branch_from",
    "speed and memory": "grad_accum precision compile activation_checkpointing workers deterministic same_bits",
    "evaluation and logging": "eval_every val_rows monitor patience log_every histogram_every trackers",
    "checkpoints and stopping": "save_every save_minutes keep background_save checkpoints allow_change fresh "
    "time_limit stall_timeout max_bad_steps",
}
_PLACEHOLDERS = {int: "N", float: "NUMBER", str: "TEXT", Path: "PATH"}


class Flag(NamedTuple):
    name: str
    spelling: str
    meaning: str
    default: str | None


class _NotPlain(Exception):
    pass


def flag_groups(kind: type[Config], defaults: dict[str, Any]) -> dict[str, list[Flag]]:
    flags = {own.name: own for own in flags_of(kind, defaults)}
    general = {field.name for field in dataclasses.fields(TextDataConfig if kind._recipe else Config)}
    common = [name for name in _COMMON.split() if name in flags and (name in general or kind._recipe)]
    groups = {
        "common flags": common,
        f"the {kind._recipe} recipe" if kind._recipe else "this script": [
            name for name in flags if name not in general and name not in common
        ],
    } | {title: [name for name in names.split() if name in general] for title, names in _GROUPS.items()}
    found = {title: [flags[name] for name in names if name in flags] for title, names in groups.items()}
    return {title: own for title, own in found.items() if own}


def flags_of(kind: type, defaults: dict[str, Any]) -> Iterator[Flag]:
    types, meanings = get_type_hints(kind, include_extras=True), field_docs(kind)
    for field in dataclasses.fields(kind):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default, spelling = defaults.get(field.name, default), flag(field.name)
        meaning = field.metadata.get("help") or meanings.get(field.name, "")
        if types[field.name] is bool:
            opposite = f"--no-{spelling[2:]}" if default is True else None
            yield Flag(field.name, ", ".join(filter(None, (spelling, opposite))), meaning, opposite and "on")
        elif types[field.name] == bool | None:
            yield Flag(field.name, f"{spelling}, --no-{spelling[2:]}", meaning, {True: "on", False: "off"}.get(default))
        else:
            yield Flag(
                field.name, f"{spelling} {_placeholder(types[field.name])}", meaning, _shown(default, field.name)
            )


def _placeholder(kind: Any) -> str:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part not in (..., type(None))]
    if origin is Literal:
        return f"{{{','.join(map(str, parts))}}}"
    if origin in (Union, UnionType):
        return _placeholder(parts[-1])
    if origin is list or (origin is tuple and ... in get_args(kind)):
        return f"{_placeholder(parts[0])} ..."
    if kind in _PLACEHOLDERS:
        return _PLACEHOLDERS[kind]
    raise _NotPlain


def _shown(default: Any, name: str) -> str | None:
    default = default and hide_credentials(default, name)
    if isinstance(default, tuple | list):
        return " ".join(map(str, default)) or None
    is_unset = default is None or default is dataclasses.MISSING
    return None if is_unset else default.name if isinstance(default, Enum) else str(default)


def field_docs(kind: type) -> dict[str, str]:
    """Each attribute's docstring, or else the comment beside or above it. A subclass that has none keeps its base's."""
    docs = {}
    for base in reversed(kind.__mro__[:-1]):
        with suppress(OSError, TypeError, SyntaxError):  # it was typed at a prompt
            lines = (source := textwrap.dedent(inspect.getsource(base))).splitlines()
            for node, following in pairwise([*ast.parse(source).body[0].body, None]):  # type: ignore[attr-defined]
                if isinstance(node, ast.AnnAssign) and (doc := _doc_of(node, following, lines)):
                    docs[ast.unparse(node.target)] = " ".join(doc.split())
    return docs


def _doc_of(node: ast.AnnAssign, following: ast.stmt | None, lines: list[str]) -> str | None:
    if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
        return str(following.value.value)
    beside = lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :].decode()
    comments = (text.strip() for text in (beside, lines[node.lineno - 2]))
    return next((text[1:] for text in comments if text.startswith("#") and "type: ignore" not in text), None)


def help_text(
    kind: type[Config], defaults: dict[str, Any], tools: list[Flag], program: str | None, description: str
) -> str | None:
    """None if a field is nested or has one of tyro's annotations, which only tyro's own page shows rightly."""
    try:
        groups = flag_groups(kind, defaults) | {"settings from a file, and diagnosis": tools}
    except (_NotPlain, NameError):
        return None
    page = argparse.ArgumentParser(
        program,
        "%(prog)s [flags]",
        description,
        "The same command resumes a stopped run. A flag that is on can be turned off as --no-FLAG.",
        add_help=False,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=30),
    )
    for title, flags in groups.items():
        group = page.add_argument_group(title)
        for own in flags:
            meaning = f"{own.meaning} (default: {own.default})" if own.default else own.meaning
            group.add_argument(own.spelling, action="store_true", help=meaning.strip().replace("%", "%%"))
    return page.format_help().rstrip()
