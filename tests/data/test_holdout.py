"""A holdout shares nothing with training, and a fingerprint covers every row."""

import json
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import toy
from harness import cli
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, TensorDataset

import trainer
from trainer.data.holdout import holdout_indices, scored_indices
from trainer.data.indexed import as_rows
from trainer.data.opening import fingerprint, open_data
from trainer.data.windows import overlap_of


def split(data, **fields):
    train, sets = open_data(toy.regression(train_data=data, val_data="holdout", **fields))
    return ([rows.row(at) for at in range(len(rows))] for rows in (train, sets[""]))


@given(st.integers(0, 2**32), st.integers(40, 300), st.integers(1, 4), st.integers(1, 30))
def test_equal_rows_and_groups_stay_on_one_side_and_every_class_is_trained(seed, size, copies, classes):
    draw = random.Random(seed)
    contents = [number for number in range(size) for _ in range(draw.randint(1, copies))]
    draw.shuffle(contents)
    groups, labels = [number // 2 for number in contents], [number // 2 % classes for number in contents]
    labels[0] = "rare"
    if len(set(labels)) >= len(set(groups)):
        return
    train, val = holdout_indices(len(contents), contents, groups, labels)
    assert sorted([*train, *val]) == list(range(len(contents))) and len(val) < len(train)
    assert {groups[at] for at in train}.isdisjoint(groups[at] for at in val)
    assert {labels[at] for at in train} == set(labels)


def test_a_tasks_repeated_rows_and_groups_do_not_leak():
    rows = [{"x": [float(number)], "patient": f"p{number // 5}"} for number in range(200)] * 3
    train, val = split(rows)
    assert len(val) == 60 and not [row for row in val if row in train]
    for groups in ("patient", [row["patient"] for row in rows]):
        train, val = split(rows, groups=groups)
        assert len(val) == 60 and {row["patient"] for row in train}.isdisjoint(row["patient"] for row in val)
    with pytest.raises(trainer.InputError, match="3 groups for 600 examples"):
        split(rows, groups=[1, 2, 3])


@given(st.integers(4, 40), st.integers(1, 20), st.sampled_from(["tensor", "pair", "channels first", "list"]))
def test_overlapping_windows_are_held_out_as_a_block_with_a_gap(length, stride, form):
    stride, series = min(stride, length - 2), torch.arange(4000)
    forms = {
        "tensor": lambda window: window,
        "pair": lambda window: (window, window[-1] + 1),
        "channels first": lambda window: torch.stack([window, window]),
        "list": lambda window: {"input_ids": window.tolist()},
    }
    train, val = split([forms[form](window) for window in series[: 200 * stride + length].unfold(0, length, stride)])

    def values(row):
        parts = row.values() if isinstance(row, dict) else row if isinstance(row, tuple) else [row]
        return {value for part in parts for value in torch.as_tensor(part).flatten().tolist()}

    assert len(val) == 20 and set().union(*map(values, train)).isdisjoint(set().union(*map(values, val)))


def test_rows_that_only_look_alike_are_no_windows():
    generator = torch.Generator().manual_seed(0)
    padded = torch.randint(1, 50, (300, 16), generator=generator) * (torch.arange(16) < 5)
    for data in (padded, torch.eye(10)[torch.arange(300) % 10 * 3 % 10], torch.zeros(300, 8), torch.randn(300, 4)):
        assert overlap_of(as_rows(TensorDataset(data))) == 0


def test_val_rows_are_spread_over_the_data():
    assert set(np.bincount(scored_indices(2000, 200) // 500)) <= set(range(30, 70))


@dataclass
class Row:
    label: int


class Labels(Dataset):
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.zeros(3), self.labels[index]


@pytest.mark.parametrize(
    "form", [Labels, lambda labels: [Row(label) for label in labels], lambda own: TensorDataset(torch.tensor(own))]
)
def test_one_changed_label_changes_the_fingerprint(form):
    labels = [0] * 2000
    prints = [fingerprint(as_rows(form(own))) for own in (labels, list(labels), [*labels[:777], 1, *labels[778:]])]
    assert prints[0] == prints[1] != prints[2]


def test_validation_on_the_training_data_is_said(tmp_path, capsys):
    task = toy.regression()
    trainer.train(replace(task, val_data=task.train_data), trainer.Config(out=tmp_path, steps=1))
    assert "the validation data is the training data" in capsys.readouterr().out


def table(path, rows, header="a,b,label"):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def validation(folder):
    return json.loads((folder / "model/training.json").read_text())["validation"]


def test_a_recipe_keeps_its_group_column_on_one_side_and_out_of_the_features(tmp_path):
    draw = random.Random(0)
    people = [(draw.gauss(0, 1), draw.gauss(0, 1), draw.choice("yn"), f"id{number}") for number in range(100)]
    data = table(
        tmp_path / "t.csv", [(a + 1e-4 * at, *rest) for a, *rest in people for at in range(7)], "a,b,label,who"
    )
    cli(
        "train",
        "tabular",
        "--data",
        data,
        "--label",
        "label",
        "--group-column",
        "who",
        "--steps",
        2,
        "--out",
        tmp_path / "run",
    )
    assert validation(tmp_path / "run")["val/count"] == 70
    assert (
        trainer.load(tmp_path / "run").predict(table(tmp_path / "new.csv", [(0.5, 0.5), (0.1, 0.2)], "a,b"))[0]["label"]
        in "yn"
    )


def test_the_best_step_is_not_picked_on_a_test_set(tmp_path):
    for name, size in (("train", 200), ("test", 33)):
        table(tmp_path / "data" / f"{name}.csv", [(np.sin(at), np.cos(at), "yn"[at % 2]) for at in range(size)])
    cli("train", "tabular", "--data", tmp_path / "data", "--label", "label", "--steps", 2, "--out", tmp_path / "run")
    assert validation(tmp_path / "run")["val/count"] == 20
