"""A small diffusion model learns to draw rings. `UNet2DModel.from_pretrained` opens its model/.

accelerate launch examples/diffusion.py
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image

import trainer

SIDE = 16


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/diffusion")
    width: int = 32
    """Channels of the first block."""
    sampling_steps: int = 50
    """Denoising steps of a preview."""
    ema: float = 0.99
    eval_every: int = 250


def rings(count):
    centres, radii = 6 + 3 * torch.rand(2, count, 1, 1, 1), 3 + 2.5 * torch.rand(count, 1, 1, 1)
    distances = torch.hypot(torch.arange(SIDE)[:, None] - centres[0], torch.arange(SIDE) - centres[1])
    return 2 * torch.exp(-((distances - radii) ** 2)) - 1


def build(config):
    noising = DDPMScheduler()
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
    model = UNet2DModel(SIDE, 1, 1, block_out_channels=[config.width, 2 * config.width], norm_num_groups=4, **blocks)

    def loss(model, images):
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),), device=images.device)
        return F.mse_loss(model(noising.add_noise(images, noise, times), times).sample, noise)

    def preview(model, images):
        sampler, images = DDPMScheduler.from_config(noising.config), torch.randn_like(images[:4])
        sampler.set_timesteps(config.sampling_steps)
        for time in sampler.timesteps.tolist():
            images = sampler.step(model(images, time).sample, time, images).prev_sample
        pixels = (images[:, 0].clamp(-1, 1) * 127.5 + 127.5).byte().cpu().numpy()
        return {"samples": [Image.fromarray(own) for own in pixels]}

    images = rings(4200)
    return trainer.Task(
        model=model,
        train_data=images[200:],
        val_data=images[:200],
        loss=loss,
        preview=preview,
        assets=noising.save_pretrained,
    )


if __name__ == "__main__":
    trainer.main(build, Settings)
