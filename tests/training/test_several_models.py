"""Frozen models, and further models and optimizers, in one process."""

import copy
import math
from dataclasses import replace

import jobs
import pytest
import torch
from harness import assert_follows, contents, curve, other_models, weights
from jobs import JobConfig

import trainer
from trainer import InputError, Stopped
from trainer.cli.replay import replay
from trainer.rules import Rules


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_a_frozen_model_is_in_eval_mode_and_the_runs_precision_and_is_never_saved(precision, dtype, tmp_path):
    seen = set()

    class Watched(jobs.Distillation):
        def build(self, config):
            task = super().build(config)
            self.teacher[1].linear.register_forward_hook(
                lambda m, _, y: seen.add((m.training, y.dtype, y.requires_grad))
            )
            return task

    (job := Watched()).train(JobConfig(out=tmp_path, steps=2, precision=precision))
    assert seen == {(False, dtype, False)} and "forward" not in vars(job.teacher)
    assert not any(b"teacher" in content for path, content in contents(tmp_path).items() if path.name != "config.json")


def test_a_frozen_model_whose_weights_changed_is_named_on_a_resume(tmp_path):
    class Altered(jobs.Distillation):
        def build(self, config):
            task = super().build(config)
            self.teacher[2].norm.running_mean[7] += 1e-6
            return task

    with pytest.raises(Stopped):
        jobs.Distillation().train(JobConfig(out=tmp_path, stop_in=("top", 1)))
    with pytest.raises(InputError, match=r"the frozen model teacher was .*--allow-change"):
        Altered().train(JobConfig(out=tmp_path))
    assert Altered().train(JobConfig(out=tmp_path, allow_change=True)).step == 8


def test_a_frozen_model_that_the_loop_changes_or_that_shares_weights_is_refused(tmp_path):
    class MeanTeacher(jobs.Distillation):
        def bottom(self):
            self.teacher[0].weight.data.mul_(0.99)

    class Sharing(jobs.Distillation):
        def build(self, config):
            task = super().build(config)
            return replace(task, frozen={"teacher": task.model[0]})

    with pytest.raises(InputError, match=r"frozen teacher has changed.*teacher=teacher"):
        MeanTeacher().train(JobConfig(out=tmp_path / "a"))
    with pytest.raises(InputError, match="shares weights"):
        Sharing().train(JobConfig(out=tmp_path / "b"))


def spoil(module):
    next(module.parameters()).register_hook(lambda gradient: gradient * math.nan)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("waits", [True, False], ids=["cpu", "as on a gpu"])
@pytest.mark.parametrize("named", ["named", "prepared", "unknown"])
@pytest.mark.parametrize("spoilt", ["model", "critic"])
def test_one_guard_protects_a_second_optimizer(spoilt, named, waits, precision, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trainer.training.guard.waiting_is_free", lambda _: waits)

    class Spoilt(jobs.Joint):
        def prepare(self):
            if named != "unknown":
                further = super().prepare()
                return further if named == "named" else {}
            jobs.Job.prepare(self)
            self.critic = jobs.network(3, 1)
            self.other = self.critic_optimizer(self.critic)
            return {}

        def clip(self, model):
            return super().clip(model) if model is self.model else None

        def top(self):
            if self.step == 1:
                self.before = copy.deepcopy(list(self.critic.parameters()))
                spoil(getattr(self, spoilt))

    if named != "named":  # a run of release 2 may have such a loop, and goes on
        with pytest.raises(InputError, match="start the loop's Adam anew"):
            type("Sound", (Spoilt,), {"top": jobs.Job.top})().train(JobConfig(out=tmp_path / "new", steps=2))
        monkeypatch.setattr("trainer.run.opening.rules_of", lambda _: Rules(refuses=False))
    (job := Spoilt()).train(JobConfig(out=tmp_path / "run", steps=2, precision=precision))
    torch.testing.assert_close(list(job.critic.parameters()), job.before, rtol=0, atol=0)
    if named != "unknown":  # that one shows itself only when it steps a second time
        assert ("start the loop's Adam anew" in capsys.readouterr().err) == (named == "prepared")


def test_each_optimizer_has_a_guard_of_its_own(tmp_path):
    class Spoilt(jobs.Adversarial):
        settings = ()

        def top(self):
            if self.step == 2:
                spoil(self.critic)

    result = Spoilt().train(JobConfig(out=tmp_path, steps=3))
    before, after = trainer.load(tmp_path, 2), trainer.load(tmp_path, 3)
    assert torch.equal(before.others["critic"]["0.weight"], after.others["critic"]["0.weight"])
    assert not torch.equal(before.weights["0.weight"], after.weights["0.weight"])
    assert result.metrics["train/skipped_steps"] == 1 and len(curve(tmp_path, "train/other/grad_norm")) == 2


@pytest.mark.parametrize("job", [jobs.Joint, jobs.Adversarial])
def test_under_fp16_each_optimizer_is_unscaled_once(job, tmp_path):
    class Small(job):
        """With gradients that do not overflow, and an optimizer that would show a wrong scale."""

        settings = (("clip", 1e9),)

        def passes(self, micro_batches, loss, *models):
            super().passes(micro_batches, lambda batch: {k: v / 200 for k, v in loss(batch).items()}, *models)

        def critic_optimizer(self, critic):
            return torch.optim.SGD(critic.parameters(), 2)

    for precision in ("fp32", "fp16"):
        Small().train(JobConfig(out=tmp_path / precision, steps=3, lr=1e-4, precision=precision))
    assert curve(tmp_path / "fp16", "train/loss_scale") == [65536] * 3
    torch.testing.assert_close(other_models(tmp_path / "fp16"), other_models(tmp_path / "fp32"), rtol=0, atol=3e-3)


def test_an_overflow_in_one_optimizer_lowers_the_shared_scale_once(tmp_path):
    class Overflowing(jobs.Joint):
        def before_the_loop(self):
            spoil(self.critic)

    Overflowing().train(JobConfig(out=tmp_path, precision="fp16", steps=3))
    assert curve(tmp_path, "train/loss_scale") == [65536, 32768, 16384]
    assert curve(tmp_path, "train/overflow_steps") == [1, 2, 3]


def test_models_that_take_turns_in_each_micro_batch_accumulate_apart(tmp_path):
    class Interleaved(jobs.Job):
        def learn(self, micro_batches):
            other, synchronised = torch.nn.Identity(), []
            for micro_batch in micro_batches:
                with self.accelerator.accumulate(other):
                    synchronised.append(self.accelerator.sync_gradients)
                self.passes([micro_batch], lambda batch: self.loss(self.model, batch), self.model)
            assert synchronised == [False] * 5 + [True]
            super().learn([])

    Interleaved().train(JobConfig(out=tmp_path / "a", steps=2))
    jobs.Job().train(JobConfig(out=tmp_path / "b", steps=2))
    assert_follows(tmp_path / "a", tmp_path / "b")


def test_every_trained_model_is_averaged_and_the_finished_run_gives_them_back(tmp_path):
    class Plain(jobs.Adversarial):
        settings = ()

    Plain().train(JobConfig(out=tmp_path / "plain"))
    for _ in range(2):
        (job := jobs.Adversarial()).train(JobConfig(out=tmp_path / "averaged"))
        exported = other_models(tmp_path / "averaged")["critic"]
        torch.testing.assert_close(dict(job.critic.state_dict()), exported, rtol=0, atol=0)
    assert not torch.equal(exported["0.weight"], other_models(tmp_path / "plain")["critic"]["0.weight"])
    assert weights(tmp_path / "averaged").keys() == jobs.network().state_dict().keys()


def test_a_loop_with_other_names_and_an_unnamed_guard_are_refused(tmp_path):
    class Unnamed(jobs.Job):
        def top(self):
            self.run.add({"loss": 0.0})
            self.run.guard(0.0, torch.optim.SGD(self.model.parameters()))

    with pytest.raises(Stopped):
        jobs.Joint().train(JobConfig(out=tmp_path / "a", stop_in=("top", 1)))
    with pytest.raises(InputError, match="no place here for critic, other"):
        jobs.Job().train(JobConfig(out=tmp_path / "a"))
    with pytest.raises(InputError, match=r"Name it in run\.restore"):
        Unnamed().train(JobConfig(out=tmp_path / "b"))


def test_a_step_that_one_optimizer_skips_is_named_and_the_others_figures_stay(tmp_path, capsys):
    class Spoilt(jobs.Adversarial):
        def critic_loss(self, batch):
            return {"critic_loss": super().critic_loss(batch)["critic_loss"] * (math.nan if self.step == 1 else 1)}

    Spoilt().train(JobConfig(out=tmp_path, steps=3))
    assert "step 2 was skipped by other: its loss" in capsys.readouterr().err
    assert (len(curve(tmp_path)), len(curve(tmp_path, "train/critic_loss"))) == (3, 2)


def test_a_critic_that_draws_batches_of_its_own_has_their_divisor(tmp_path):
    class Thrice(jobs.Adversarial):
        def critic_loss(self, batch):
            return super().critic_loss(batch) | {"critic_one": len(batch[0])}

        def generator_loss(self, batch):
            return super().generator_loss(batch) | {"one": len(batch[0])}

        def learn(self, micro_batches):
            for _ in range(2):
                self.passes(micro_batches, self.critic_loss, self.critic)
                self.run.guard(self.clip(self.critic), self.other)
                micro_batches = list(next(self.run.batches)[0])
            super().learn(micro_batches)

    metrics = (job := Thrice()).train(config := JobConfig(out=tmp_path, steps=2, ema=0.5)).metrics
    assert metrics["train/critic_one"] == metrics["train/one"] == 1
    with pytest.raises(InputError, match="drew 108 examples in 2 steps"):
        replay(job.build, config, 2)


def test_a_prepared_model_that_changes_and_is_not_named_is_refused(tmp_path):
    class Unnamed(jobs.OwnAverage):
        def prepare(self):
            return super().prepare() and {}

    with pytest.raises(InputError, match="would lose the loop's changes to its Sequential"):
        Unnamed().train(JobConfig(out=tmp_path))


def test_init_from_brings_the_further_models_too(tmp_path):
    class Resting(jobs.Joint):
        def critic_optimizer(self, critic):
            return torch.optim.SGD(critic.parameters(), 0)

    jobs.Joint().train(JobConfig(out=tmp_path / "a", steps=2))
    Resting().train(JobConfig(out=tmp_path / "b", steps=1, init_from=tmp_path / "a"))
    assert torch.equal(*(other_models(tmp_path / name)["critic"]["0.weight"] for name in "ab"))
