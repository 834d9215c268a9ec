"""An ensemble of MLPs that share nearly all their weights, for rows of numbers and categories.

The sharing is TabM's (Gorishniy et al., 2025), and the soft clipping is RealMLP's (Holzmüller et al., 2024).
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MEMBERS = 8
_RAMP_HEIGHT = 0.3
_STEEPEST = 6e4  # what fp16 holds
Ramp = tuple[int, float, float, float]
"""A number's place in the row, the values between which the ramp rises from 0 to 1, and its mean over the data."""


class Numbers(nn.Module):
    """Each number as it is and as ramps, so that one linear layer can give it any shape."""

    places: Tensor
    starts: Tensor
    slopes: Tensor
    means: Tensor

    def __init__(self, count: int, ramps: Sequence[Ramp], width: int) -> None:
        super().__init__()
        places, starts, ends, means = torch.tensor(ramps, dtype=torch.float64).reshape(-1, 4).unbind(1)
        slopes = (1 / (ends - starts)).clamp(max=_STEEPEST)
        buffers = {"places": places.long(), "starts": starts.float(), "slopes": slopes.float(), "means": means.float()}
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)
        self.linear = nn.Linear(count + len(ramps), width)
        nn.init.zeros_(self.linear.weight)  # the ramps' part, so that training starts from a smooth function
        nn.init.uniform_(self.linear.weight[:, :count], -(count**-0.5), count**-0.5)

    def forward(self, numbers: Tensor) -> Tensor:
        bounded = numbers.clamp(-100, 100)
        inputs = bounded * (1 + (bounded / 3).square()).rsqrt()
        if len(self.places):
            ramps = ((numbers.index_select(1, self.places) - self.starts) * self.slopes).clamp(0, 1)
            inputs = torch.cat([inputs, (ramps - self.means) * _RAMP_HEIGHT], 1)
        return self.linear(inputs.type_as(self.linear.weight))


class SharedLayer(nn.Module):
    """One matrix for all members, each of which scales the result in its own way."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.linear = nn.Dropout(dropout), nn.Linear(width, width)
        self.scales = nn.Parameter(torch.ones(MEMBERS * width))  # flat, so that weight decay passes it over

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.linear(self.dropout(x)) * self.scales.view(MEMBERS, 1, -1))


class Heads(nn.Module):
    """A linear layer for each member."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, MEMBERS * width) * 0.5 / math.sqrt(width))
        self.bias = nn.Parameter(torch.zeros(outputs * MEMBERS))

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weight.view(-1, MEMBERS, x.shape[2]).permute(1, 2, 0)
        return torch.baddbmm(self.bias.view(MEMBERS, 1, -1), x, weights)


class Spread(nn.Module):
    """Gives each member the same features under other signs, which is what makes them differ."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.signs = nn.Parameter(torch.randn(MEMBERS * width).sign())
        self.shifts = nn.Parameter(torch.randn(MEMBERS * width) * 0.1)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x * self.signs.view(MEMBERS, 1, -1) + self.shifts.view(MEMBERS, 1, -1))


class TabularEnsemble(nn.Module):
    def __init__(
        self,
        numbers: int,
        categories: int,
        outputs: int,
        layers: int,
        width: int,
        dropout: float,
        ramps: Sequence[Ramp],
    ) -> None:
        """`categories` counts the values of all categorical columns together; the id 0 stands for an unseen one."""
        super().__init__()
        self.numbers = Numbers(numbers, ramps, width) if numbers else None
        self.categories = nn.Embedding(categories + 1, width) if categories else None
        if self.categories:
            nn.init.normal_(self.categories.weight, std=0.1)
        self.spread = Spread(width)
        self.blocks = nn.Sequential(*(SharedLayer(width, dropout) for _ in range(layers)))
        self.head = Heads(width, outputs)

    def forward(self, numbers: Tensor, categories: Tensor, each_member: bool = False) -> Tensor:
        """(batch, outputs): the mean value, or the logarithms of the mean probabilities.

        The members learn apart, from what `each_member` gives: (members, batch, outputs).
        """
        parts = [self.numbers(numbers)] if self.numbers else []
        if self.categories:
            parts.append((self.categories(categories) * (categories > 0)[..., None]).sum(1))
        outputs = self.head(self.blocks(self.spread(parts[0] if len(parts) == 1 else torch.add(*parts)))).float()
        if each_member:
            return outputs
        return outputs.mean(0) if outputs.shape[2] == 1 else outputs.log_softmax(2).logsumexp(0) - math.log(MEMBERS)
