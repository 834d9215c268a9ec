"""A plateau scheduler, and layers that are unfrozen one after another from the top.

accelerate launch examples/unfreezing.py
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from classifier import digits, loss, network

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/unfreezing")
    lr: float = 1e-2
    eval_every: int = 50
    unfreeze_every: int = 200
    """Steps between one layer's unfreezing and the next."""


def build(config):
    model, (train, val) = network(), digits()
    model[:-1].requires_grad_(False)
    return trainer.Task(model=model, train_data=train, val_data=val, loss=loss)


def train(build, config):
    accelerator = trainer.make_accelerator(config)
    with trainer.Run(accelerator, build, config) as run:
        task, config = run.task, run.config
        model, optimizer = accelerator.prepare(task.model, trainer.make_optimizer(task, config))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        step = run.restore(model, optimizer, plateau=plateau)
        shares = accelerator.gradient_accumulation_steps * accelerator.num_processes
        *layers, _ = task.model
        unfreeze_at = {number * config.unfreeze_every: layer for number, layer in enumerate(reversed(layers), 1)}

        def evaluate(step):
            plateau.step(run.evaluate(step)["val/loss"])

        while run.continues(step, evaluate):
            if step in unfreeze_at:
                unfreeze_at[step].requires_grad_(True)  # it joins the optimizer, and a resume remembers that

            micro_batches, count = next(run.batches)
            for index, batch in micro_batches:
                run.seed(step, index)
                with accelerator.accumulate(model):
                    sums = task.loss(model, batch)
                    accelerator.backward(sums["loss"] * (shares / count))
                run.add(sums)

            if run.guard(accelerator.clip_grad_norm_(model.parameters(), config.clip or math.inf)):
                optimizer.step()
            optimizer.zero_grad()
            step = run.advance(count)

            if run.due(step, config.log_every):
                run.log(step, {"train/lr": optimizer.param_groups[0]["lr"]})
            if run.due(step, config.save_every) or run.wants_save:
                run.save(step)

        return run.finish(step)


if __name__ == "__main__":
    trainer.main(build, Settings, loop=train)
