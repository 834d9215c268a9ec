"""Predictions and scores, as the command line prints them."""

import csv
import json
import sys
from typing import Any

from trainer.messages import printable, say

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def as_spreadsheet_text(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    risky = isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r")))
    return f"'{value}" if risky else value


def print_predictions(rows: list[dict[str, Any]], style: str | None, continues: bool) -> None:
    style = style or ("text" if "output" in rows[0] else "jsonl")
    if style == "csv":
        flat = [
            {key: value for key, value in row.items() if key != "probabilities"}
            | {f"p({name})": value for name, value in row.get("probabilities", {}).items()}
            for row in rows
        ]
        lines: list[Any] = [flat[0].keys(), *(row.values() for row in flat)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(as_spreadsheet_text, line) for line in lines)
        return
    for row in rows:
        if style == "jsonl":
            print(printable(json.dumps(row, ensure_ascii=False).replace("\x7f", "\\u007f")))
        elif "output" in row:
            say(row["input"] * continues + row["output"])
        else:
            say(f"{row['input']}: {row.get('label', row.get('value'))}")


def print_table(rows: list[list[str]]) -> None:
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
