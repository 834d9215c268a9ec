"""Edits that users make to their copy of the loop."""

import inspect
import math
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache

import jobs
import numpy as np
import pytest
import torch
import toy
from harness import assert_identical, checkpoints, curve, events, launcher, rewound, run, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import Crash, Job, JobConfig
from torch.optim import lr_scheduler
from toy import ToyConfig

import trainer.loop
from trainer import InputError, Stopped, learning_rate


def edited(*replacements):
    source = inspect.getsource(trainer.loop)
    for old, new in replacements:
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


def with_scheduler(scheduler, named=True):
    source = edited(
        ("step = run.restore(model, optimizer", f"rates = {scheduler}; step = run.restore(model, optimizer, **named"),
        ('group["lr"] = lr * group["lr_scale"]', 'lr = group["lr"]'),
        ("optimizer.zero_grad()", "optimizer.zero_grad(); rates.step()"),
    ).replace("**named", "rates=rates" * named)
    exec("from torch.optim.lr_scheduler import *\n" + source, scope := {})
    return scope["train"]


@pytest.mark.parametrize("scheduler", ["MultiStepLR(optimizer, [2, 5], 0.3)", "OneCycleLR(optimizer, config.lr, 9)"])
def test_a_scheduler_resumes_exactly_and_refuses_another_rate(scheduler, tmp_path):
    config, loop = ToyConfig(out=tmp_path / "b", steps=8), with_scheduler(scheduler)
    toy.train(replace(config, out=tmp_path / "a"), loop=loop)
    with pytest.raises(Stopped):
        toy.train(replace(config, fault="SIGUSR1@3"), loop=loop)
    with pytest.raises(InputError, match="another --lr cannot apply, since rates"):
        toy.train(replace(config, lr=0.1, allow_change=True), loop=loop)
    toy.train(config, loop=loop)
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_scheduler_that_would_not_be_saved_is_refused(tmp_path):
    with pytest.raises(InputError, match="would start the optimizer's scheduler anew"):
        toy.train(ToyConfig(out=tmp_path, steps=3), loop=with_scheduler("StepLR(optimizer, 2)", named=False))


def logging(figure):
    return edited(
        ("optimizer.zero_grad()", f"figure = {figure}; optimizer.zero_grad()"),
        ('{"train/lr": lr}', '{"own": figure}'),
    )


def test_what_cannot_be_logged_is_named(tmp_path):
    exec(logging("task.model.head"), scope := {})
    with pytest.raises(InputError, match="cannot log 'own'"):
        toy.train(ToyConfig(out=tmp_path, steps=1), loop=scope["train"])


@pytest.mark.slow
def test_a_logged_norm_is_the_whole_tensors_under_fsdp(tmp_path):
    script = tmp_path / "train.py"
    main = "import toy, trainer\ntrainer.main(toy.build, toy.ToyConfig, loop=train)\n"
    script.write_text(logging("task.model.head.bias.grad.norm()") + main)
    flags = ["--steps", 2, "--micro-batch-size", 6]
    run(sys.executable, script, "--out", tmp_path / "one", *flags)
    run(*launcher("fsdp", "--num_processes", 2), script, "--out", tmp_path / "two", *flags)
    assert curve(tmp_path / "two", "own") == pytest.approx(curve(tmp_path / "one", "own"), rel=1e-4)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return cache(lambda job: job().train(JobConfig(out=folder / job.__name__, micro_batch_size=9)).folder)


EDITS = [jobs.Plateau, jobs.Unfreezing, jobs.OwnAverage, jobs.TorchsAverage, jobs.TwoOptimizers, jobs.Adversarial]
moments = st.tuples(st.sampled_from(["top", "evaluation", "saved", "end"]), st.integers(1, 8))


@pytest.mark.slow
@settings(max_examples=8)
@pytest.mark.parametrize("job", EDITS)
@given(st.lists(st.tuples(st.sampled_from(["stop_in", "crash_in"]), moments), min_size=1, max_size=2), st.booleans())
def test_what_a_loop_does_happens_once_across_stops_and_crashes(job, reference, tmp_path_factory, faults, background):
    config = JobConfig(out=tmp_path_factory.mktemp("run"), micro_batch_size=9, background_save=background)
    for kind, moment in faults:
        with suppress(Stopped, Crash):
            job().train(replace(config, **{kind: moment}))
    job().train(config)
    assert_identical(config.out, reference(job))


@pytest.mark.slow
@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("moment", [("saved", 2), ("saved", 4), ("top", 4), ("end", 8)])
def test_a_crash_after_a_save_neither_loses_nor_repeats_what_follows_it(moment, background, reference, tmp_path):
    config = JobConfig(out=tmp_path, micro_batch_size=9, background_save=background)
    with pytest.raises(Crash):
        jobs.OwnAverage().train(replace(config, crash_in=moment))
    jobs.OwnAverage().train(config)
    assert_identical(tmp_path, reference(jobs.OwnAverage))


def test_a_stop_in_an_evaluation_still_gives_the_loop_its_result(reference, tmp_path):
    config = JobConfig(out=tmp_path, micro_batch_size=9)
    with pytest.raises(Stopped, match="at step 4"):
        jobs.Plateau().train(replace(config, stop_in=("evaluation", 4)))
    jobs.Plateau().train(config)
    assert_identical(tmp_path, reference(jobs.Plateau))
    assert curve(tmp_path, "train/lr")[-1] < config.lr


def test_a_blocking_save_is_on_the_disk_at_the_next_step_and_a_loop_may_leave_after_any_save(tmp_path):
    class Leaving(Job):
        def top(self):
            if self.step and not self.config.background_save:
                assert trainer.load(self.config.out, self.step).step == self.step

        def bottom(self):
            if self.step % 2 == 0:
                sys.exit(0)

    for step in (2, 4, 6):
        with pytest.raises(SystemExit):
            Leaving().train(JobConfig(out=tmp_path, background_save=step == 4))
        assert checkpoints(tmp_path)[-1] == step


def test_lines_before_the_loop_and_at_its_top_count_once(tmp_path):
    class Eager(jobs.Unfreezing):
        def before_the_loop(self):
            self.noise = torch.rand(()).item()
            self.run.task.model[2].requires_grad_(False)
            self.run.evaluate(self.step)

        def top(self):
            self.run.log(self.step, {"noise": self.noise, "drawn": torch.rand(())})

    Eager().train(JobConfig(out=tmp_path / "a", patience=2))
    for moment in (("top", 0), ("saved", 1), ("saved", 5)):
        with pytest.raises(Crash):
            Eager().train(JobConfig(out=tmp_path / "b", patience=2, crash_in=moment))
    Eager().train(JobConfig(out=tmp_path / "b", patience=2))
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert [point.step for point in events(tmp_path / "b").Scalars("noise")] == [*range(8)]


def test_what_follows_the_loop_goes_into_the_model_and_into_no_checkpoint(reference):
    folder = reference(jobs.OwnAverage)
    exported, last = trainer.load(folder), trainer.load(folder, "last")
    assert torch.equal(exported.weights["0.weight"], last.others["average"]["0.weight"])
    assert torch.equal(exported.others["average"]["0.weight"], last.weights["0.weight"])
    assert not torch.equal(exported.weights["0.weight"], last.weights["0.weight"])


def test_an_own_average_is_exported_whole(tmp_path):
    (job := jobs.TorchsAverage()).train(JobConfig(out=tmp_path / "run"))
    exported = trainer.load(trainer.load(tmp_path / "run").export(tmp_path / "exported"))
    torch.testing.assert_close(exported.others["average"], dict(job.average.state_dict()), rtol=0, atol=0)


def test_an_unfrozen_layer_learns_as_in_plain_torch_and_is_saved_and_averaged(tmp_path):
    class Late(jobs.Unfreezing):
        settings = ()

    class Plain(Late):
        """Its optimizer has held the frozen layer from the start."""

        def prepare(self):
            self.run.task.model[2].requires_grad_(True)
            optimizer = trainer.make_optimizer(self.run.task, self.config)
            self.run.task.model[2].requires_grad_(False)
            self.model, self.optimizer = self.accelerator.prepare(self.run.task.model, optimizer)
            return {}

    for name, job in (("late", Late), ("plain", Plain), ("averaged", jobs.Unfreezing)):
        job().train(JobConfig(out=tmp_path / name))
    assert_identical(tmp_path / "late", tmp_path / "plain")
    assert curve(tmp_path / "late", "train/lr")[4] == pytest.approx(0.2 * learning_rate(4, JobConfig(warmup=0)))
    early = trainer.load(tmp_path / "late", 2).weights
    late, averaged = weights(tmp_path / "late"), weights(tmp_path / "averaged")
    assert "1.linear.weight" not in early and "0.weight" not in late
    assert not any(torch.equal(late[name], averaged[name]) for name in ("1.linear.weight", "2.linear.weight"))


def test_a_loop_may_add_its_group_again_after_a_resume(reference, tmp_path):
    class CatchingUp(jobs.Unfreezing):
        def before_the_loop(self):
            if self.step >= 4:
                self.optimizer.add_param_group({"params": self.run.task.model[1].parameters(), "lr": 0.004})

    with pytest.raises(Stopped):
        CatchingUp().train(JobConfig(out=tmp_path, micro_batch_size=9, stop_in=("top", 5)))
    CatchingUp().train(JobConfig(out=tmp_path, micro_batch_size=9))
    assert_identical(tmp_path, reference(jobs.Unfreezing))


def test_what_no_resume_could_bring_back_is_refused(tmp_path):
    class NewLayer(Job):
        def bottom(self):
            self.optimizer.add_param_group({"params": torch.nn.Linear(2, 2).parameters()})

    class LeftOut(jobs.Unfreezing):
        def build(self, config):
            own = {"optimizer": lambda model, _: torch.optim.SGD(model[3].parameters(), config.lr)}
            return replace(super().build(config), **own)

    with pytest.raises(InputError, match="a parameter of no saved model"):
        NewLayer().train(JobConfig(out=tmp_path / "a"))
    with pytest.raises(InputError, match=r"2\.linear\.weight.* no optimizer holds it"):
        LeftOut().train(JobConfig(out=tmp_path / "b"))


class OwnRule(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.rule = lambda step: 1 / (1 + step)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.rule(self.last_epoch) for rate in self.base_lrs]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheduler",
    [
        "SequentialLR(o, [LinearLR(o, 0.1, total_iters=3), MultiStepLR(o, [1, 1, 3], 0.5)], [4])",
        "ChainedScheduler([ConstantLR(o, 0.5, 5), ExponentialLR(o, 0.9)])",
        "CyclicLR(o, 0.001, 0.02, 2, scale_fn=lambda cycle: 1 / cycle)",
        "CosineAnnealingWarmRestarts(o, 2, 2)",
        "LambdaLR(o, lambda step: 0.8**step)",
        "torch.optim.swa_utils.SWALR(o, 0.001, 5)",
        "accelerator.prepare(CosineAnnealingLR(o, 8))",
        "OwnRule(o)",
    ],
)
def test_schedulers_of_every_kind_resume_exactly(scheduler, tmp_path, capsys):
    class Scheduled(Job):
        sets_the_rate = False

        def prepare(self):
            super().prepare()
            scope = {"o": self.optimizer, "accelerator": self.accelerator, "torch": torch, "OwnRule": OwnRule}
            self.scheduler = eval(scheduler, vars(lr_scheduler) | scope)
            return {"scheduler": self.scheduler}

        def bottom(self):
            self.scheduler.step()

    config = JobConfig(out=tmp_path / "b", micro_batch_size=18)
    Scheduled().train(replace(config, out=tmp_path / "a"))
    with pytest.raises(Stopped):
        Scheduled().train(replace(config, stop_in=("top", 2)))
    Scheduled().train(config)
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert len(set(curve(tmp_path / "a", "train/lr"))) > 2 and "warning" not in capsys.readouterr().err


def test_a_plateau_that_is_not_saved_or_is_overwritten_is_refused(tmp_path):
    class Unnamed(jobs.Plateau):
        def prepare(self):
            return super().prepare() and {}

    class Overwritten(jobs.Plateau):
        sets_the_rate = True

    with pytest.raises(InputError, match="would start the optimizer's scheduler anew"):
        Unnamed().train(JobConfig(out=tmp_path / "a"))
    with pytest.raises(InputError, match="overwrites the rate that plateau has set"):
        Overwritten().train(JobConfig(out=tmp_path / "b"))


def test_tensors_are_logged_as_histograms_and_figures_as_images(tmp_path):
    import matplotlib.pyplot as plt

    class Logging(jobs.Histograms):
        def bottom(self):
            plt.figure(figsize=(2, 1), dpi=50).gca().plot([1, 2])
            values = {"tensor": torch.tensor([1, 2, 2, math.inf]), "array": np.arange(3), "one": torch.ones(1)}
            self.run.log(self.step, values | {"figure": plt.gcf(), "nothing": torch.empty(0)})

    Logging().train(JobConfig(out=tmp_path, steps=5))
    board = events(tmp_path)
    drawn = board.Histograms("tensor")[0].histogram_value
    assert (drawn.num, drawn.sum, drawn.min, drawn.max, drawn.bucket[1], drawn.bucket[-1]) == (3, 5, 1, 2, 1, 2)
    assert board.Histograms("array")[0].histogram_value.sum == 3 and curve(tmp_path, "one") == [1] * 5
    assert board.Images("figure")[0].width == 100 and not plt.get_fignums()
    for kind in ("weights", "gradients"):
        assert [(event.step, event.histogram_value.num) for event in board.Histograms(f"{kind}/3.weight")] == [(4, 120)]


def test_only_a_steps_first_evaluation_is_logged_and_counted(tmp_path):
    class Twice(jobs.OwnAverage):
        def evaluate(self):
            live = self.run.evaluate(self.step)
            self.swap()
            assert self.run.evaluate(self.step) != live
            self.swap()

        def after_the_loop(self):
            pass

    for name, job in (("twice", Twice), ("once", Job)):
        job().train(JobConfig(out=tmp_path / name, patience=1))
    assert curve(tmp_path / "twice", "val/loss") == curve(tmp_path / "once", "val/loss")


@pytest.mark.parametrize("scheduler", ["LambdaLR(o, lambda step: 0.8**step)", "OneCycleLR(o, [0.02, 0.02], 9)"])
def test_a_group_added_later_follows_the_scheduler_at_its_own_ratio(scheduler, tmp_path):
    class Scheduled(jobs.Unfreezing):
        sets_the_rate = False

        def prepare(self):
            super().prepare()
            self.scheduler = eval(scheduler, vars(lr_scheduler) | {"o": self.optimizer})
            return {"scheduler": self.scheduler}

        def bottom(self):
            self.scheduler.step()
            super().bottom()

    (job := Scheduled()).train(JobConfig(out=tmp_path / "a"))
    assert job.optimizer.param_groups[2]["lr"] == pytest.approx(0.2 * job.optimizer.param_groups[0]["lr"])
    Scheduled().train(JobConfig(out=rewound(tmp_path / "a", tmp_path / "b", 6)))
    assert_identical(tmp_path / "b", tmp_path / "a")
