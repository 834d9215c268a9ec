"""Tables without a header, with codes, in a competition's folder, and very wide."""

import numpy as np
import pytest
from harness import cli
from samples import jsonl_file, table_file
from table_files import BODY, HEADER, ROWS, encoded, workbook

import trainer
from trainer import InputError
from trainer.predict.recipe_file import read_recipe
from trainer.sources import limits


def train(data, out, *flags, code=0):
    cli("train", "tabular", "--data", data, "--steps", 20, "--out", out, *flags, code=code)


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
def test_no_header_gives_what_numbered_columns_give(separator, tmp_path):
    body = [[kind.replace(",", ""), *rest] for kind, *rest in BODY]
    expected = encoded(table_file(tmp_path / "a.csv", [list("1234"), *body]), label="1")
    assert encoded(table_file(tmp_path / "b.data", body, separator), label="1", header=False) == expected


def test_no_header_in_a_workbook_and_from_python(tmp_path):
    assert len(list(trainer.source(str(workbook(tmp_path / "a")), header=False))) == len(ROWS)
    assert next(iter(trainer.source(str(table_file(tmp_path / "a.csv", BODY)), header=False)))["4"] == BODY[0][3]


def test_a_missing_header_is_named_with_a_remedy_that_works(tmp_path, capsys):
    data = table_file(tmp_path / "a.csv", BODY)
    train(data, tmp_path / "run", "--label", "1", code=2)
    assert "--no-header" in capsys.readouterr().err
    train(data, tmp_path / "run", "--label", "1", "--no-header")
    trained = trainer.load(tmp_path / "run")
    whole = [row["probabilities"] for row in trained.predict(data)]
    unlabelled = table_file(tmp_path / "b.csv", [row[1:] for row in BODY])
    assert len(whole) == len(BODY) and [row["probabilities"] for row in trained.predict(unlabelled)] == whole


@pytest.mark.parametrize("names", [["kind", "2019", "2020", "2021"], ["kind", "400.5", "401.5", "402.5"]])
def test_columns_named_after_a_series_are_a_header(names, tmp_path, capsys):
    encoded(table_file(tmp_path / "a.csv", [names, *([kind, a, b, a] for kind, a, b, _ in BODY)]))
    assert "header" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "values",
    [
        ["113803", "373450", "330877", "PC 17599", "17463", "A/5 21171"],
        ["250.83", "276", "648", "V45", "8", "E888"],
        ["0", "1", "2", "3+"],
    ],
)
def test_codes_among_numbers_make_categories(values, tmp_path, capsys):
    rows = [[*HEADER, "code"], *([*row, values[n % len(values)]] for n, row in enumerate(BODY))]
    encoded(table_file(tmp_path / "a.csv", rows))
    assert len(read_recipe(tmp_path)["features"]["categories"]["code"]) == len(values)
    assert "'code' is read as categories" in capsys.readouterr().out


@pytest.mark.parametrize("slips", [["12o0"], ["12 kg", "15 kg"], ["<5", ">9000"]])
def test_slips_among_numbers_are_still_refused(slips, tmp_path):
    rows = [*ROWS, *(["007", "4.5", slip, "EU"] for slip in slips)]
    with pytest.raises(InputError, match=f"line 62: '{slips[0]}' stands in 'weight'"):
        encoded(table_file(tmp_path / "a.csv", rows))


WITH_IDS = [["id", *HEADER], *([f"r{n}", *row] for n, row in enumerate(BODY))]
INPUTS, LABELS = [[row[0], *row[2:]] for row in WITH_IDS], [row[:2] for row in WITH_IDS]
NEW = [INPUTS[0], *([f"new {row[0]}", *row[1:]] for row in INPUTS[1:9])]
COMPETITIONS = {
    "test without labels": {"train": WITH_IDS, "test": INPUTS[:9], "sample_submission": LABELS[:9]},
    "an example under any name": {"train": WITH_IDS, "test": INPUTS[:9], "gender_submission": LABELS[:9]},
    "empty labels": {"train": WITH_IDS, "test": [WITH_IDS[0], *([r[0], "", *r[2:]] for r in WITH_IDS[1:9])]},
    "labels by id": {"train_values": INPUTS, "train_labels": [LABELS[0], *LABELS[:0:-1]], "test_values": NEW},
    "labels beside train": {"train": INPUTS, "train_labels": LABELS, "test": NEW, "test_labels": LABELS[:9]},
    "labels in order": {"X_train": INPUTS, "y_train": [row[1:] for row in LABELS], "X_test": INPUTS[:9]},
}


@pytest.mark.parametrize("layout", COMPETITIONS)
def test_a_competitions_folder_gives_what_its_labelled_rows_give(layout, tmp_path):
    (folder := tmp_path / "competition").mkdir()
    for name, rows in COMPETITIONS[layout].items():
        table_file(folder / f"{name}.csv", rows)
    assert encoded(folder) == encoded(table_file(tmp_path / "clean.csv"))


def test_labels_that_do_not_match_the_rows_are_refused(tmp_path):
    (folder := tmp_path / "competition").mkdir()
    table_file(folder / "X_train.csv", INPUTS)
    table_file(folder / "y_train.csv", [row[1:] for row in LABELS[:-1]])
    with pytest.raises(InputError, match="Join them into one table"):
        encoded(folder)


def test_validation_data_that_was_asked_for_must_have_labels(tmp_path):
    with pytest.raises(InputError, match="no column 'kind' to score against"):
        encoded(table_file(tmp_path / "a.csv"), val_data=str(table_file(tmp_path / "b.csv", INPUTS)))


@pytest.mark.parametrize("form", ["plain", "quoted", "JSON Lines"])
def test_columns_past_the_limit_are_refused(form, tmp_path):
    names = ["kind", *(f"c{n}" for n in range(limits.COLUMNS))]
    if form == "JSON Lines":
        data = jsonl_file(tmp_path / "a.jsonl", [dict.fromkeys(names, n) for n in range(3)])
    else:
        quote = '"' * (form == "quoted")
        data = table_file(tmp_path / "a.csv", [[quote + name + quote for name in names], *[["1"] * len(names)] * 3])
    with pytest.raises(InputError, match=f"{limits.COLUMNS:,} columns"):
        encoded(data)


def test_a_wide_table_keeps_every_column(tmp_path):
    values = np.random.default_rng(0).uniform(1, 9, (20, 2500))
    rows = [["ab"[n % 2], *(f"{value:.3f}" for value in row)] for n, row in enumerate(values)]
    _, batch = encoded(table_file(tmp_path / "a.csv", [["kind", *(f"c{n}" for n in range(2500))], *rows]))
    assert len(batch["numbers"][0]) == 2500


def test_numbered_answers_are_no_numbers_with_a_unit(tmp_path, capsys):
    rows = [[*HEADER, "status"], *([*row, "2. Married" if n % 3 else "1. Single"] for n, row in enumerate(BODY))]
    encoded(table_file(tmp_path / "a.csv", rows))
    assert "unit" not in capsys.readouterr().err
