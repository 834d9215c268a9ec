"""--branch-from and --cooldown."""

import json
import shutil
from dataclasses import replace

import pytest
import samples
import toy
from harness import assert_identical, checkpoints, cli, contents, curve, events, rewound

import trainer


def trunk_in(folder, **settings):
    every = {"log_every": 1, "eval_every": 2, "save_every": 2, "keep": 9}
    config = toy.ToyConfig(out=folder / "trunk", steps=10, warmup=2, schedule="constant", **every | settings)
    toy.train(config)
    return config, config.out / "checkpoints" / "step-00000004"


@pytest.mark.parametrize("settings", [{}, {"stream": True, "ema": 0.9}])
def test_a_cooled_branch_is_the_run_that_had_that_schedule_from_its_start(settings, tmp_path, capsys):
    config, checkpoint = trunk_in(tmp_path, **settings)
    before, branch = contents(config.out), replace(config, out=tmp_path / "branch", steps=None, warmup=None)
    toy.train(branch := replace(branch, branch_from=checkpoint, cooldown=4))
    assert contents(config.out) == before and "warning" not in capsys.readouterr().err
    toy.train(whole := replace(config, out=tmp_path / "whole", steps=8, cooldown=4))
    assert_identical(branch.out, whole.out)
    assert curve(branch.out, "train/lr")[3:] == pytest.approx([config.lr * share for share in (1, 1, 0.75, 0.5, 0.25)])
    assert [event.step for event in events(branch.out).Scalars("train/loss")] == list(range(1, 9))

    shutil.rmtree(config.out)
    for step in (4, 6):
        toy.train(replace(branch, out=rewound(branch.out, tmp_path / f"resumed-{step}", step)))
        assert_identical(tmp_path / f"resumed-{step}", whole.out)


def test_what_would_not_be_that_run_is_refused_and_can_be_mended(tmp_path):
    config, checkpoint = trunk_in(tmp_path)
    branch = replace(config, out=tmp_path / "branch", branch_from=checkpoint, cooldown=2, steps=6)
    for changes, words in (
        ({"lr": 0.5}, "--lr was"),
        ({"steps": 5}, "needs at least 6"),
        ({"schedule": "cosine"}, "Add --schedule constant"),
        ({"branch_from": tmp_path}, "is no checkpoint"),
        ({"out": config.out}, "is no branch"),
        ({"out": config.out, "fresh": True}, "would move aside"),
        ({"out": config.out, "fresh": True, "branch_from": config.out}, "would move aside"),
        ({"schedule": "wsd"}, "--schedule was constant"),
    ):
        with pytest.raises(trainer.InputError, match=words):
            toy.train(replace(branch, **changes))
    toy.train(later := replace(branch, branch_from=config.out, steps=12))
    assert checkpoints(branch.out) == [10, 12]
    with pytest.raises(trainer.InputError, match="that branched from"):
        toy.train(replace(later, branch_from=checkpoint))


def test_a_rate_that_would_jump_needs_allow_change(tmp_path):
    config, checkpoint = trunk_in(tmp_path, cooldown=5)
    toy.train(branch := replace(config, out=tmp_path / "early", branch_from=checkpoint, cooldown=2, steps=None))
    with pytest.raises(trainer.InputError, match="it would jump"):
        toy.train(late := replace(branch, out=tmp_path / "late", branch_from=config.out))
    toy.train(replace(late, allow_change=True))
    changes = json.loads((late.out / "config.json").read_text())["changes"]
    assert {change["setting"] for change in changes} == {"--steps", "--cooldown"}


def test_a_branch_has_the_settings_of_its_checkpoint(tmp_path):
    config, checkpoint = trunk_in(tmp_path)
    toy.train(later := replace(config, lr=config.lr / 2, steps=12, allow_change=True))
    toy.train(replace(config, out=tmp_path / "same", branch_from=checkpoint))
    with pytest.raises(trainer.InputError, match="--lr was"):
        toy.train(replace(later, out=tmp_path / "other", branch_from=checkpoint, allow_change=False))


def test_a_recipe_branches_with_its_vocabulary(tmp_path):
    command = ["train", "lm", "--data", samples.text_file(tmp_path / "a.txt"), "--layers", 1, "--width", 16]
    command += ["--context=8", "--schedule=constant", "--warmup=1", "--log-every=1", "--eval-every=2", "--val-rows=4"]
    cli(*command, "--steps", 4, "--out", tmp_path / "trunk")
    cli(*command, "--branch-from", tmp_path / "trunk", "--cooldown", 3, "--out", tmp_path / "branch")
    cli(*command, "--steps", 7, "--cooldown", 3, "--out", tmp_path / "whole")
    assert_identical(tmp_path / "branch", tmp_path / "whole")
