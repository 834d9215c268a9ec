"""Inputs for the head in chunks, and its plain twin."""

import torch
import torch.nn.functional as F

CLASSES = 1031


def inputs(rows, seed=0, dtype=torch.float32):
    draw = torch.Generator().manual_seed(seed)
    shapes = (2, rows, 8), (CLASSES, 8), (CLASSES,)
    hidden, weight, bias = (torch.randn(shape, generator=draw, dtype=dtype).requires_grad_() for shape in shapes)
    targets = torch.randint(CLASSES, (2, rows), generator=draw)
    return hidden, weight, targets.masked_fill(torch.rand(2, rows, generator=draw) < 0.3, -100), bias


def plain(hidden, weight, targets, bias, reduction="sum", scale=1.0, cap=None):
    logits = F.linear(hidden, weight, bias).float() * scale
    logits = cap * torch.tanh(logits / cap) if cap else logits
    return F.cross_entropy(logits.movedim(-1, 1), targets, reduction=reduction)


def results(function, hidden, weight, targets, bias, **options):
    losses = function(hidden, weight, targets, bias, **options)
    weighed = (losses * torch.linspace(0.5, -2, losses.numel()).view(losses.shape)).sum()
    learning = [tensor for tensor in (hidden, weight, bias) if tensor is not None and tensor.requires_grad]
    return losses, *torch.autograd.grad(weighed, learning)
