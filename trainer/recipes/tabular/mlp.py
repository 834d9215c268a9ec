"""A pre-norm residual MLP for rows of numbers and categories."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MLPBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.dropout(F.gelu(self.up(self.norm(x)))))


class TabularMLP(nn.Module):
    def __init__(self, numbers: int, categories: int, outputs: int, layers: int, width: int, dropout: float) -> None:
        """`categories` counts the values of all categorical columns together; the id 0 stands for an unseen one."""
        super().__init__()
        self.numbers = nn.Linear(numbers, width) if numbers else None
        self.categories = nn.Embedding(categories + 1, width) if categories else None
        if self.categories:
            nn.init.normal_(self.categories.weight, std=0.1)
        self.blocks = nn.Sequential(*(MLPBlock(width, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, outputs)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        parts = [self.numbers(numbers)] if self.numbers else []
        if self.categories:
            parts.append((self.categories(categories) * (categories > 0)[..., None]).sum(1))
        return self.head(self.norm(self.blocks(parts[0] if len(parts) == 1 else torch.add(*parts))))
