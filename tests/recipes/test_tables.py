"""A table as people save it gives what the clean one gives, or a message with the file, the line and the cause."""

import csv
import io
import itertools
import unicodedata

import numpy as np
import pytest
from data_files import read
from harness import cli, curve
from hypothesis import given
from hypothesis import strategies as st
from samples import jsonl_file, table_file
from table_files import BODY, HEADER, ROWS, encoded, workbook

import trainer
from trainer import InputError
from trainer.predict.recipe_file import read_recipe
from trainer.sources.numbers import readings


def mapped(change):
    return [HEADER, *([change(cell) for cell in row] for row in BODY)]


SPELLINGS = itertools.cycle(["EU", "eu", "EU.", "ＥＵ"])
SAVED = {
    "semicolons and decimal commas": lambda p: table_file(
        p, mapped(lambda c: c.replace(".", ",")), ";", "\r\n", "cp1252"
    ),
    "quoted decimal commas": lambda p: table_file(p, mapped(lambda c: c.replace(".", ","))),
    "thousands marks": lambda p: table_file(p, [HEADER, *([k, a, f"{int(b):,}", s] for k, a, b, s in BODY)]),
    "Unicode text": lambda p: table_file(p.with_suffix(".txt"), ROWS, "\t", "\r\n", "utf-16"),
    "pipes and old Mac line ends": lambda p: table_file(p, ROWS, "|", "\r", "utf-8-sig"),
    "sep line": lambda p: table_file(p, [["sep=", ""], *ROWS], ";"),
    "titles and empty rows": lambda p: table_file(
        p, [["Survey", "", "", ""], ["On:", "1 May"], [], HEADER, [""] * 4, *BODY, []]
    ),
    "totals and a note": lambda p: table_file(p, [*ROWS, ["Total", "", "12345", ""], ["Source: us", "", "", ""]]),
    "totals row": lambda p: table_file(p, [*ROWS, ["Total", "", "12345", ""]]),
    "repeated header": lambda p: table_file(p, [*ROWS[:20], HEADER, *ROWS[20:]]),
    "trailing commas": lambda p: table_file(p, [HEADER, *([*row, ""] for row in BODY)]),
    "stray spaces": lambda p: table_file(p, [[f" {cell}\xa0 " for cell in row] for row in ROWS]),
    "other case and order": lambda p: table_file(p, [row[::-1] for row in [[name.upper() for name in HEADER], *BODY]]),
    "decomposed accents": lambda p: table_file(p, mapped(lambda cell: unicodedata.normalize("NFD", cell))),
    "pandas index": lambda p: table_file(p, [["", *HEADER], *([str(n), *row] for n, row in enumerate(BODY))]),
    "id and constant": lambda p: table_file(
        p, [[*HEADER, "ref", "year"], *([*r, f"x{n}", "2020"] for n, r in enumerate(BODY))]
    ),
    "a category typed another way": lambda p: table_file(p, mapped(lambda c: next(SPELLINGS) if c == "EU" else c)),
    "xlsx": workbook,
    "JSON Lines": lambda p: jsonl_file(
        p.with_suffix(".jsonl"), [dict(zip(HEADER, (k, float(a), int(b), s), strict=True)) for k, a, b, s in BODY]
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_what_the_clean_table_gives(form, tmp_path):
    clean = encoded(table_file(tmp_path / "clean.csv"))
    assert clean[0] == ["007", "Müller", "Zoë, Jr"] and {ids[0] for ids in clean[1]["categories"]} == {1, 2, 3}
    assert encoded(SAVED[form](tmp_path / "saved.csv")) == clean


cells = st.text(st.sampled_from('ab1 ,;|\t"\né'), max_size=6).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=12), st.sampled_from(",;\t|"), st.booleans())
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, quote_all):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL if quote_all else 0)
    writer.writerows([("a", "b", "c"), *rows])
    (path := tmp_path_factory.mktemp("csv") / "a.csv").write_bytes(text.getvalue().encode())
    assert [tuple(row.values()) for row in read(path)] == rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5", {",": 1.5}),
        ("1,234", {".": 1234, ",": 1.234}),
        ("0,123", {",": 0.123}),
        ("1.234,5", {",": 1234.5}),
        ("-$1,234.50", {".": -1234.5}),
        ("(1 234)", {".": -1234, ",": -1234}),
        ("−1.5e-3", {".": -0.0015}),
        ("12 %", {".": 12, ",": 12}),
        *((text, {}) for text in ("1,2,3", "inf", "1_000", "2024-01-02", "1e999")),
    ],
)
def test_numbers_as_they_are_spelt(text, expected):
    assert readings(text) == expected


def with_row(number, row):
    return [*ROWS[: number - 1], row, *ROWS[number:]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_row(40, ["007", "4.5", "heavy", "EU"]), "line 40: 'heavy' stands in 'weight'.*--categorical"),
        (with_row(40, ["007", "4,5", "1000", "EU"]), "line 40: '4,5' stands in 'length'"),
        (with_row(40, ["007", "4.5"]), "line 40: the row has 2 cell"),
        (with_row(40, ["007", "4", "5", "1000", "EU"]), "line 40: the row has 5 cell"),
        (with_row(61, ["007", "4.5", "1000", '"EU']), "line 61: a quote opens"),
        (with_row(40, ["NA", "4.5", "1000", "EU"]), "line 40: the label 'NA' may be a class or a missing value"),
        (with_row(1, ["kind", "size", "Size", "site"]), "line 1: 2 columns are named 'size'"),
        ([["kind", "weight"], *([k, f"{int(b) + 1000:,}"] for k, _, b, _ in BODY)], r"line 2: .* may be .*--decimal"),
        ([row[1:3] for row in BODY], "line 1: .*no header"),
        ([HEADER], "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(rows, message, tmp_path):
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        encoded(table_file(tmp_path / "a.csv", rows))


def test_flags_settle_the_doubts(tmp_path):
    path = table_file(tmp_path / "a.csv", with_row(40, ["NA", "4.5", "heavy", "EU"]))
    assert len(encoded(path, missing=("NA", "heavy"))[0]) == 3
    assert "NA" in encoded(path, missing=("",), ignore=("Weight",))[0]
    path = table_file(
        tmp_path / "b.csv", [["kind", "x"], *([k, f"{n % 5 + 1},{n:03d}"] for n, (k, *_) in enumerate(BODY))], ":"
    )
    assert encoded(path, separator=":", decimal="comma")[0] == ["007", "Müller", "Zoë, Jr"]


def test_a_type_that_changes_late_is_not_missed(tmp_path):
    path = table_file(tmp_path / "a.csv", [HEADER, *BODY * 200, ["007", "4.5", "12kg", "EU"]])
    with pytest.raises(InputError, match="line 12002: '12kg'"):
        encoded(path)


def test_a_wrong_label_lists_the_columns(tmp_path, capsys):
    cli(
        "train",
        "tabular",
        "--data",
        table_file(tmp_path / "a.csv"),
        "--label",
        "knid",
        "--out",
        tmp_path / "run",
        code=2,
    )
    assert "kind, length, weight, site. Did you mean kind?" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_statistics_come_from_training_alone_and_gaps_and_new_categories_are_handled(tmp_path):
    train = table_file(tmp_path / "train.csv", with_row(5, ["007", "", "NA", ""]))
    val = table_file(tmp_path / "val.csv", [["Site", "Kind", "weight", "length"], ["Mars", "007", "9999999", "NA"]])
    cli(
        "train",
        "tabular",
        "--data",
        train,
        "--val-data",
        val,
        "--label",
        "kind",
        "--steps",
        5,
        "--out",
        tmp_path / "run",
    )
    fitted = read_recipe(tmp_path / "run" / "model")["features"]
    assert fitted["numbers"]["weight"]["mean"] == pytest.approx(np.mean([int(row[2]) for row in BODY[:3] + BODY[4:]]))
    assert "mars" not in fitted["categories"]["site"] and np.isfinite(curve(tmp_path / "run", "val/loss")).all()


def test_regression_predicts_in_the_labels_own_units(tmp_path):
    cli(
        "train",
        "tabular",
        "--data",
        table_file(tmp_path / "a.csv"),
        "--label",
        "length",
        "--steps",
        150,
        "--out",
        tmp_path / "run",
    )
    assert curve(tmp_path / "run", "val/mae")[-1] < 0.5
    (found,) = trainer.load(tmp_path / "run").predict({"kind": "Zoë, Jr", "weight": 2000, "site": "EU"})
    assert found["value"] == pytest.approx(8.25, abs=0.7)


@pytest.mark.slow
def test_penguins_with_the_defaults(real_data, tmp_path):
    cli("train", "tabular", "--data", real_data / "penguins.csv", "--label", "species", "--out", tmp_path)
    assert curve(tmp_path, "val/accuracy")[-1] >= 0.95


def test_a_stray_quote_is_text_and_never_swallows_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tn\n"Hi" she said\t1\n"a ""b"""\t2\n')
    assert [row["text"] for row in read(path)] == ['"Hi" she said', 'a "b"']
    path.write_text('text\tn\n"Great film\t1\nfine\t2\nthe "best" ever\t3\nok\t4\n')
    with pytest.raises(InputError, match="line 2: a stray quote"):
        read(path)


@pytest.mark.parametrize("header", ["# of rooms,b,x,y", ",,x,y", "# made by a, b, c, d, e\na,b,x,y"])
def test_an_unusual_header_is_still_the_header(header, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}\n1,k,3,4\n5,l,7,8\n")
    assert [row["x"] for row in read(tmp_path / "a.csv")] == ["3", "7"]


def test_new_rows_are_read_as_the_training_rows_were(tmp_path, capsys):
    rows = [["kind", "price", "share", "grade"], *([["low", "8", "1,5", "1"], ["high", "8.500", "1,5", "2"]] * 15)]
    rows[1][2] = "2,5"
    words = ["--data", table_file(tmp_path / "a.tsv", rows, "\t"), "--label", "kind", "--steps", 30]
    cli("train", "tabular", *words, "--categorical", "grade", "--out", tmp_path / "run")
    model = trainer.load(tmp_path / "run")
    new = table_file(tmp_path / "b.csv", [rows[0][1:], ["8.500", "1", "2"]], ":")
    expected = model.predict({"price": 8500, "share": 1, "grade": "2.0"})[0]["probabilities"]
    assert model.predict(new, separator=":")[0]["probabilities"] == expected
    model.predict({"price": 8, "share": 1, "grade": 3})
    assert capsys.readouterr().out.count("were not in training") == 1


def test_missing_also_applies_to_cells_that_are_numbers(tmp_path):
    path = jsonl_file(
        tmp_path / "a.jsonl", [{"kind": "ab"[n % 2], "x": -999 if n % 5 == 0 else n % 3} for n in range(30)]
    )
    assert np.abs(encoded(path, missing=("-999",))[1]["numbers"]).max() < 1.5


@pytest.mark.parametrize("flags", [[], ["--categorical", "length"]])
def test_numbers_with_a_unit_do_not_become_categories_without_a_warning(flags, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("length,age,kind\n" + "".join(f"{n % 9}.5 mm,{n % 7},{n % 2}\n" for n in range(40)))
    cli(
        "train",
        "tabular",
        "--data",
        tmp_path / "a.csv",
        "--label",
        "kind",
        "--steps",
        1,
        "--out",
        tmp_path / "a",
        *flags,
    )
    assert ("'length' holds numbers with the unit 'mm'" in capsys.readouterr().err) != bool(flags)
