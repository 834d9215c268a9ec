"""A run deletes only what it wrote, begins where it says, and keeps no secret."""

import json
from dataclasses import dataclass, replace

import pytest
import toy
from harness import assert_identical, checkpoints, cli, contents, rewound, weights
from safetensors.torch import load_file

import trainer
from trainer.credentials import command_without_credentials, hide_credentials, without_credentials


def train(folder, build=toy.regression, kind=trainer.Config, **settings):
    return trainer.train(build, kind(**{"out": folder, "steps": 4, "save_every": 1} | settings))


def relative(folder):
    return {path.relative_to(folder): content for path, content in contents(folder).items()}


def test_fresh_moves_the_run_aside_whole_and_begins_again(tmp_path, capsys):
    train(out := tmp_path / "run", lr=0.5)
    (out / "notes.txt").write_text("mine")
    before = relative(out)
    train(out, fresh=True)
    assert f"the earlier run is now in {out}.old" in capsys.readouterr().out
    assert relative(tmp_path / "run.old") == before
    assert_identical(out, train(tmp_path / "new").folder)
    train(out, fresh=True, seed=1)
    assert_identical(tmp_path / "run.old-2", tmp_path / "new")
    assert train(tmp_path / "run.old", lr=0.5, steps=5, allow_change=True).step == 5


def test_fresh_moves_a_stored_run_too(tmp_path):
    url = f"file://{tmp_path}/store/run"
    train(out := tmp_path / "run", lr=0.5, checkpoints=url)
    train(out, fresh=True, checkpoints=url)
    assert_identical(tmp_path / "store/run", train(tmp_path / "new").folder)
    assert train(tmp_path / "run.old", lr=0.5, steps=5, allow_change=True, checkpoints=f"{url}.old").step == 5
    assert checkpoints(tmp_path / "store/run.old") == [4, 5]


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_an_automatic_restart_does_not_begin_afresh_a_second_time(variable, tmp_path, monkeypatch, capsys):
    train(tmp_path / "whole", fresh=True)
    monkeypatch.setenv(variable, "1")
    train(rewound(tmp_path / "whole", tmp_path / "run", 3), fresh=True)
    assert "resumed from step 3" in capsys.readouterr().out


def test_fresh_leaves_other_files_and_its_own_first_weights_where_they_are(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(trainer.InputError, match="not a run of this trainer"):
        train(tmp_path, fresh=True)
    train(out := tmp_path / "run")
    with pytest.raises(trainer.InputError, match="--fresh would move --init-from"):
        train(out, fresh=True, init_from=out / "model")


def test_init_from_on_a_run_that_has_begun_names_what_it_began_with(tmp_path):
    first, other = train(tmp_path / "first").folder, train(tmp_path / "other").folder
    longer = {"steps": 6, "allow_change": True}
    with pytest.raises(trainer.InputError, match="began without --init-from"):
        train(other, init_from=first, **longer)
    train(out := tmp_path / "run", init_from=first)
    with pytest.raises(trainer.InputError, match=f"began from {first}"):
        train(out, init_from=other, **longer)
    train(out, **longer)
    assert json.loads((out / "config.json").read_text())["settings"]["init_from"] == str(first)
    assert train(out, init_from=other / ".." / "first", steps=6).step == 6


def test_a_second_run_does_not_start_from_the_first_ones_weights_unasked(tmp_path):
    task = toy.regression()
    first = {name: value.clone() for name, value in task.model.state_dict().items()}
    train(tmp_path / "a", task)
    for settings in ({"out": tmp_path / "b"}, {"fresh": True, "out": tmp_path / "a"}):
        with pytest.raises(trainer.InputError, match="Make the model inside `build`"):
            train(None, task, **settings)
    assert (tmp_path / "a.old/model").exists()
    task.model.load_state_dict(first)
    assert_identical(train(tmp_path / "b", task).folder, tmp_path / "a.old")
    assert train(tmp_path / "second stage", replace(task)).step == 4


def test_a_resume_keeps_as_many_checkpoints_as_the_run_did(tmp_path):
    train(tmp_path, keep=100)
    train(tmp_path, steps=6, allow_change=True)
    assert checkpoints(tmp_path) == [1, 2, 3, 4, 5, 6]
    train(tmp_path, steps=7, allow_change=True, keep=1)
    assert checkpoints(tmp_path) == [7]


@pytest.mark.parametrize("has_a_store", [False, True])
def test_a_users_files_in_the_model_and_in_a_checkpoint_stay(has_a_store, tmp_path):
    out, store = tmp_path / "run", {"checkpoints": f"file://{tmp_path}/store"} if has_a_store else {}
    train(out, **store)
    old = weights(out)
    folders = [out / "model", (tmp_path / "store" if has_a_store else out) / "checkpoints/step-00000003"]
    for number, folder in enumerate(folders + [tmp_path / "store/model"] * has_a_store):
        (folder / f"mine-{number}.md").write_text("my notes")
    train(out, steps=8, allow_change=True, **store)
    assert len({path.name for path in tmp_path.rglob("mine-*")}) == 2 + has_a_store
    assert load_file(out / "model-of-step-4/model.safetensors")["weight"].equal(old["weight"])
    assert not [path for path in tmp_path.rglob("rank-*") if "step-00000003" in path.parent.name]
    train(out, steps=9, allow_change=True, **store)
    assert [path.name for path in out.glob("model-*")] == ["model-of-step-4"]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("https://me:pass@host/a.csv", "https://***@host/a.csv"),
        ("https://host/a.csv?X-Amz-Signature=abc&X-Amz-Date=1", "https://host/a.csv?***"),
        (
            "cannot read https://host/export?format=csv&sig=abc: 403",
            "cannot read https://host/export?format=csv&***: 403",
        ),
        ("https:/ghp_token@host/a.csv", "https:/***@host/a.csv"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        (f"with hf_{'a' * 34}", "with ***"),
        ("runs/what?.csv", "runs/what?.csv"),
    ],
)
def test_credentials_are_taken_out_of_any_text(text, expected):
    assert without_credentials(text) == expected == without_credentials(expected)


def test_a_secret_is_known_by_its_settings_name():
    settings = {"hf_token": "a", "db": {"password": "b"}, "pad_token": "<pad>", "max_tokens": 5, "key": "id"}
    assert hide_credentials(settings) == settings | {"hf_token": "***", "db": {"password": "***"}}
    words = ["train.py", "--api-key", "a", "--hf-token=b", "--lr", "1"]
    assert command_without_credentials(words) == ["train.py", "--api-key", "***", "--hf-token=***", "--lr", "1"]


def test_a_secret_is_never_stored_shown_or_compared(tmp_path, capsys):
    @dataclass
    class WithSecrets(trainer.Config):
        hf_token: str | None = None
        source: str = ""

    for secret, steps in (("FIRSTSECRET", 2), ("SECONDSECRET", 4)):
        given = {"hf_token": secret, "source": f"https://host/a.csv?sig={secret}", "steps": steps}
        train(tmp_path, kind=WithSecrets, allow_change=True, **given)
    assert train(tmp_path, kind=WithSecrets, source="https://host/a.csv?sig=THIRDSECRET").step == 4
    cli("inspect", tmp_path, "--json")
    assert "SECRET" not in "".join(capsys.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    assert [change["setting"] for change in json.loads((tmp_path / "config.json").read_text())["changes"]] == [
        "--steps"
    ]
