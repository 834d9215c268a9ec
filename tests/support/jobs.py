"""Jobs that edit the loop, each in its own way, and a script that runs several of them in one launch."""

import copy
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import trainer
from trainer.cli.script import exit_after
from trainer.parallel import fsdp


@dataclass
class JobConfig(trainer.Config):
    steps: int | None = 8
    batch_size: int = 18
    micro_batch_size: int | None = 3
    lr: float = 0.02
    log_every: int = 1
    eval_every: int = 2
    save_every: int = 2
    keep: int = 9
    stop_in: tuple[str, int] = field(default=("", 0), metadata={"resume": "free"})
    """A place in the loop and the steps done there, at which a stop signal arrives."""
    crash_in: tuple[str, int] = field(default=("", 0), metadata={"resume": "free"})


class Crash(Exception):
    pass


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        # With the usual epsilon, the statistics of three rows would blow rounding up within a few steps.
        self.linear, self.norm = nn.Linear(width, width, bias=False), nn.BatchNorm1d(width, eps=0.3)

    def forward(self, x):
        return x + F.dropout(self.norm(self.linear(x)).tanh(), 0.2, self.training)


def network(inputs=6, outputs=3, width=40):
    return nn.Sequential(nn.Linear(inputs, width), Block(width), Block(width), nn.Linear(width, outputs))


def rows(count, seed):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1), torch.arange(count))


class Job:
    """The loop of releases 1 and 2, with a method at each place where users edit it."""

    settings = ()
    sets_the_rate = True
    width = 40
    evaluates_inline = True
    """Else it is today's loop, which hands `evaluate` to `run.continues`."""

    def build(self, config):
        return trainer.Task(
            model=network(width=self.width), train_data=rows(40, 0), val_data=rows(10, 1), loss=self.watched_loss
        )

    def watched_loss(self, model, batch):
        if not model.training:
            self.reach("evaluation")
        return self.loss(model, batch)

    def loss(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1], reduction="sum")}

    def prepare(self):
        task = self.run.task
        self.model, self.optimizer = self.accelerator.prepare(task.model, trainer.make_optimizer(task, self.config))
        return {}

    def before_the_loop(self):
        pass

    def top(self):
        pass

    def passes(self, micro_batches, loss, *models):
        for index, batch in micro_batches:
            self.run.seed(self.step, index)
            with self.accelerator.accumulate(*models):
                sums = loss(batch)
                self.accelerator.backward(next(iter(sums.values())) * self.scale)
            self.run.add(sums)

    def clip(self, model):
        return self.accelerator.clip_grad_norm_(model.parameters(), self.config.clip)

    def learn(self, micro_batches):
        self.passes(micro_batches, lambda batch: self.run.task.loss(self.model, batch), self.model)
        if self.run.guard(self.clip(self.model)):
            self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self):
        return self.run.evaluate(self.step)

    def bottom(self):
        pass

    def after_the_loop(self):
        pass

    def reach(self, place):
        if self.config.stop_in == (place, self.step):
            signal.raise_signal(signal.SIGUSR1)
        if self.config.crash_in == (place, self.step):
            raise Crash

    def train(self, config):
        self.accelerator = accelerator = trainer.make_accelerator(config := replace(config, **dict(self.settings)))
        with trainer.Run(accelerator, self.build, config) as run:
            self.run, self.config = run, run.config
            named = self.prepare()
            self.step = run.restore(self.model, self.optimizer, **named)
            self.before_the_loop()
            while run.continues(self.step, None if self.evaluates_inline else lambda _: self.evaluate()):
                self.top()
                self.reach("top")
                for group in self.optimizer.param_groups if self.sets_the_rate else ():
                    group["lr"] = trainer.learning_rate(self.step, run.config) * group["lr_scale"]
                micro_batches, count = next(run.batches)
                self.scale = accelerator.gradient_accumulation_steps * accelerator.num_processes / count
                self.learn(list(micro_batches))
                self.step = run.advance(count)
                run.log(self.step, {"train/lr": self.optimizer.param_groups[-1]["lr"]})
                if self.evaluates_inline and run.due(self.step, config.eval_every):
                    self.evaluate()
                if run.due(self.step, config.save_every) or run.wants_save:
                    run.save(self.step)
                self.reach("saved")
                self.bottom()
            self.after_the_loop()
            self.reach("end")
            return run.finish(self.step)


class Generating(nn.Sequential):
    def generate(self, x):
        """It calls layers by themselves, and more often for some batches than for others."""
        for _ in range(1 + int(x[0, 0] > 0) + int(x[0, 1] > 0)):
            hidden = self[1](self[0](x))
        return hidden, self(x).argmax(1)


class Metrics(Job):
    settings = (("monitor", "b/f1"), ("ema", 0.5), ("patience", 9))

    def build(self, config):
        def outputs(model, batch):
            hidden, guesses = model.generate(batch[0])
            ids = batch[2].tolist()
            return {
                "guess": guesses,
                "label": batch[1],
                "id": batch[2],
                "name": [f"row {n}" for n in ids],
                "ragged": [torch.arange(n % 4) for n in ids],
                "padded": hidden[:, : 1 + ids[0]],
            }

        sets = {"a": rows(10, 1), "b": rows(23, 2), "tiny": rows(2, 3)}
        task = super().build(config)
        return replace(task, model=Generating(*task.model), val_data=sets, outputs=outputs, metrics=self.metrics)

    def loss(self, model, batch):
        odd = batch[2] % 2 == 1
        return super().loss(model, batch) | {"odd_id": (batch[2][odd].sum(), odd.sum())}

    def metrics(self, outputs):
        from torchmetrics.classification import MulticlassF1Score

        ids = list(range(len(outputs["id"])))
        assert outputs["id"].tolist() == ids and outputs["name"] == [f"row {n}" for n in ids]
        assert [len(entry) for entry in outputs["ragged"]] == [n % 4 for n in ids]
        assert [len(entry) for entry in outputs["padded"]] == [1 + n // 3 * 3 for n in ids]
        (f1 := MulticlassF1Score(3)).update(outputs["guess"], outputs["label"])
        return {"f1": f1.compute(), "hidden": sum(entry.mean() for entry in outputs["padded"]) / len(ids)}


class MetricsOfAHugeModel(Metrics):
    def train(self, config):
        with patch.object(fsdp, "_GATHERED_SHARE", 0):
            return super().train(config)


class Distillation(Job):
    def build(self, config):
        self.teacher = network(width=64)
        return replace(super().build(config), frozen={"teacher": self.teacher})

    def loss(self, model, batch):
        return {"loss": (model(batch[0]) - self.teacher(batch[0])).square().sum()}

    def after_the_loop(self):
        held = (getattr(p, "_local_tensor", getattr(p, "ds_tensor", p)).numel() for p in self.teacher.parameters())
        Path(f"{self.config.out}.held").write_text(str(sum(held)))


class Joint(Job):
    """As a loop of release 1 has it: one loss for two models, and one guard."""

    def prepare(self):
        task, critic = self.run.task, network(3, 1, self.width)
        both = task.model, trainer.make_optimizer(task, self.config), critic, self.critic_optimizer(critic)
        self.model, self.optimizer, self.critic, self.other = self.accelerator.prepare(*both)
        return {"critic": self.critic, "other": self.other}

    def critic_optimizer(self, critic):
        return torch.optim.Adam(critic.parameters(), 0.01)

    def learn(self, micro_batches):
        def loss(batch):
            return {"loss": (self.critic(self.model(batch[0])) - batch[0][:, :1]).square().sum()}

        self.passes(micro_batches, loss, self.model, self.critic)
        self.clip(self.critic)
        if self.run.guard(self.clip(self.model)):
            self.optimizer.step()
            self.other.step()
        self.optimizer.zero_grad()
        self.other.zero_grad()


class Adversarial(Joint):
    settings = (("ema", 0.5),)
    freezes_the_critic = True

    def critic_loss(self, batch):
        with torch.no_grad():
            fake = self.model(batch[0])
        return {"critic_loss": (F.softplus(self.critic(fake)) + F.softplus(-self.critic(batch[0][:, :3]))).sum()}

    def generator_loss(self, batch):
        return {"loss": F.softplus(-self.critic(self.model(batch[0]))).sum()}

    def learn(self, micro_batches):
        self.other.zero_grad()
        self.passes(micro_batches, self.critic_loss, self.critic)
        if self.run.guard(self.clip(self.critic), self.other):
            self.other.step()
        self.critic.requires_grad_(not self.freezes_the_critic)
        self.passes(micro_batches, self.generator_loss, self.model)
        self.critic.requires_grad_(True)
        if self.run.guard(self.clip(self.model)):
            self.optimizer.step()
        self.optimizer.zero_grad()


class AdversarialWithoutFreezing(Adversarial):
    freezes_the_critic = False


class SmallAdversarial(Adversarial):
    """The job of fixtures/format-2, so neither it nor its bases may change what they compute."""

    width = 4


class TwoOptimizers(Job):
    """For one model. The second steps every third time, so its gradients outlive a step."""

    sets_the_rate = False

    def prepare(self):
        model = self.run.task.model
        first, second = (
            torch.optim.Adam(model[:2].parameters(), 0.01),
            torch.optim.SGD(model[2:].parameters(), 0.1, 0.9),
        )
        self.model, self.optimizer, self.other = self.accelerator.prepare(model, first, second)
        return {"other": self.other}

    def learn(self, micro_batches):
        super().learn(micro_batches)
        if self.step % 3 == 2:
            self.other.step()
            self.other.zero_grad()


class OneOptimizerForTwo(Job):
    sets_the_rate = False

    def prepare(self):
        model, head = self.run.task.model, network(3, 3)
        optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.01)
        self.model, self.head, self.optimizer = self.accelerator.prepare(model, head, optimizer)
        return {"head": self.head}

    def loss(self, model, batch):
        return super().loss(lambda inputs: self.head(model(inputs)), batch)


class Unfreezing(Job):
    settings = (("ema", 0.5),)

    def build(self, config):
        task = replace(super().build(config), save_frozen=False)
        task.model[:3].requires_grad_(False)
        task.model[2].eval()
        return task

    def bottom(self):
        model = self.run.task.model
        if self.step == 2:
            model[2].requires_grad_(True).train()
        if self.step == 4:
            self.optimizer.add_param_group({"params": model[1].requires_grad_(True).parameters(), "lr": 0.004})
            model[3].requires_grad_(False)


class LateEncoder(Joint):
    """The second model is frozen when it is prepared, and its optimizer has state from the start."""

    def critic_optimizer(self, critic):
        return torch.optim.Adagrad(critic.requires_grad_(False).parameters(), 0.02, initial_accumulator_value=0.1)

    def top(self):
        self.critic.requires_grad_(self.step >= 2)


class Clamping(Job):
    """It assigns to `data`, right after a forward pass that no backward pass follows."""

    def bottom(self):
        self.model.eval()
        with torch.no_grad():
            self.model(torch.ones(2, 6))
        self.model.train()
        for parameter in self.model.parameters():
            parameter.data = parameter.data.clamp(-0.2, 0.2)


class Bypassing(Job):
    """A mistake: it calls the plain model, so DDP never combines the gradients."""

    def loss(self, model, batch):
        return super().loss(self.run.task.model, batch)


class Plateau(Job):
    sets_the_rate = False

    def prepare(self):
        super().prepare()
        self.plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"plateau": self.plateau}

    def evaluate(self):
        self.plateau.step(super().evaluate()["val/loss"])


class OwnAverage(Job):
    """It is updated after the save, and swapped in for each evaluation and for the export."""

    def prepare(self):
        self.average = self.accelerator.prepare(copy.deepcopy(self.run.task.model).requires_grad_(False))
        return super().prepare() | {"average": self.average}

    def pairs(self):
        return zip(self.average.parameters(), self.model.parameters(), strict=True)

    @torch.no_grad()
    def bottom(self):
        for average, live in self.pairs():
            average.lerp_(live, 0.3)

    @torch.no_grad()
    def swap(self):
        for average, live in self.pairs():
            kept = live.clone()
            live.copy_(average)
            average.copy_(kept)

    def evaluate(self):
        self.swap()
        super().evaluate()
        self.swap()

    after_the_loop = swap


class TorchsAverage(Job):
    def prepare(self):
        super().prepare()
        self.average = AveragedModel(self.run.task.model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        return {"average": self.average}

    def bottom(self):
        self.average.update_parameters(self.run.task.model)


class Temperature(Job):
    """A parameter of no model."""

    def prepare(self):
        super().prepare()
        self.temperature = torch.zeros((), requires_grad=True, device=self.accelerator.device)
        self.other = torch.optim.Adam([self.temperature], 0.1)
        return {"other": self.other}

    def loss(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]) * self.temperature.exp(), batch[1], reduction="sum")}

    def learn(self, micro_batches):
        super().learn(micro_batches)
        self.other.step()
        self.other.zero_grad()


class InputGradient(Job):
    def build(self, config):
        model = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1, bias=False))
        return replace(super().build(config), model=model)

    def loss(self, model, batch):
        output = model(inputs := batch[0].requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        return {"loss": (slope - 1).square().sum() + output.square().sum()}


class Queue(nn.Linear):
    """Its buffer appears as it trains."""

    def forward(self, x):
        if self.training:
            self.register_buffer("seen", x.new_ones(len(x)))
        return super().forward(x)


class LazyAndGrowing(Job):
    def build(self, config):
        model = nn.Sequential(nn.LazyLinear(40, bias=False), nn.LazyBatchNorm1d(), nn.Tanh(), Queue(40, 3))
        return replace(super().build(config), model=model)


class Sparse(Job):
    def build(self, config):
        return replace(super().build(config), model=nn.Sequential(nn.Embedding(40, 8, sparse=True), nn.Linear(8, 3)))

    def loss(self, model, batch):
        return super().loss(model, (batch[2], batch[1]))


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres, self.scale = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.ones(()))

    def forward(self, features, labels):
        return F.cross_entropy(self.scale * features @ self.centres, labels)


class MeanWithModule(Job):
    """Its loss has weights and returns a mean."""

    def build(self, config):
        self.margin = Margin()
        return replace(super().build(config), modules=[self.margin])

    def loss(self, model, batch):
        return self.margin(model(batch[0]), batch[1])


class WithoutTargets(Job):
    """Some micro-batches have none, and their mean is 0 / 0."""

    def build(self, config):
        return replace(super().build(config), count=lambda batch: (batch[1] == 0).sum())

    def loss(self, model, batch):
        counted = batch[1] == 0
        return (model(batch[0])[:, 0].square() * counted).sum() / counted.sum()


class HalfWeights(Job):
    def build(self, config):
        with trainer.deferred_init():
            model = network().bfloat16().eval()
        return replace(super().build(config), model=model)


class MeanInADict(Job):
    def loss(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1])}


class InBatchNegatives(Job):
    settings = (("micro_batch_size", None),)

    def loss(self, model, batch):
        scores = model(batch[0]) @ model(batch[0] + 0.1).T
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Edited(Job):
    """It meets a run of `Job`."""

    def loss(self, model, batch):
        return super().loss(model, (1.1 * batch[0], batch[1]))


class Histograms(Job):
    settings = (("histogram_every", 4),)


JOBS = {name: kind for name, kind in list(globals().items()) if isinstance(kind, type) and issubclass(kind, Job)}


def train_each(folder, names):
    """NAME[:PRECISION] runs through, and again with a stop in an evaluation. NAME:on only goes on."""
    for name in names:
        kind, _, option = name.partition(":")
        precision = option if option in ("bf16", "fp16") else None
        config = JobConfig(out=Path(folder, name), precision=precision)
        try:
            JOBS[kind]().train(config)
            if option != "on":
                with suppress(trainer.Stopped):
                    JOBS[kind]().train(replace(config, out=Path(f"{config.out}-resumed"), stop_in=("evaluation", 6)))
                JOBS[kind]().train(replace(config, out=Path(f"{config.out}-resumed")))
        except trainer.InputError as refusal:
            Path(f"{config.out}.refused").write_text(str(refusal))


if __name__ == "__main__":
    exit_after(lambda: train_each(sys.argv[1], sys.argv[2:]))
