"""Plain loops as an expert writes them: the data on the device, fused AdamW, channels-last, and no wait in a step."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import DEVICE
from benchmarks.workloads import GPT2Style, characters, mean_loss
from trainer.parallel.blocks import repeated_blocks
from trainer.recipes.image.resnet import ResNet
from trainer.training.muon import FastMuon

Batch = tuple[Tensor, Tensor]
# glibc would else hand large blocks back after each step, and fault them in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def adamw(model: nn.Module, lr: float, weight_decay: float, apart_from: Iterable[Tensor] = (), **options: Any) -> Any:
    others = set(apart_from)
    own = [parameter for parameter in model.parameters() if parameter not in others]
    groups: Any = [
        {"params": [p for p in own if p.ndim > 1]},
        {"params": [p for p in own if p.ndim < 2], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr, (0.9, 0.95), weight_decay=weight_decay, fused=True, **options)


def optimizers(model: nn.Module, lr: float, with_muon: bool, **options: Any) -> list[Any]:
    """Muon takes the blocks' matrices, as it does in the recipes."""
    inside = [parameter for block in repeated_blocks(model) for parameter in block.parameters()]
    hidden = [parameter for parameter in inside if parameter.ndim > 1 and with_muon]
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
    return [adamw(model, lr, 0.1, hidden, **options), *([FastMuon(hidden, lr, 0.1, dtype)] if hidden else [])]


def train(
    model: nn.Module, batches: Iterator[Batch], optimizers: list[Any], steps: int, loss: Callable[..., Tensor]
) -> None:
    """With clipping, a warm-up of a twentieth, and then a linear fall to 0."""
    parameters, warmup = list(model.parameters()), max(1, steps // 20)
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    for step, batch in enumerate(itertools.islice(batches, steps)):
        for group, peak in peaks:
            group["lr"] = peak * min((step + 1) / warmup, (steps - step) / (steps - warmup))
        loss(model, batch).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def text_batches(data: Path) -> Iterator[Batch]:
    inputs, targets = characters(data)[0].tensors
    return windows_of(torch.cat([inputs[:, 0], targets[-1]]).to(DEVICE), inputs.shape[1], 12)


def windows_of(tokens: Tensor, context: int, batch_size: int) -> Iterator[Batch]:
    windows = tokens.unfold(0, context + 1, 1)
    while True:
        batch = windows[torch.randint(len(windows), (batch_size,), device=DEVICE)]
        yield batch[:, :-1], batch[:, 1:]


def cifar_pixels(data: Path, split: str) -> Batch:
    """Decoded once, as the trainer's are."""
    from trainer.storage.cache import cached

    files = str(data / "cifar10" / f"{split}-*")

    def decode(folder: Path) -> None:
        import datasets

        rows = datasets.load_dataset("parquet", data_files=files, split="train")
        np.savez(folder / "all.npz", pixels=[np.asarray(row["img"]) for row in rows], labels=list(rows["label"]))

    with np.load(cached("benchmark-pixels", files, decode) / "all.npz") as arrays:
        return torch.from_numpy(arrays["pixels"]).to(DEVICE), torch.from_numpy(arrays["labels"]).to(DEVICE)


def normalised(pixels: Tensor) -> Tensor:
    return ((pixels - 127.5) / 64).permute(0, 3, 1, 2)


def image_batches(data: Path, size: int = 128) -> Iterator[Batch]:
    """Each image is shifted by up to a pixel, and half are mirrored."""
    pixels, labels = cifar_pixels(data, "train")
    across = torch.arange(32, device=DEVICE)
    padded = F.pad(across[None].float(), (1, 1), "reflect")[0].long()
    while True:
        for chosen in torch.randperm(len(labels), device=DEVICE).split(size)[:-1]:
            rows, columns = padded[torch.randint(3, (2, size, 1), device=DEVICE) + across]
            columns = columns.where(torch.rand(size, 1, device=DEVICE) < 0.5, columns.flip(1))
            yield normalised(pixels[chosen[:, None, None], rows[:, :, None], columns[:, None]]), labels[chosen]


def image_model() -> nn.Module:
    return ResNet(10, None, 32, mirrored=True).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]


def image_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)


@torch.no_grad()
def cifar_accuracy(data: Path, steps: int) -> float:
    """Of our net with its mirrored view, after this many steps of AdamW at the best rate and decay that we found."""
    model = image_model()
    with torch.enable_grad():
        train(model, image_batches(data), [adamw(model, 8e-3, 0.3)], steps, image_loss)
    pixels, labels = cifar_pixels(data, "test")
    guesses = torch.cat([model.eval()(normalised(part)).argmax(1) for part in pixels.split(125)])
    return float((guesses == labels).float().mean())


@torch.no_grad()
def shakespeare_loss(data: Path, steps: int) -> float:
    """Of nanoGPT's model for a CPU, at its rate."""
    model = GPT2Style().to(DEVICE)
    with torch.enable_grad():
        train(model, text_batches(data), [adamw(model, 1e-3, 0.1)], steps, mean_loss)
    held = characters(data)[1]
    parts = zip(*(tensor.to(DEVICE).split(128) for tensor in held.tensors), strict=True)
    return float(sum(mean_loss(model, part) * len(part[0]) for part in parts)) / len(held)
