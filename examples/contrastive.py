"""A contrastive encoder whose negatives are the whole global batch, under any accumulation and process count.

accelerate launch examples/contrastive.py --micro-batch-size 32

Each step embeds its micro-batches without gradients, gathers all embeddings, and differentiates the loss by them.
Then it runs each micro-batch again, with the same dropout, and passes that gradient back through the model.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from classifier import digits
from torch import nn

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/contrastive")
    batch_size: int = 128
    lr: float = 3e-3
    eval_every: int = 200
    monitor: str = "neighbour_accuracy"


def two_views(example):
    return {"views": example[0] * (torch.rand(2, 64) > 0.2) + 0.2 * torch.randn(2, 64), "label": example[1]}


def info_nce(embeddings):
    """From (examples, 2 views, width). A view must pick its partner among all the examples' other views."""
    first, second = F.normalize(embeddings, dim=2).unbind(1)
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(first), device=first.device), reduction="sum")


def metrics(outputs):
    embeddings, labels = F.normalize(outputs["embedding"]), outputs["label"]
    neighbours = (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1)
    return {"neighbour_accuracy": (labels[neighbours] == labels).float().mean()}


def build(config):
    train, val = digits()
    return trainer.Task(
        model=nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 32)),
        train_data=train,
        val_data=val,
        transform=two_views,
        val_transform=two_views,  # each validation example gets the same views at every evaluation
        # val/loss has a micro-batch's negatives only, so the monitor is a metric of the whole set.
        loss=lambda model, batch: {"loss": info_nce(model(batch["views"]))},
        outputs=lambda model, batch: {"embedding": model(batch["views"]).mean(1), "label": batch["label"]},
        metrics=metrics,
    )


def train(build, config):
    accelerator = trainer.make_accelerator(config)
    with trainer.Run(accelerator, build, config) as run:
        task, config = run.task, run.config
        model, optimizer = accelerator.prepare(task.model, trainer.make_optimizer(task, config))
        step = run.restore(model, optimizer)
        shares = accelerator.gradient_accumulation_steps * accelerator.num_processes

        while run.continues(step, run.evaluate):
            lr = trainer.learning_rate(step, config)
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]

            micro_batches, count = next(run.batches)
            micro_batches, own = list(micro_batches), []
            for index, batch in micro_batches:
                run.seed(step, index)
                with torch.no_grad():
                    own.append(model(batch["views"]))
            everyones = accelerator.gather(torch.cat(own)).requires_grad_()
            loss = info_nce(everyones)
            gradients = torch.autograd.grad(loss, everyones)[0].split(config.micro_batch_size)
            for index, batch in micro_batches:
                run.seed(step, index)
                with accelerator.accumulate(model):
                    accelerator.backward((model(batch["views"]) * gradients[index]).sum() * (shares / count))
            run.add({"loss": loss / accelerator.num_processes})  # every process has the whole loss

            if run.guard(accelerator.clip_grad_norm_(model.parameters(), config.clip or math.inf)):
                optimizer.step()
            optimizer.zero_grad()
            step = run.advance(count)

            if run.due(step, config.log_every):
                run.log(step, {"train/lr": lr})
            if run.due(step, config.save_every) or run.wants_save:
                run.save(step)

        return run.finish(step)


if __name__ == "__main__":
    trainer.main(build, Settings, loop=train)
