"""A task's own scheduler, --find-lr, HParams, previews, and the Optuna example."""

import io
import json
import re
import sys
import wave
from dataclasses import replace

import numpy as np
import optuna
import pytest
import torch
import torch.nn.functional as F
from harness import ROOT, assert_identical, curve, events, rewound, run
from PIL import Image
from tensorboard.plugins.hparams import metadata
from torch import nn

import trainer
from trainer.cli.arguments import parse
from trainer.cli.script import run as run_script


def build(config, **fields):
    inputs = torch.randn(2000, 8)
    return trainer.Task(
        model=nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)),
        train_data=torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1)),
        val_data="holdout",
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        **fields,
    )


def test_a_scheduler_that_comes_with_the_optimizer_sets_each_groups_rate_and_is_saved(tmp_path):
    used = []

    def both(model, config):
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model[::2]], config.lr)
        optimizer.register_step_pre_hook(lambda own, *_: used.append([group["lr"] for group in own.param_groups]))
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: step / 8, lambda step: 0.5**step])

    def with_both(config):
        return build(config, optimizer=both)

    config = trainer.Config(out=tmp_path / "whole", steps=6, lr=0.1, log_every=1, save_every=3)
    trainer.train(with_both, config)
    assert np.allclose(used, [[0.1 * step / 8, 0.1 * 0.5**step] for step in range(6)])
    assert curve(config.out, "train/lr")[1:] == [first for first, _ in used[1:]]
    trainer.train(with_both, replace(config, out=rewound(config.out, tmp_path / "resumed", 3)))
    assert_identical(tmp_path / "resumed", config.out)
    with pytest.raises(trainer.InputError, match="--schedule linear cannot apply"):
        trainer.train(with_both, replace(config, out=tmp_path / "other", schedule="linear"))


def test_find_lr_suggests_a_rate_that_trains_and_leaves_the_run_folder_alone(tmp_path, capsys):
    run_script(build, *parse(trainer.Config, ["--find-lr", "--out", str(tmp_path / "run")]))
    said = capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["run-lr.png"] and said.count("*") == 60
    rate = float(re.search(r"--lr (\S+)", said)[1])
    result = trainer.train(build, trainer.Config(out=tmp_path / "run", steps=100, lr=rate))
    assert 1e-3 < rate < 1e-1 and result.metrics["val/loss"] < 0.3


def test_tensorboard_gets_the_settings_the_final_figures_sounds_and_lists_of_images(tmp_path):
    tone = torch.sin(torch.arange(800) / 5)

    def preview(model, batch):
        stereo = {"array": np.stack([tone, tone]), "sampling_rate": 8000}
        return {"tone": (tone, 16_000), "sounds": [stereo], "pictures": [Image.new("L", (4, 4))] * 2}

    result = trainer.train(
        lambda config: build(config, preview=preview), trainer.Config(out=tmp_path, steps=3, lr=0.02)
    )
    logged = events(tmp_path)
    content = logged.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (settings["lr"].number_value, settings["schedule"].string_value) == (0.02, "cosine")
    assert logged.Scalars("final/loss")[-1].value == pytest.approx(result.metrics["val/loss"])
    assert sorted(logged.Tags()["images"]) == ["pictures/0", "pictures/1"]
    for tag, channels, rate in (("tone", 1, 16_000), ("sounds/0", 2, 8000)):
        with wave.open(io.BytesIO(logged.Audio(tag)[0].encoded_audio_string)) as file:
            assert (file.getnchannels(), file.getframerate()) == (channels, rate)
            assert np.allclose(np.frombuffer(file.readframes(800), "<i2")[::channels] / 32767, tone, atol=1e-4)


KILLED = """
import os, runpy, sys
def kill(event, arguments):
    if event == "open" and str(arguments[0]).endswith("trial-1/metrics.jsonl") and arguments[1] == "a":
        if os.path.exists("killed/trial-1/checkpoints/step-00000020"):
            os.kill(os.getpid(), 9)
sys.addaudithook(kill)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_study_prunes_and_after_a_kill_ends_as_it_would_have(tmp_path):
    def trials(out):
        study = optuna.load_study(study_name="study", storage=f"sqlite:///{tmp_path / out}/study.db")
        ended = (own for own in study.trials if own.state.name != "FAIL")
        return [(own.state.name, json.dumps([own.params, own.intermediate_values])) for own in ended]

    command = [ROOT / "examples" / "tuning" / "study.py", "--trials", 7, "--steps", 40, "--out"]
    run(sys.executable, *command, "whole", cwd=tmp_path)
    run(sys.executable, "-c", KILLED, *command, "killed", cwd=tmp_path, code=-9)
    assert "resumed from step" in run(sys.executable, *command, "killed", cwd=tmp_path)
    assert trials("killed") == trials("whole") and {"PRUNED", "COMPLETE"} == {state for state, _ in trials("whole")}
