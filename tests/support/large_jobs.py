"""Runs whose models are deferred, and a script that trains them all in one launch."""

import copy
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import jobs
import pytest
import torch
import toy
from harness import checkpoints, rewound
from jobs import JobConfig
from toy import ToyConfig

import trainer
from trainer.checkpoint.tensor_file import TensorFile
from trainer.cli.commands import train_recipe
from trainer.cli.script import exit_after
from trainer.lazy import recording

TOY = ToyConfig(micro_batch_size=3, steps=10, keep=9, ema=0.9, clip=0.3, histogram_every=5, deterministic=True)
JOB = JobConfig(batch_size=12, deterministic=True)
COMMON = ["--steps", 4, "--batch-size", 4, "--micro-batch-size", 1, "--log-every", 1, "--save-every", 2, "--lr", 1e-3]


def deferred_toy(config):
    with trainer.deferred_init():
        model = toy.Model(config)
    return replace(toy.build(config), model=model)


class Distillation(jobs.Distillation):
    """The teacher and a tensor of the loss are deferred, and so is all of the student but its head."""

    def build(self, config):
        with trainer.deferred_init():
            task, self.weights = super().build(config), torch.rand(3)
        task.model[3] = torch.nn.Linear(40, 3)
        return replace(task, train_data=jobs.rows(40, 0), val_data=jobs.rows(10, 1))

    def loss(self, model, batch):
        return {"loss": ((model(batch[0]) - self.teacher(batch[0])).square() * self.weights.to(batch[0].device)).sum()}


class Adversarial(jobs.Adversarial):
    """The critic is deferred in the loop, and a copy of the deferred model is its anchor."""

    def build(self, config):
        with trainer.deferred_init():
            model = jobs.network()
        return replace(super().build(config), model=model)

    def prepare(self):
        self.anchor = self.accelerator.prepare(copy.deepcopy(self.run.task.model).requires_grad_(False).eval())
        with trainer.deferred_init():
            critic = jobs.network(3, 1)
        with patch.object(jobs, "network", lambda *_: critic):
            return super().prepare()

    def generator_loss(self, batch):
        return {"loss": super().generator_loss(batch)["loss"] * (1 + self.anchor(batch[0]).square().mean())}


def recipe(home, out, *words):
    name, *flags = words
    data = {"lm": ["--data", home / "text.txt", "--width", 32, "--layers", 2, "--context", 8, "--val-rows", 4]}
    data["finetune"] = ["--data", home / "sums.jsonl", "--model", home / "Llama"]
    train_recipe([str(word) for word in (name, *data[name], *COMMON, "--out", out, *flags)])


class Block(torch.nn.Sequential):
    pass


def stacked(out, block):
    """Two blocks, with over ten million parameters."""

    def build(config):
        blocks = (block(torch.nn.Linear(*sizes), torch.nn.Tanh()) for sizes in ((6, 1_100_000), (1_100_000, 3)))
        model, data = torch.nn.Sequential(*blocks), torch.utils.data.TensorDataset(torch.ones(2, 6))
        return trainer.Task(model=model, train_data=data, loss=lambda model, batch: {"loss": model(batch[0]).sum()})

    trainer.train(build, trainer.Config(out=out, steps=1, batch_size=2))


RUNS = {
    "bare-blocks": lambda home, out: stacked(out, torch.nn.Sequential),
    "own-blocks": lambda home, out: stacked(out, Block),
    "toy": lambda home, out: toy.train(replace(TOY, out=out), deferred_toy),
    "toy-bf16": lambda home, out: toy.train(replace(TOY, out=out, precision="bf16", steps=6), deferred_toy),
    "toy-fp16": lambda home, out: toy.train(replace(TOY, out=out, precision="fp16", steps=6), deferred_toy),
    "warm": lambda home, out: toy.train(replace(TOY, out=out, steps=6, init_from=home / "earlier"), deferred_toy),
    "distillation": lambda home, out: Distillation().train(replace(JOB, out=out)),
    "adversarial": lambda home, out: Adversarial().train(replace(JOB, out=out)),
    "lm": lambda home, out: recipe(home, out, "lm"),
    "warm-lm": lambda home, out: recipe(home, out, "lm", "--init-from", home / "earlier-lm"),
    "lora": lambda home, out: recipe(home, out, "finetune"),
    "full": lambda home, out: recipe(home, out, "finetune", "--method", "full"),
}


def seeded_apart(config):
    torch.manual_seed(int(os.environ["RANK"]))
    return deferred_toy(config)


REFUSED = {
    "seeded-apart": lambda out: toy.train(replace(TOY, out=out), seeded_apart),
    "same-bits": lambda out: toy.train(replace(TOY, out=out, same_bits=True)),
}


def train_each(home, folder, names):
    """Each NAME[:ANYTHING] notes how many steps it replayed, and how many bytes it read from which file."""
    for name in names:
        out, replays, read = folder / name, [], {}
        if name in REFUSED:
            with pytest.raises(trainer.InputError) as refusal:
                REFUSED[name](out)
            print(refusal.value)
            continue

        def counted_read(file, offset, dtype, start, stop, read=read, usual=TensorFile._read):
            read[file.path.name] = read.get(file.path.name, 0) + (stop - start) * dtype.itemsize
            return usual(file, offset, dtype, start, stop)

        def counted_replay(step, replays=replays, usual=recording._replay):
            replays.append(step)
            return usual(step)

        def noting(run, step, read=read, replays=replays, out=out, usual=trainer.Run.finish):
            state = [v for own in run._learners.optimizers[0].plain.state.values() for v in own.values() if v.ndim]
            held_on = {getattr(v, "_local_tensor", v).device.type for v in (*run.task.model.parameters(), *state)}
            notes = {"read": read, "replays": len(replays), "held on": sorted(held_on)}
            Path(f"{out}.{os.environ['RANK']}").write_text(json.dumps(notes))
            return usual(run, step)

        with (
            patch.object(TensorFile, "_read", counted_read),
            patch.object(recording, "_replay", counted_replay),
            patch.object(trainer.Run, "finish", noting),
        ):
            RUNS[name.partition(":")[0]](home, out)
        if ":" not in name:
            resume(home, out)


def resume(home, out):
    again = Path(f"{out}:resumed")
    if os.environ["RANK"] == "0":
        rewound(out, again, checkpoints(out)[-2])
    torch.distributed.barrier()
    train_each(home, out.parent, [again.name])


if __name__ == "__main__":
    exit_after(lambda: train_each(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
