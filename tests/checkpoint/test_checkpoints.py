import json
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections import deque
from dataclasses import replace

import jobs
import numpy as np
import pytest
import torch
import toy
from harness import FIXTURES, assert_follows, assert_identical, checkpoints, cli, contents, curve, rewound, weights
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from toy import ToyConfig

import trainer
from trainer import InputError, Stopped, tree
from trainer.checkpoint import writer
from trainer.checkpoint.manifest import find_damage, list_checkpoints

FILES = ["manifest.json", "state.json", "rank-00000.json", "rank-00000.safetensors"]
DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "altered": lambda path: (
        path.write_bytes(bytes(b ^ (i == path.stat().st_size - 30) for i, b in enumerate(path.read_bytes())))
        if path.suffix == ".json"
        else path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    ),
}
SHORT = ToyConfig(steps=6, save_every=2, held=0, keep=3)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A finished run, and the same run stopped with checkpoints at steps 2 and 4."""
    folder = tmp_path_factory.mktemp("made")
    toy.train(replace(SHORT, out=folder / "finished"))
    with pytest.raises(Stopped):
        toy.train(replace(SHORT, out=folder / "stopped", fault="SIGUSR1@4"))
    return folder


@pytest.fixture
def stopped(made, tmp_path):
    return replace(SHORT, out=shutil.copytree(made / "stopped", tmp_path / "run"))


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.text() | st.integers() | st.sampled_from(["$tensor", "a/b"]) | st.tuples(st.integers())
nested = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner), max_leaves=12
)


@pytest.mark.slow
@given(nested)
def test_any_plain_state_survives_json(value):
    assert repr(tree.decode(json.loads(json.dumps(tree.encode(value, "x", {}), allow_nan=False)), None)) == repr(value)


def test_tensors_and_arrays_in_state_survive_and_objects_are_refused():
    state = {"a/b": torch.ones(2), "a": {"b": torch.zeros(3)}, "c": [np.arange(3), np.float32(1.5), deque([1], 4), {2}]}
    tensors = {}
    assert repr(tree.decode(tree.encode(state, "x", tensors), tensors.get)) == repr(state)
    with pytest.raises(InputError, match="x/thing is a object"):
        tree.encode({"thing": object()}, "x", {})


def test_a_checkpoint_is_json_and_safetensors_and_the_model_loads_strictly_still_tied(made):
    folder = made / "finished" / "checkpoints" / "step-00000006"
    assert sorted(os.listdir(folder)) == sorted(FILES)
    saved, model = load_file(folder / FILES[3]), toy.Model(SHORT)
    assert {"optimizer/embedding.weight/exp_avg", "rng/0/torch", "model/frozen.weight"} <= saved.keys()
    model.load_state_dict(weights(made / "finished"), strict=True)
    assert model.head.weight is model.embedding.weight
    for name, value in model.state_dict().items():
        assert torch.equal(value, saved["model/" + name.replace("head.weight", "embedding.weight")])
    assert (folder / FILES[3]).stat().st_mode == (folder / FILES[0]).stat().st_mode


def test_the_newest_and_the_best_are_kept(tmp_path):
    toy.train(ToyConfig(out=tmp_path, eval_every=3, save_every=4, keep=2, monitor="max:loss"))
    losses = curve(tmp_path, "val/loss")
    assert losses[0] == max(losses) and checkpoints(tmp_path) == [3, 16, 20]


@pytest.mark.parametrize("keep", [1, 2, 5])
def test_no_more_than_are_to_be_kept_ever_stand_on_the_disk(keep, tmp_path):
    standing = {}

    def build(config):
        task = toy.build(config)

        def loss(model, batch):
            standing[len(standing)] = checkpoints(tmp_path)
            return task.loss(model, batch)

        return replace(task, loss=loss)

    config = ToyConfig(out=tmp_path, steps=9, save_every=1, held=0, keep=keep, background_save=False)
    toy.train(config, build)
    assert standing == {step: list(range(1, step + 1))[-keep:] for step in range(9)}


def test_saves_are_also_timed(tmp_path):
    toy.train(ToyConfig(out=tmp_path, steps=3, save_every=0, held=0, save_minutes=1e-9, keep=9))
    assert checkpoints(tmp_path) == [1, 2, 3]


def test_training_goes_on_during_a_save_which_holds_its_own_steps_weights(made, tmp_path, monkeypatch):
    moved_on, save = threading.Event(), writer.write_tensors

    def build(config):
        return replace(toy.build(config), loss=lambda m, b: (toy.Faults.step == 4 and moved_on.set()) or toy.loss(m, b))

    monkeypatch.setattr(writer, "write_tensors", lambda *args: save(*args) if moved_on.wait(60) else 1 / 0)
    toy.train(replace(SHORT, out=tmp_path), build)
    torch.testing.assert_close(
        trainer.load(tmp_path, 2).weights, trainer.load(made / "finished", 2).weights, rtol=0, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_set_aside(name, damage, stopped, made, capsys):
    DAMAGE[damage](stopped.out / "checkpoints" / "step-00000004" / name)
    toy.train(stopped)
    printed = capsys.readouterr()
    assert "step-00000004 is damaged" in printed.err and "resumed from step 2" in printed.out
    assert name in printed.err or (name, damage) == ("manifest.json", "altered")
    assert len(os.listdir(stopped.out / "checkpoints" / "damaged-step-00000004")) >= 3
    assert_identical(stopped.out, made / "finished")


@pytest.mark.parametrize("loss", ["damaged", "deleted"])
def test_with_no_sound_checkpoint_the_run_is_never_restarted(loss, stopped):
    for folder in (stopped.out / "checkpoints").iterdir():
        (folder / "state.json").unlink() if loss == "damaged" else shutil.rmtree(folder)
    before = contents(stopped.out)
    for _ in range(2):
        with pytest.raises(InputError, match=r"no checkpoint .* is sound|none is left"):
            toy.train(stopped)
    assert contents(stopped.out) == before


@pytest.mark.parametrize("file", ["config.json", "checkpoints/step-00000004/manifest.json"])
def test_a_newer_format_is_refused(file, stopped):
    path = stopped.out / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(InputError, match=r"format 4.*Upgrade"):
        toy.train(stopped)
    assert checkpoints(stopped.out) == [2, 4]


@pytest.mark.parametrize("path", ["../step-00000002/state.json", "/dev/zero"])
def test_no_path_in_a_manifest_is_followed(path, stopped):
    folder = stopped.out / "checkpoints" / "step-00000004"
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][path] = manifest["files"].pop("state.json")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert find_damage(folder) == "manifest.json does not list the files of a checkpoint"


@pytest.mark.parametrize("name", ["thesis.tex", "config.json", "checkpoints/step-00000001/model.pt"])
def test_a_folder_of_other_files_is_refused_untouched(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not a run of this trainer"):
        toy.train(ToyConfig(out=tmp_path))
    assert os.listdir(tmp_path) == [name.partition("/")[0]]


def test_a_folder_with_another_kind_of_run_is_refused(stopped, capsys):
    before = contents(stopped.out)
    cli("train", "lm", "--out", stopped.out, "--allow-change", code=2)
    assert "holds another run" in capsys.readouterr().err and contents(stopped.out) == before


def die_at_file_operation(config, number):
    """Runs in a child. safetensors writes from Rust, unseen, but its file is opened again to be flushed."""
    seen = iter(range(1, 10**6))

    def count(event, arguments):
        if event == "open" and not str(arguments[0]).startswith(str(config.out)):
            return
        if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(seen) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    toy.train(replace(config, out=config.out.with_suffix(".warm-up"), steps=1))  # imports, which also touch files
    sys.addaudithook(count)
    toy.train(config)


@pytest.mark.slow
def test_a_kill_at_each_file_operation_loses_nothing(tmp_path):
    config = ToyConfig(
        out=tmp_path / "reference", steps=2, save_every=1, keep=1, held=0, batch_size=2, background_save=False
    )
    toy.train(config)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "trainer.loop"])
    for number in range(1, 500):
        attempt = replace(config, out=tmp_path / str(number))
        child = context.Process(target=die_at_file_operation, args=(attempt, number))
        child.start()
        child.join()
        assert not any(map(find_damage, list_checkpoints(attempt.out / "checkpoints").values()))
        toy.train(attempt)
        assert_identical(attempt.out, config.out)
        assert not list(attempt.out.rglob(".scratch-*"))
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
    assert 40 < number < 499


def test_a_run_of_format_1_opens_and_resumes(tmp_path, monkeypatch, capsys):
    """Never regenerate this fixture: users' runs of this format must always load."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    final = weights("run")
    assert trainer.load("run").evaluate()["loss"] == pytest.approx(curve("run", "val/loss")[-1], abs=1e-4)
    for later in ("run/model", "run/checkpoints/step-00000004"):
        shutil.rmtree(later)
    cli("train", "lm", "--config", "settings.toml")
    assert "resumed from step 2" in capsys.readouterr().out
    torch.testing.assert_close(weights("run"), final, rtol=0, atol=1e-4)


def test_a_run_of_format_2_with_two_models_opens_and_resumes(tmp_path):
    """Two FSDP processes wrote it. Never regenerate it."""
    stored = FIXTURES / "format-2"
    assert trainer.load(stored).others["critic"].keys() == jobs.network(3, 1).state_dict().keys()
    jobs.SmallAdversarial().train(jobs.JobConfig(out=rewound(stored, tmp_path / "run", 4)))
    assert_follows(tmp_path / "run", stored, 5e-4)
