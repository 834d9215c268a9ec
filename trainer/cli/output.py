"""Predictions and scores, as the command line prints them."""

import codecs
import csv
import io
import json
import math
import re
import sys
from typing import Any

from trainer.errors import InputError
from trainer.messages import printable, say, write, write_line

_LEFT_RAW_BY_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def as_spreadsheet_text(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")))
    return f"'{value}" if risky else value


def print_predictions(rows: list[dict[str, Any]], style: str | None, continues: bool) -> None:
    if not rows:
        raise InputError("the inputs hold nothing to predict. Give images, tables with rows, texts or prompts")
    style = style or ("text" if "output" in rows[0] else "jsonl")
    if style == "csv":
        _print_csv(rows)
        return
    for row in rows:
        if style == "jsonl":
            print_json(row, indent=None)
        elif "output" in row:
            say(row["input"] * continues + row["output"])
        elif "labels" in row:
            say(f"{row['input']}: {', '.join(row['labels'])}")
        else:
            say(f"{row['input']}: {row.get('label', row.get('value'))}")


def print_json(value: Any, indent: int | None = 1) -> None:
    """Valid in any encoding, and with nothing in it that drives a terminal or looks like the end of a line."""
    is_utf8 = codecs.lookup(getattr(sys.stdout, "encoding", None) or "utf-8").name == "utf-8"
    text = json.dumps(_with_nulls(value), indent=indent, ensure_ascii=not is_utf8)
    write(_LEFT_RAW_BY_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n", sys.stdout)


def _with_nulls(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_nulls, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_csv(rows: list[dict[str, Any]]) -> None:
    flat = [
        {key: ", ".join(value) if key == "labels" else value for key, value in row.items() if key != "probabilities"}
        | {f"p({name})": value for name, value in row.get("probabilities", {}).items()}
        for row in rows
    ]
    names = list(dict.fromkeys(name for row in flat for name in row))
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in flat)]
    for cells in lines:
        csv.writer(line := io.StringIO()).writerow(map(as_spreadsheet_text, cells))
        text = line.getvalue().removesuffix("\r\n")
        if sys.stdout is None or sys.stdout.isatty():
            write_line(text, sys.stdout)
            continue
        try:
            write(f"{text}\n", sys.stdout)
        except UnicodeEncodeError as error:
            raise InputError(
                f"{error.object[error.start : error.end]!r} cannot be written as {error.encoding}. "
                "Give --format jsonl, or set PYTHONIOENCODING=utf-8"
            ) from None


def print_table(rows: list[list[str]]) -> None:
    rows = [[printable(text).replace("\n", "\\n") for text in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        say("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())


def shown(value: Any) -> str:
    return (
        "-"
        if value is None
        else format(value, ".4f" if 0.01 <= abs(value) < 1000 else ",.6g")
        if isinstance(value, float)
        else str(value)
    )


def print_scores(scores: dict[str, Any]) -> None:
    print_table([[name, shown(value)] for name, value in scores.items() if name != "classes"])
    if classes := scores.get("classes"):
        columns = list(next(iter(classes.values())))
        say("")
        print_table([["class", *columns], *([name, *map(shown, row.values())] for name, row in classes.items())])
