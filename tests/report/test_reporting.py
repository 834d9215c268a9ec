"""What a run prints, logs and warns of."""

import itertools

import numpy as np
import pytest
import toy
from harness import curve, events, lines
from torch import nn
from toy import ToyConfig, regression

import trainer
from trainer import Config


def test_the_first_lines_say_what_runs_and_the_figures_reach_both_logs(tmp_path, capsys):
    toy.train(ToyConfig(out=tmp_path, micro_batch_size=4, steps=6, log_every=4))
    printed = capsys.readouterr().out
    assert "1 process | fp32" in printed and "batch 12 = 4 micro × 3 accumulation × 1 process" in printed
    assert "22,103 parameters (19,751 trainable) | train 60 examples | validation 10 examples" in printed
    assert "step 4/6  loss" in printed and "tokens/s" in printed and "left" in printed
    logged = {(line["step"], tag): value for line in lines(tmp_path) for tag, value in line.items() if tag != "step"}
    board = events(tmp_path)
    drawn = {(point.step, tag): point.value for tag in board.Tags()["scalars"] for point in board.Scalars(tag)}
    final = {(6, f"final/{tag[4:]}"): value for (step, tag), value in logged.items() if (step, tag[:4]) == (6, "val/")}
    assert drawn == pytest.approx(logged | final, rel=1e-6)
    speed = {"tokens_per_second", "data_wait", "peak_memory_mb", "flops_per_second", "flops_share"}
    assert {(6, f"perf/{name}") for name in speed} | {
        (4, "train/lr"),
        (5, "val/loss"),
        (6, "val/count"),
    } <= logged.keys()
    assert b'"micro_batch_size": 4' in board.Tensors("config")[0].tensor_proto.string_val[0]


def test_the_logged_loss_is_the_mean_since_the_last_log(tmp_path):
    for every in (1, 3):
        trainer.train(regression, Config(out=tmp_path / str(every), steps=3, log_every=every))
    assert curve(tmp_path / "3") == pytest.approx([np.mean(curve(tmp_path / "1"))])


def test_a_sample_stays_text_in_tensorboard(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    text = "# title\r<b>bold</b>\n\n![x](http://127.0.0.1/x.png)"
    trainer.train(regression(val_data="holdout", preview=lambda *_: {"sample": text}), Config(out=tmp_path, steps=1))
    html = markdown_to_safe_html(events(tmp_path).Tensors("sample")[0].tensor_proto.string_val[0])
    assert "&lt;b&gt;bold" in html and "<img" not in html and "<h1" not in html


def test_a_run_that_waits_for_data_says_so_once(tmp_path, capsys, monkeypatch):
    import time

    monkeypatch.setattr("trainer.report.speed._SLOW_DATA_SECONDS", 0.1)
    trainer.train(
        regression(transform=lambda row: time.sleep(0.01) or row), Config(out=tmp_path, steps=8, batch_size=8)
    )
    assert capsys.readouterr().err.count("waiting for data") == 1


@pytest.mark.slow
def test_a_run_that_keeps_recompiling_says_so_once(tmp_path, capsys, monkeypatch):
    class Restless(nn.Linear):
        def forward(self, x, name):
            return super().forward(x) * len(name)

    names = (f"step {number}" for number in itertools.count())
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    task = regression(model=Restless(4, 1), loss=lambda m, b: {"loss": m(b[0], next(names)).sum()})
    trainer.train(task, Config(out=tmp_path, steps=7))
    assert capsys.readouterr().err.count("keeps recompiling") == 1
