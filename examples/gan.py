"""A small GAN that draws digits: two models, each with its own optimizer and guard.

accelerate launch examples/gan.py
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from classifier import digits
from PIL import Image
from torch import nn

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/gan")
    steps: int | None = 3000
    batch_size: int = 64


def adam(model, config):
    return torch.optim.Adam(model.parameters(), config.lr, betas=(0.5, 0.99))


def with_noise(example):
    """Drawn here, the noise follows the example and not the process that runs it."""
    return {"real": example[0], "noise": torch.randn(16)}


def preview(generator, batch):
    row = generator(batch["noise"][:16]).view(-1, 8, 8).transpose(0, 1).flatten(1)
    return {"digits": Image.fromarray((row * 255).byte().cpu().numpy())}


def build(config):
    train, val = digits()
    real = train.tensors[0]

    def distance_to_a_real_digit(generator, batch):
        """For validation only. The loop has the losses that train."""
        fake = generator(batch["noise"])
        return {"loss": torch.cdist(fake, real.to(fake.device)).amin(1).sum()}

    hidden = [nn.Linear(16, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return trainer.Task(
        model=nn.Sequential(*hidden, nn.Linear(128, 64), nn.Sigmoid()),
        optimizer=adam,
        train_data=train,
        val_data=val,
        transform=with_noise,
        val_transform=with_noise,  # the noise is the generator's input
        loss=distance_to_a_real_digit,
        preview=preview,
    )


def train(build, config):
    accelerator = trainer.make_accelerator(config)
    with trainer.Run(accelerator, build, config) as run:
        task, config = run.task, run.config
        critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.Linear(128, 1))
        generator, optimizer = accelerator.prepare(task.model, trainer.make_optimizer(task, config))
        critic, critic_optimizer = accelerator.prepare(critic, adam(critic, config))
        step = run.restore(generator, optimizer, critic=critic, critic_optimizer=critic_optimizer)
        shares = accelerator.gradient_accumulation_steps * accelerator.num_processes

        def critic_loss(batch):
            with torch.no_grad():
                fake = generator(batch["noise"])
            on_real, on_fake = critic(torch.cat([batch["real"], fake])).chunk(2)
            return (F.softplus(-on_real) + F.softplus(on_fake)).sum()

        def generator_loss(batch):
            return F.softplus(-critic(generator(batch["noise"]))).sum()

        turns = [(critic, critic_optimizer, "critic_loss", critic_loss), (generator, optimizer, "loss", generator_loss)]
        while run.continues(step, run.evaluate):
            lr = trainer.learning_rate(step, config)
            micro_batches, count = next(run.batches)
            micro_batches = list(micro_batches)  # both models see them
            for model, own_optimizer, name, loss in turns:
                own_optimizer.param_groups[0]["lr"] = lr
                critic.requires_grad_(model is critic)
                for index, batch in micro_batches:
                    run.seed(step, index)
                    with accelerator.accumulate(model):
                        total = loss(batch)
                        accelerator.backward(total * (shares / count))
                    run.add({name: total})
                grad_norm = accelerator.clip_grad_norm_(model.parameters(), config.clip or math.inf)
                if run.guard(grad_norm, own_optimizer):
                    own_optimizer.step()
                own_optimizer.zero_grad()
            step = run.advance(count)

            if run.due(step, config.log_every):
                run.log(step, {"train/lr": lr})
            if run.due(step, config.save_every) or run.wants_save:
                run.save(step)

        return run.finish(step)


if __name__ == "__main__":
    trainer.main(build, Settings, loop=train)
