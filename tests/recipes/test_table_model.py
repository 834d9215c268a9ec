"""The `tabular` recipe's ensemble, the step that it ends with, and its defaults."""

import re
import shutil

import numpy as np
import pytest
import torch
from harness import RELEASE_1, cli, lines, weights
from samples import table_file

import trainer
from trainer.predict.recipe_file import read_recipe
from trainer.recipes.tabular.ensemble import TabularEnsemble
from trainer.recipes.tabular.ramps import fit_ramps


def noisy(path):
    values = np.random.default_rng(0).normal(size=(150, 9))
    return table_file(path, [[*"abcdefgh", "y"], *([f"{value:.2f}" for value in row] for row in values)])


@pytest.mark.parametrize("final", ["best", "last"])
def test_the_step_that_becomes_the_model(final, tmp_path):
    flags = ["--label", "y", "--steps", 200, *(["--final", "last"] if final == "last" else [])]
    cli("train", "tabular", "--data", noisy(tmp_path / "a.csv"), *flags, "--out", tmp_path / "run")
    losses = {line["step"]: line["val/loss"] for line in lines(tmp_path / "run") if "val/loss" in line}
    expected, trained = min(losses, key=losses.get) if final == "best" else 200, trainer.load(tmp_path / "run")
    assert min(losses.values()) < 0.8 * losses[200]
    assert trained.step == expected and trained.evaluate()["loss"] == pytest.approx(losses[expected])


def test_the_score_stands_beside_the_baselines(tmp_path, capsys):
    train = table_file(
        tmp_path / "a.csv", [["x", "y", "kind"], *([str(n % 5), "13"[n % 2], "aab"[n % 3]] for n in range(30))]
    )
    val = table_file(
        tmp_path / "b.csv", [["x", "y", "kind"], *(["1", y, kind] for y, kind in zip("2226", "abbb", strict=True))]
    )
    common = ["train", "tabular", "--data", train, "--val-data", val, "--steps", 2]
    cli(*common, "--label", "kind", "--out", tmp_path / "classes")
    assert "against 25.0% for always answering 'a'" in capsys.readouterr().out
    cli(*common, "--label", "y", "--task", "regression", "--out", tmp_path / "numbers")
    rmse = re.search(r"RMSE (\S+) and MAE \S+, against 2 and 1 for always answering the mean", capsys.readouterr().out)
    errors = [row["value"] for row in trainer.load(tmp_path / "numbers").predict(val)] - np.array([2, 2, 2, 6])
    assert float(rmse[1]) == pytest.approx(np.sqrt(np.square(errors).mean()), rel=1e-3)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_ensemble_answers_with_the_mean_of_members_that_differ(outputs):
    model = TabularEnsemble(2, 3, outputs, 2, 16, 0.0, [(0, -1.0, 1.0, 0.5)])
    inputs = torch.randn(5, 2), torch.randint(4, (5, 1))
    members, answer = model(*inputs, each_member=True), model(*inputs)
    assert not torch.allclose(members[0], members[1])
    if outputs > 1:
        members, answer = members.softmax(2), answer.softmax(1)
    torch.testing.assert_close(answer, members.mean(0))


def test_a_ramp_lies_where_the_label_jumps_and_none_in_noise():
    numbers = np.stack([np.arange(400.0), np.random.default_rng(0).permutation(400)], 1)
    steep = [ramp[:3] for ramp in fit_ramps(numbers, (numbers[:, 0] > 70).astype(int), True) if ramp[2] - ramp[1] == 1]
    assert steep == [(0, 70, 71)]


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE_1 / "stopped", tmp_path / "home"))
    return "stored/tabular"


def test_init_from_a_release_1_run_keeps_its_model(old, tmp_path):
    cli("train", "tabular", "--data", "data/table.csv", "--init-from", old, "--steps", 1, "--out", tmp_path / "run")
    assert read_recipe(tmp_path / "run" / "model")["settings"]["arch"] == "mlp"
    assert weights(tmp_path / "run").keys() == trainer.load(old).weights.keys()


def test_a_batch_that_was_split_for_another_default_is_refused_with_the_size_that_fits(tmp_path, capsys):
    flags = ["--label", "kind", "--steps", 1, "--micro-batch-size", 8, "--grad-accum", 4]
    cli("train", "tabular", "--data", table_file(tmp_path / "a.csv"), *flags, "--out", tmp_path / "run", code=2)
    assert "--batch-size 32 would work" in capsys.readouterr().err
