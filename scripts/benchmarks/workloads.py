"""The same model, data and batch size, as the peers take them. This module does not import the trainer's loop."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from benchmarks.peers import Work
from trainer.recipes.image.resnet import ResNet
from trainer.recipes.lm.gpt import GPT
from trainer.recipes.tabular.mlp import MLPBlock

CONTEXT = 64


def mean_loss(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def mlp(_data: Path, rows: int = 50_000, dropout: float = 0.0) -> Work:
    torch.manual_seed(0)
    blocks = (MLPBlock(32, dropout) for _ in range(2))
    model = nn.Sequential(nn.Linear(16, 32), *blocks, nn.LayerNorm(32), nn.Linear(32, 4))
    inputs = torch.randn(rows, 16)
    return Work(model, TensorDataset(inputs, inputs[:, :4].argmax(1)), 32, mean_loss)


class Cifar(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        import datasets

        self.rows = datasets.load_dataset("parquet", data_files=str(folder / "train-*"), split="train")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row, top, left = self.rows[index], random.randrange(5), random.randrange(5)
        pixels = F.pad(torch.from_numpy(np.array(row["img"])).permute(2, 0, 1), (2, 2, 2, 2), "reflect")
        pixels = pixels[:, top : top + 32, left : left + 32]
        return ((pixels.flip(2) if random.random() < 0.5 else pixels) - 127.5) / 64, row["label"]


def cifar(data: Path) -> Work:
    from trainer.recipes.image.config import ImageConfig

    return Work(ResNet(10, ImageConfig.width, 32), Cifar(data / "cifar10"), 128, mean_loss)


def characters(data: Path) -> tuple[TensorDataset, TensorDataset]:
    """Training windows at every offset, and the last tenth in windows that do not overlap."""
    text = np.frombuffer((data / "tinyshakespeare.txt").read_bytes(), np.uint8)
    tokens = torch.from_numpy(np.searchsorted(np.flatnonzero(np.bincount(text)), text))
    cut = len(tokens) * 9 // 10
    train, val = tokens[:cut].unfold(0, CONTEXT + 1, 1), tokens[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(train[:, :-1], train[:, 1:]), TensorDataset(val[:, :-1], val[:, 1:])


def gpt(data: Path) -> Work:
    return Work(GPT(66, 4, 4, 128, CONTEXT, 0.0), characters(data)[0], 12, mean_loss)


class GPT2Style(nn.Module):
    """Learnt positions, GELU, a tied head and no biases."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(65, width), nn.Embedding(CONTEXT, width)
        layer = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True, "bias": False}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, **layer) for _ in range(4))  # type: ignore[arg-type]
        self.norm = nn.LayerNorm(width, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.linear(self.norm(x), self.tokens.weight)
