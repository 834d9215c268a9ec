"""Any file that the trainer writes and reads again may be cut, zeroed, emptied or gone."""

import itertools
import json
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import samples
import torch
import toy
from harness import assert_identical, assert_same_weights, checkpoints, cli, events, points, rewound
from safetensors.torch import load_file, save_file
from toy import ToyConfig

import trainer
from trainer import InputError, TrainerError
from trainer.checkpoint.uploads import Uploads
from trainer.recipes.lm import task as lm
from trainer.recipes.lm.config import LMConfig
from trainer.run.final_model import write_final_model

WAYS = ["cut", "zeroed", "emptied", "gone"]


def damage(path, how):
    content = path.read_bytes()
    half = len(content) // 2
    if how == "gone":
        path.unlink()
    else:
        with path.open("r+b") as file:
            file.write(
                {"cut": content[:half], "zeroed": content[:half].ljust(len(content), b"\0"), "emptied": b""}[how]
            )
            file.truncate()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    home = tmp_path_factory.mktemp("damage")
    shape = {"layers": 1, "width": 16, "context": 16, "batch_size": 4, "val_rows": 4}
    config = LMConfig(data=str(samples.text_file(home / "a.txt")), out=home / "run", steps=8, log_every=1, **shape)
    config = replace(config, save_every=4, eval_every=4)
    trainer.train(lm.build, config)
    return config


@pytest.mark.slow
@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("name", ["config.json", "assets/recipe.json", "tensorboard/*", "checkpoints/*8/state.json"])
def test_a_stopped_run_mends_it_and_ends_the_same(name, how, config, tmp_path, capsys):
    folder = rewound(config.out, tmp_path / "run", 8 if name.startswith("checkpoints") else 4)
    damage(next(folder.glob(name)), how)
    trainer.train(lm.build, replace(config, out=folder))
    assert_identical(folder, config.out)
    assert (folder / "model" / "recipe.json").read_text() == (config.out / "model" / "recipe.json").read_text()
    assert [point.step for point in events(folder).Scalars("train/loss")] == list(range(1, 9))
    assert name.partition("/")[0] in capsys.readouterr().err or name.startswith("tensorboard")


@pytest.mark.parametrize("how", WAYS)
def test_lost_metrics_are_named_and_change_neither_the_model_nor_the_best_step(how, config, tmp_path, capsys):
    folder = rewound(config.out, tmp_path / "run", 8)
    whole = (folder / "metrics.jsonl").read_bytes()
    damage(folder / "metrics.jsonl", how)
    cli("inspect", folder)
    assert "metrics.jsonl has lost" in capsys.readouterr().out
    with pytest.raises(InputError, match="finds its best step again"):
        trainer.load(folder, "best")
    trainer.train(lm.build, replace(config, out=folder))
    assert "metrics.jsonl has lost" in capsys.readouterr().err
    assert_same_weights(folder, config.out)
    assert trainer.load(folder, "best").step == trainer.load(config.out, "best").step
    ours, theirs = (json.loads((run / "model" / "training.json").read_text()) for run in (folder, config.out))
    assert ours["validation"] == theirs["validation"]
    (folder / "metrics.jsonl").write_bytes(whole)
    assert points(folder) == points(config.out)


@pytest.mark.slow
@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("name", ["model.safetensors", "training.json", "recipe.json"])
def test_a_damaged_model_is_seen_by_every_command_and_the_run_writes_it_anew(name, how, config, tmp_path, capsys):
    folder = shutil.copytree(config.out, tmp_path / "run")
    damage(folder / "model" / name, how)
    cli("inspect", folder)
    assert re.search(f"model/ is damaged: {name}", capsys.readouterr().out)
    if (name, how) != ("training.json", "gone"):  # as after a kill during an upload, the checkpoint serves
        cli("predict", folder, "a", code=2)
        with pytest.raises(InputError, match=name):
            trainer.train(lm.build, replace(config, out=tmp_path / "new", init_from=folder))
        assert "give that run's command again" in capsys.readouterr().err
    trainer.train(lm.build, replace(config, out=folder))
    assert (folder / "model" / name).read_bytes() == (config.out / "model" / name).read_bytes()


@pytest.mark.parametrize("how", WAYS)
def test_each_file_of_an_export_is_named(how, config, tmp_path, capsys):
    whole = trainer.load(config.out).export(tmp_path / "whole", format="transformers")
    for name in {path.name for path in whole.iterdir()} - {"README.md"}:
        damage((folder := shutil.copytree(whole, tmp_path / f"without {name[::-1]}")) / name, how)
        capsys.readouterr()
        try:
            said = trainer.load(folder).predict("a", max_tokens=2) and capsys.readouterr().err
        except InputError as error:
            said = str(error)
        assert name in said and "export" in said


def test_a_model_that_was_edited_on_purpose_loads(config, tmp_path):
    folder = shutil.copytree(config.out, tmp_path / "run")
    weights = {name: value * 2 for name, value in load_file(folder / "model" / "model.safetensors").items()}
    save_file(weights, folder / "model" / "model.safetensors")
    trainer.train(lm.build, replace(config, out=folder))
    torch.testing.assert_close(trainer.load(folder).weights, weights, rtol=0, atol=0)


def test_without_any_config_the_message_leads_to_the_weights(config, tmp_path):
    folder = rewound(config.out, tmp_path / "run", 4)
    (folder / ".config.json").unlink()
    damage(folder / "config.json", "cut")
    with pytest.raises(InputError, match="not valid JSON") as refusal:
        trainer.train(lm.build, replace(config, out=folder))
    weights = str(refusal.value).rpartition("--init-from ")[2]
    assert trainer.train(lm.build, replace(config, out=tmp_path / "new", init_from=weights)).step == 8


@pytest.mark.parametrize("how", WAYS)
def test_a_cache_that_is_damaged_during_a_run_is_never_trained_on(how, config, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))

    def build(*given):
        def loss(model, batch):
            if toy.Faults.step == 6 and (caches := list(tmp_path.glob("cache/tokens-*/rows.arrow"))):
                damage(caches[0], how)
            return task.loss(model, batch)

        return replace(task := lm.build(*given), loss=loss)

    own = replace(config, out=tmp_path / "run")
    if how == "gone":
        toy.train(own, build)
    else:
        with pytest.raises(TrainerError, match=r"data cache .* changed during the run"):
            toy.train(own, build)
        trainer.train(lm.build, own)
    assert_identical(own.out, config.out)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_folder_that_is_moved_during_the_run_is_named(is_replaced, tmp_path):
    def loss(model, batch):
        if toy.Faults.step == 7:
            (tmp_path / "run").rename(tmp_path / "moved")
            (tmp_path / "run").mkdir() if is_replaced else None
        return toy.loss(model, batch)

    config = ToyConfig(out=tmp_path / "run", background_save=False)
    with pytest.raises(TrainerError, match="was moved or deleted during the run"):
        toy.train(config, lambda config: replace(toy.build(config), loss=loss))
    assert checkpoints(tmp_path / "moved") == [5] and not list(tmp_path.glob("run/*"))
    toy.train(replace(config, out=tmp_path / "moved"))
    assert_identical(tmp_path / "moved", toy.train(replace(config, out=tmp_path / "reference")).folder)


@pytest.mark.parametrize(("lost", "said"), [("run", "was moved"), ("run/model/training.json", "same command")])
def test_a_model_that_is_lost_as_the_run_ends_is_named(lost, said, tmp_path, monkeypatch):
    def write_and_lose(*arguments):
        write_final_model(*arguments)
        (tmp_path / lost).rename(tmp_path / "moved")

    config = trainer.Config(out=tmp_path / "run", steps=2)
    with monkeypatch.context() as patch, pytest.raises(TrainerError, match=said):
        patch.setattr("trainer.run.run.write_final_model", write_and_lose)
        trainer.train(toy.regression, config)
    assert trainer.train(toy.regression, config).step == 2


@pytest.mark.slow
@pytest.mark.parametrize("start", ["new", "from a store", "with damaged assets"])
def test_a_moved_folder_is_not_made_anew_on_the_way_to_one_within_it(start, tmp_path):
    def assets(folder):
        (folder / "inner").mkdir()
        (folder / "inner" / "words.txt").write_text("a b")

    def build(config):
        return replace(toy.regression(config), assets=assets)

    def was_moved_before_making_folder(number):
        run, moved, calls = (home := tmp_path / str(number)) / "run", home / "moved", itertools.count()
        config = trainer.Config(out=run, steps=1, checkpoints=str(home / "store") if "store" in start else None)
        if start != "new":
            trainer.train(build, config)
            (run / "assets" / "inner" / "words.txt").rename(run / "assets" / "inner" / "notes.txt")

        def move(frame, event, _):
            if event == "call" and frame.f_code in (Path.mkdir.__code__, os.makedirs.__code__) and not moved.exists():
                made = Path(frame.f_locals.get("self") or frame.f_locals["name"])
                if run in made.parents and next(calls) == number:
                    run.rename(moved)

        sys.setprofile(move)
        try:
            trainer.train(build, replace(config, steps=2, allow_change=True))
        except TrainerError as error:
            assert "was moved" in str(error)
        finally:
            sys.setprofile(None)
        assert moved.exists() != run.exists()
        return moved.exists()

    assert len(list(itertools.takewhile(was_moved_before_making_folder, itertools.count()))) > 4


def test_a_folder_that_is_moved_during_an_upload_loses_no_point(tmp_path, monkeypatch):
    def move_and_complete(*arguments):
        (tmp_path / "run").rename(tmp_path / "moved")
        complete(*arguments)

    complete, config = Uploads._complete, ToyConfig(out=tmp_path / "run", checkpoints=str(tmp_path / "store"))
    with monkeypatch.context() as patch, pytest.raises(TrainerError, match="was moved"):
        patch.setattr(Uploads, "_complete", move_and_complete)
        toy.train(replace(config, background_save=False))
    toy.train(replace(config, out=tmp_path / "moved"))
    assert_identical(tmp_path / "moved", toy.train(ToyConfig(out=tmp_path / "reference")).folder)


@pytest.mark.parametrize("key", ["steps", "directory", "changes"])
def test_settings_that_parse_and_lack_an_entry_are_mended(key, tmp_path, capsys):
    trainer.train(toy.regression, config := trainer.Config(out=tmp_path, steps=1))
    (path := tmp_path / "config.json").write_text((sound := path.read_text()).replace(f'"{key}"', '"other"'))
    trainer.train(toy.regression, config)
    assert path.read_text() == sound and "written anew from its spare copy" in capsys.readouterr().err


def test_a_scripts_own_assets_are_mended_and_its_edits_are_kept(tmp_path, capsys):
    def write(folder):
        for name in ("a.txt", "b.txt"):
            (folder / name).write_text("written")

    def train(steps):
        trainer.train(toy.regression(assets=write), trainer.Config(out=tmp_path, steps=steps, allow_change=True))
        return {path.name: path.read_text() for path in (tmp_path / "model").glob("*.txt")}

    train(1)
    for name in ("a.txt", "c.txt"):
        (tmp_path / "assets" / name).write_text("edited")
    assert train(2) == {"a.txt": "edited", "b.txt": "written", "c.txt": "edited"}
    assert "delete the file to have it made again" in capsys.readouterr().err
    (tmp_path / "assets" / "a.txt").unlink()
    assert train(3) == {"a.txt": "written", "b.txt": "written", "c.txt": "edited"}
