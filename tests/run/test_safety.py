"""A step's checkpoint comes before its evaluation, so whatever happens there loses no step, in any loop."""

import inspect
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache

import jobs
import pytest
import toy
from harness import TOY, assert_identical, checkpoints, curve, events, launcher, rewound, run
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Crash, JobConfig
from tensorboard.backend.event_processing import plugin_event_accumulator
from toy import ToyConfig, regression

import trainer.loop
from trainer import Config, InputError, Stopped, TrainerError
from trainer.process import watchdog
from trainer.process.host import owning_the_process

RARELY = {"save_every": 0, "steps": 12}


def with_a_print():
    line = "            step = run.advance(count)\n"
    exec(inspect.getsource(trainer.loop).replace(line, f"{line}            print(step)\n"), scope := {})
    return scope["train"]


def todays(job):
    return type(job.__name__, (job,), {"evaluates_inline": False})


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return toy.train(ToyConfig(out=tmp_path_factory.mktemp("safety"), **RARELY)).folder


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(("fault", "error"), [("eval-raise@10", ValueError), ("eval-SIGTERM@10", Stopped)])
def test_a_fault_in_the_evaluation_of_an_edited_loop_loses_no_step(fault, error, background, reference, tmp_path):
    config = ToyConfig(out=tmp_path / "run", fault=fault, background_save=background, **RARELY)
    with pytest.raises(error):
        toy.train(config, loop=with_a_print())
    assert checkpoints(config.out)[-1] == 10 and len(curve(config.out, "val/loss")) == 1 + (error is Stopped)
    toy.train(config, loop=with_a_print())
    assert_identical(config.out, reference)
    assert [point.step for point in events(config.out).Scalars("val/loss")] == [5, 10, 12]


def test_a_stop_in_a_stalled_evaluation_loses_no_step(reference, tmp_path, monkeypatch):
    def loss(model, batch):
        if not model.training and toy.Faults.step == 10:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)
        return toy.loss(model, batch)

    monkeypatch.setattr(watchdog, "STOP_SECONDS", 0.5)
    config = ToyConfig(out=tmp_path, **RARELY)
    with owning_the_process(), pytest.raises(Stopped, match="after step 10, where the run had stalled"):
        toy.train(config, lambda config: replace(toy.build(config), loss=loss), with_a_print())
    assert checkpoints(tmp_path)[-1] == 10
    toy.train(config)
    assert_identical(tmp_path, reference)


@pytest.mark.slow
def test_a_rank_that_fails_in_an_evaluation_loses_no_step(tmp_path):
    words = [*launcher("ddp"), TOY, "--out", tmp_path / "run", "--save-every", 0, "--fault", "eval-raise@10:1"]
    assert "the planted fault" in run(*words, "--micro-batch-size", 3, code=None)
    assert checkpoints(tmp_path / "run")[-1] == 10


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4, 8])
def test_a_loop_that_evaluates_inline_repeats_one_step(step, tmp_path, capsys):
    config = JobConfig(out=tmp_path / "b", save_every=0, micro_batch_size=9)
    with pytest.raises(Crash):
        jobs.Plateau().train(replace(config, crash_in=("evaluation", step)))
    jobs.Plateau().train(config)
    assert f"resumed from step {step - 1}\n" in capsys.readouterr().out
    assert_identical(config.out, jobs.Plateau().train(replace(config, out=tmp_path / "a")).folder)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return cache(
        lambda job: todays(job)().train(JobConfig(out=tmp_path_factory.mktemp("a"), micro_batch_size=9)).folder
    )


moments = st.tuples(st.sampled_from(["top", "evaluation", "saved", "end"]), st.sampled_from([2, 3, 4, 6, 8]))


@pytest.mark.slow
@settings(max_examples=5)
@pytest.mark.parametrize("job", [jobs.Plateau, jobs.OwnAverage, jobs.Adversarial])
@given(st.lists(st.tuples(st.sampled_from(["stop_in", "crash_in"]), moments), min_size=1, max_size=2), st.booleans())
def test_what_the_evaluate_function_does_happens_once(job, uninterrupted, tmp_path_factory, faults, background):
    """OwnAverage's swaps the weights, and a stop leaves it between the two swaps."""
    config = JobConfig(out=tmp_path_factory.mktemp("b"), micro_batch_size=9, save_every=3, background_save=background)
    for kind, moment in faults:
        with suppress(Stopped, Crash):
            todays(job)().train(replace(config, **{kind: moment}))
    todays(job)().train(config)
    assert_identical(config.out, uninterrupted(job))


def test_both_ways_to_write_the_loop_give_the_same_run(uninterrupted, tmp_path):
    assert_identical(
        jobs.Plateau().train(JobConfig(out=tmp_path, micro_batch_size=9)).folder, uninterrupted(jobs.Plateau)
    )


@pytest.mark.parametrize("job", [jobs.Job, todays(jobs.Job)], ids=["inline", "today's"])
def test_checkpoints_that_only_protect_an_evaluation_push_no_other_out(job, tmp_path):
    job().train(JobConfig(out=tmp_path, steps=20, eval_every=1, save_every=5, keep=4, monitor="max:loss"))
    assert checkpoints(tmp_path) == [1, 5, 10, 15, 20]


def test_the_best_step_may_be_the_one_whose_checkpoint_does_not_know_it(tmp_path):
    config = ToyConfig(out=tmp_path / "run", **RARELY)
    with pytest.raises(ValueError, match="planted"):
        toy.train(replace(config, fault="raise@11"))
    assert trainer.load(config.out, "best").step == 10
    toy.train(config)
    (config.out / "metrics.jsonl").unlink()
    assert trainer.load(config.out, "best").step == 12


def test_the_last_evaluation_costs_no_second_checkpoint(tmp_path, monkeypatch):
    from trainer.checkpoint.writer import Writer

    written, write = [], Writer._write
    monkeypatch.setattr(Writer, "_write", lambda *given: written.append(given[2].name) or write(*given))
    toy.train(ToyConfig(out=tmp_path, steps=5))
    assert written == ["step-00000005"]


def test_a_repeated_evaluation_leaves_its_steps_histograms_and_previews_once(tmp_path):
    def build(config):
        return regression(val_data="holdout", preview=lambda model, batch: {"sample": "text"})

    config = Config(out=tmp_path / "a", steps=6, eval_every=3, save_every=3, histogram_every=3)
    trainer.train(build, config)
    trainer.train(build, replace(config, out=rewound(tmp_path / "a", tmp_path / "b", 3)))
    board = events(tmp_path / "b")
    assert [event.step for event in board.Histograms("weights/weight")] == [3, 6]
    texts = plugin_event_accumulator.EventAccumulator(
        str(tmp_path / "b" / "tensorboard")
    ).Reload()  # this one purges them
    assert [event.step for event in texts.Tensors("sample")] == [3, 6]


def test_an_evaluate_function_is_called_without_validation_data_and_no_checkpoint_is_wasted_without_one(tmp_path):
    def loop(own):
        source = inspect.getsource(trainer.loop).replace(
            "run.continues(step, run.evaluate)", "run.continues(step, own)"
        )
        exec(source, scope := {"own": own})
        return scope["train"]

    config, calls = Config(out=tmp_path / "a", steps=6, eval_every=2, save_every=0), []
    loop(lambda step: calls.append(step))(regression, config)
    assert calls == [2, 4, 6]
    with pytest.raises(ValueError, match="planted"):
        toy.train(ToyConfig(out=tmp_path / "b", held=0, fault="raise@7", **RARELY))
    assert not checkpoints(tmp_path / "b")


def test_a_save_at_the_top_of_a_step_is_taken_at_its_end(tmp_path):
    class SavingAtTheTop(jobs.OwnAverage):
        def top(self):
            self.bottom()
            self.run.save(self.step)

    config = JobConfig(out=tmp_path / "b", micro_batch_size=9, save_every=0, eval_every=0)
    with pytest.raises(Crash):
        SavingAtTheTop().train(replace(config, crash_in=("saved", 4)))
    assert checkpoints(config.out) == [1, 2, 3]
    SavingAtTheTop().train(config)
    assert_identical(config.out, SavingAtTheTop().train(replace(config, out=tmp_path / "a")).folder)


def streaming(path, then):
    """A task on a file, which calls `then` in its 30th step."""
    path.write_text("".join(f'{{"v": {number}}}\n' for number in range(100, 400)))
    calls = []

    def loss(model, batch):
        calls.append(batch)
        if len(calls) == 30:
            then()
        return {"loss": model(batch["v"].float()[:, None].expand(-1, 4) / 400).square().sum()}

    return lambda _: regression(train_data=trainer.source(path), loss=loss)


def test_a_streamed_file_with_a_new_date_and_the_same_bytes_is_no_change(tmp_path):
    path, config = tmp_path / "rows.jsonl", Config(out=tmp_path / "a", steps=60, shuffle_window=64)
    trainer.train(streaming(path, lambda: None), config)
    trainer.train(streaming(path, lambda: os.utime(path, (1, 1))), replace(config, out=tmp_path / "b"))
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_streamed_file_that_changes_ends_the_run_and_its_steps_are_kept(tmp_path):
    path, config = tmp_path / "rows.jsonl", Config(out=tmp_path / "a", steps=60, shuffle_window=64)
    with pytest.raises(TrainerError, match="changed during the run"):
        trainer.train(streaming(path, lambda: path.write_text(path.read_text().replace("250", "251"))), config)
    assert checkpoints(config.out)[-1] >= 30
    trainer.train(streaming(path, lambda: None), config)
    trainer.train(streaming(path, lambda: None), replace(config, out=tmp_path / "b"))
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_nothing_looks_at_its_caller():
    package = os.path.dirname(trainer.__file__)
    assert run("grep", "-rlE", r"_getframe|inspect\.(stack|currentframe)", "--include=*.py", package, code=1) == ""


def test_another_accelerator_is_refused(tmp_path):
    with pytest.raises(InputError, match="make_accelerator"):
        trainer.Run(sys, regression, Config(out=tmp_path))
