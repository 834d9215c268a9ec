"""A GPT with rotary positions, pre-norm blocks, a squared-ReLU MLP and no biases."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.recipes.kit import Head

_TIE_ABOVE = 1024


class KeyValueCache:
    """One block's keys and values for a batch of sequences, each of which has its own length."""

    def __init__(self) -> None:
        self.states: Tensor | None = None
        """(batch, 2, heads, positions, features)"""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        """First for the prompts, padded on the right; then for one token of each sequence, at its position."""
        new = torch.stack([k, v], 1)
        if self.states is None:
            self.states = new
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        self.states = F.pad(self.states, (0, 0, 0, 1))
        self.states[torch.arange(len(q), device=q.device), :, :, positions] = new[:, :, :, 0]
        visible = torch.arange(self.states.shape[3], device=q.device) <= positions[:, None]
        return F.scaled_dot_product_attention(q, self.states[:, 0], self.states[:, 1], visible[:, None, None])


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        # Each block starts as the identity, which lets the learning rate be high.
        nn.init.zeros_(self.attention_out.weight)
        nn.init.zeros_(self.mlp_out.weight)

    def forward(
        self, x: Tensor, turns: Tensor, attend: Callable[..., Tensor] | None = None, visible: Tensor | None = None
    ) -> Tensor:
        batch, length, width = x.shape
        dropout = self.dropout * self.training
        qkv = _rotated(self.qkv(self.attention_norm(x)), turns)
        q, k, v = (part.transpose(1, 2) for part in qkv.view(batch, length, 3, self.heads, -1).unbind(2))
        if attend is None:
            attended = F.scaled_dot_product_attention(q, k, v, visible, dropout_p=dropout, is_causal=visible is None)
        else:
            attended = attend(q, k, v)
        x = x + F.dropout(self.attention_out(attended.transpose(1, 2).reshape(batch, length, width)), dropout)
        hidden = F.relu(self.mlp_in(self.mlp_norm(x)))
        return x + F.dropout(self.mlp_out(hidden * hidden), dropout)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    """Turns each pair of features by its angle. `turns` holds cosines and sines."""
    pairs = x.unflatten(-1, (-1, 2))
    if x.dtype == turns.dtype == torch.float32 and not torch.compiler.is_compiling():
        # One kernel in place of six. The compiler has no complex numbers, and fuses the six by itself.
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2)
    (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).type_as(x)


class GPT(nn.Module):
    turns: Tensor

    def __init__(self, vocabulary: int, layers: int, heads: int, width: int, context: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = Head(width, vocabulary, bias=False)
        nn.init.normal_(self.head.weight, std=0.02)
        if vocabulary > _TIE_ABOVE:  # two such tables would dwarf the blocks
            self.embedding.weight = self.head.weight
        pairs = width // heads // 2
        angles = torch.outer(torch.arange(context), 10_000 ** -(torch.arange(pairs) / pairs)).repeat(1, heads)
        # Queries and keys turn. Values get the angle 0, so that all three go through one product.
        angles = torch.cat([angles, angles, torch.zeros_like(angles)], 1)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], -1), persistent=False)

    def forward(
        self,
        tokens: Tensor,
        last: Tensor | None = None,
        caches: list[KeyValueCache] | None = None,
        targets: Tensor | None = None,
        separator: int | None = None,
    ) -> Tensor:
        """(batch, length) token ids to (batch, length, vocabulary) logits, or to the summed loss of `targets`.

        To generate, give the position of each sequence's `last` token, and get the logits of that one alone. Once the
        `caches`, one a block, have seen the prompts, `tokens` holds only that token. With a `separator`, attention
        stays within the document that each one begins.
        """
        x, turns = self.dropout(self.embedding(tokens)), self.turns[: tokens.shape[1]]
        if last is None:
            visible = None
            if separator is not None:
                documents = (tokens == separator).cumsum(1)
                visible = (documents[:, None, :, None] == documents[:, None, None]).tril()
            for block in self.blocks:
                x = block(x, turns, visible=visible)
            return self.head(self.norm(x), targets)
        goes_on = bool(caches and caches[0].states is not None)
        turns = self.turns[last][:, None] if goes_on else turns
        for number, block in enumerate(self.blocks):
            x = block(x, turns, partial(caches[number].attend, positions=last) if caches else None)
        return self.head(self.norm(x[:, 0] if goes_on else x[torch.arange(len(x), device=x.device), last]))
