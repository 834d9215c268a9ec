"""Dates become features, however they are spelt, also in an ONNX graph."""

import random
from datetime import datetime, timedelta

import numpy as np
import onnxruntime
import pytest
from harness import cli
from hypothesis import given
from hypothesis import strategies as st
from samples import table_file
from table_files import encoded

import trainer
from trainer.recipes.tabular.dates import date_readings

SPELLINGS = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%B %d, %Y", "%a, %d %b %Y"]
CLOCKS = ["T%H:%M:%S", " %H:%M:%S.000+02:00", "T%H:%M:%SZ", " %I:%M:%S %p"]
MOMENTS = [datetime(2019, 1, 1) + timedelta(minutes=n) for n in random.Random(0).sample(range(2_000_000), 600)]


def shop(path, spelling, moments=MOMENTS):
    rows = [[moment.strftime(spelling), "closed" if moment.weekday() > 4 else "open"] for moment in moments]
    return table_file(path, [["when", "kind"], *rows])


@given(st.datetimes(datetime(1000, 1, 1)), st.sampled_from(SPELLINGS), st.sampled_from(CLOCKS))
def test_what_strftime_writes_is_read_back(moment, spelling, clock):
    order = "month first" if spelling.startswith("%m") else "day first"
    assert date_readings(moment.strftime(spelling + clock))[order] == moment.replace(microsecond=0)


@pytest.mark.parametrize("text", ["1.2.10", "2021-02-30", "20-30-40", "555-12-3456", "20210304", "12 abc 2021", "May"])
def test_what_is_no_date(text):
    assert not date_readings(text)


@pytest.mark.parametrize("spelling", [*SPELLINGS[1:], "%m/%d/%y"])
def test_each_spelling_gives_the_same_features(spelling, tmp_path):
    assert encoded(shop(tmp_path / "a.csv", spelling)) == encoded(shop(tmp_path / "b.csv", SPELLINGS[0]))


def test_an_order_that_the_table_does_not_show_is_not_guessed(tmp_path, capsys):
    rows = [[f"{n % 3 + 1}/{n % 4 + 4}/2021", "ab"[n % 2]] for n in range(40)]
    _, batch = encoded(table_file(tmp_path / "a.csv", [["when", "kind"], *rows]))
    assert "may have the day or the month first" in capsys.readouterr().err and batch["numbers"][0] == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("dates")
    data = shop(home / "shop.csv", "%m/%d/%Y %H:%M")
    data.write_text(data.read_text() + ",open\n" * 10)
    cli("train", "tabular", "--data", data, "--label", "kind", "--steps", 40, "--out", home / "run")
    return home / "run"


def test_the_weekday_is_learnt_and_new_rows_keep_the_order_of_training(run):
    rows = [{"when": when} for when in ("2021-06-05 12:00", "2021-05-06 12:00", "6/5/2021 12:00")]
    assert [row["label"] for row in trainer.load(run).predict(*rows)] == ["closed", "open", "closed"]


@pytest.mark.parametrize(
    "texts",
    [
        ["2020-02-29", "2000-03-01", "1900-03-01", "1969-12-31"],
        ["2021-01-31T23:59:59.5", "2020-12-01 07:30", "", "2022-02-28"],
        [""],
    ],
)
def test_an_onnx_graph_reads_iso_dates(texts, run):
    if not (folder := run.parent / "onnx").exists():
        cli("export", run, folder, "--format", "onnx")
    (found,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"when": np.array(texts)})
    rows = trainer.load(run).predict(*({"when": text} for text in texts))
    expected = [[row["probabilities"][name] for name in ("closed", "open")] for row in rows]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
