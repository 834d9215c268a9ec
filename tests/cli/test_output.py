"""A command exits 0 only if its output was written, and that output is valid wherever it goes."""

import csv
import io
import json
import math
import os
import pty
import subprocess
import sys
from contextlib import redirect_stdout, suppress

import pytest
import samples
from harness import TOY, cli
from hypothesis import example, given
from hypothesis import strategies as st

from trainer.cli.output import print_json, print_predictions

ODD = "a\x89\x1b[31m\u2028b"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("output")
    (home / "t.csv").write_text("x,kind\n" + "".join(f"{n / 7:.2f},{ODD if n % 2 else 'é'}\n" for n in range(40)))
    cli("train", "tabular", "--data", home / "t.csv", "--label", "kind", "--steps", 3, "--out", home / "table")
    text = samples.text_file(home / "a.txt")
    cli("train", "lm", "--data", text, "--layers", 1, "--width", 16, "--context", 8, "--steps", 2, "--out", home / "lm")
    return home


@pytest.mark.parametrize(
    "words",
    [
        *(f"predict table t.csv --format {form}" for form in ("text", "jsonl", "csv")),
        *(f"{command} table {flag}" for command in ("evaluate", "inspect") for flag in ("", "--json")),
        "predict lm a --max-tokens 2",
        "train tabular --data t.csv --label kind --replay 1",
        "train lm --help",
        "--version",
    ],
)
def test_a_full_disk_under_the_output_is_an_error(words, home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    with open("/dev/full", "w") as full, redirect_stdout(full):
        cli(*words.split(), code=1)
    assert "cannot write the output: No space left on device" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_whose_lines_cannot_be_written_still_finishes(tmp_path):
    program = (
        f"import sys; sys.path[0] = {str(TOY.parent)!r}; import toy, trainer; trainer.main(toy.build, toy.ToyConfig)"
    )
    with open("/dev/full", "w") as full:
        assert subprocess.run([sys.executable, "-c", program, "--out", tmp_path], stdout=full).returncode == 0
    assert (tmp_path / "model").exists()


@given(st.text(st.characters(exclude_categories=())), st.sampled_from(["utf-8", "ascii", "cp1252"]))
@example(ODD, "utf-8")
def test_json_is_valid_for_any_label_in_any_encoding(label, encoding):
    with redirect_stdout(out := io.TextIOWrapper(io.BytesIO(), encoding)):
        print_json({"label": label, "value": math.nan}, indent=None)
    (line,) = out.buffer.getvalue().decode(encoding).splitlines()
    assert json.loads(line) == json.loads(json.dumps({"label": label, "value": None})) and "\x1b" not in line


def test_csv_keeps_a_label_in_a_file_and_shows_it_as_text_on_a_terminal():
    rows = [{"input": "a\rb", "label": ODD}, {"input": "c", "label": "d", "remarks": "e"}]
    with redirect_stdout(out := io.StringIO(newline="")):
        print_predictions(rows, "csv", False)
    assert list(csv.DictReader(io.StringIO(out.getvalue(), newline=""))) == [{"remarks": ""} | row for row in rows]
    ours, theirs = pty.openpty()
    with open(theirs, "w", encoding="utf-8") as terminal, redirect_stdout(terminal):
        print_predictions(rows, "csv", False)
    shown = b""
    with suppress(OSError):
        while part := os.read(ours, 1000):
            shown += part
    os.close(ours)
    assert b"\\x1b[31m" in shown and b"\x1b" not in shown
