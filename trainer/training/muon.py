"""Muon for matrices and convolution kernels, on whole tensors and on any strategy's shards.

Muon (Jordan et al., 2024) steps along the momentum with its singular values brought near 1. This one also gives each
row of the step the same size, which is that of a usual AdamW step, so that one rate suits both.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor
from torch.optim import Optimizer

from trainer.parallel.piece import Piece
from trainer.private.tensors import foreach_copy_, foreach_sub_

_MOMENTUM = 0.85
_STEP_SIZE = 0.2
# Each round maps a singular value s to as + bs³ + cs⁵. Together they take 0.008 to 2 into about 0.45 to 1.55. They are
# the second to fourth of Polar Express (Amsel et al., 2025).
_ROUNDS = ((4.107, -2.948, 0.545), (3.949, -2.909, 0.552), (3.318, -2.488, 0.510))
_LARGEST_SINGULAR_VALUE = 1.95
_STACK_ELEMENTS = 2**23


class _Matrix(NamedTuple):
    weight: Piece
    gradient: Piece
    momentum: Piece
    holders: Any
    """The process group that has its pieces."""


class FastMuon(Optimizer):
    found_inf: Tensor | None = None
    """As on a fused optimizer: if it is above 0, the step changes nothing."""
    obeys_found_inf = True

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, dtype: torch.dtype = torch.float32
    ) -> None:
        """`dtype` is that of the matrix products. The momentum and the update are fp32."""
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike: dict[Any, list[_Matrix]] = {}
            for matrix in itertools.chain.from_iterable(map(self._matrices_in, group["params"])):
                weight = matrix.weight
                alike.setdefault((weight.shape, weight.start is None, weight.data.device), []).append(matrix)
            for (shape, is_whole, _), matrices in alike.items():
                sharers = 1 if is_whole else dist.get_world_size(matrices[0].holders)
                count = max(1, _STACK_ELEMENTS // math.prod(shape)) * sharers
                for first in range(0, len(matrices), count):
                    self._update(matrices[first : first + count], group["lr"], group["weight_decay"])

    def _matrices_in(self, parameter: Any) -> Iterator[_Matrix]:
        """One, or under DeepSpeed, whose flat partition stands in for the parameters, all of theirs."""
        if parameter.grad is None:
            return
        if "momentum_buffer" not in (state := self.state[parameter]):
            state["momentum_buffer"] = torch.zeros_like(parameter)
        cut = getattr(parameter, "cut_into_pieces", lambda tensor: [Piece.of(tensor)])
        mesh = getattr(parameter, "device_mesh", None)
        holders = None if mesh is None else mesh.get_group(mesh.ndim - 1)
        tensors = parameter, parameter.grad, state["momentum_buffer"]
        for weight, gradient, momentum in zip(*map(cut, tensors), strict=True):
            yield _Matrix(weight, gradient, momentum, holders)

    def _update(self, matrices: list[_Matrix], rate: Any, weight_decay: float) -> None:
        """Matrices of one shape share their kernels."""
        weights, gradients, momenta, (holders, *_) = zip(*matrices, strict=True)
        gradient, momentum = _joined(gradients), _joined(momenta)
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:  # fp16's, unless it was taken out before
            gradient.div_(loss_scale)
        if self.found_inf is not None:
            gradient, rate = momentum.where(self.found_inf > 0, gradient), rate * (self.found_inf == 0)
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        foreach_copy_([piece.data for piece in momenta], _split(momentum, momenta))
        direction = gradient.lerp_(momentum, _MOMENTUM)
        if weights[0].start is None:
            step = balanced(direction.view(len(weights), weights[0].shape[0], -1), self._dtype).reshape(-1)
        else:
            step = _balanced_in_shards(direction, weights, holders, self._dtype)
        step.add_(_joined(weights), alpha=weight_decay).mul_(rate)
        foreach_sub_([piece.data for piece in weights], _split(step, weights))


def _joined(pieces: Iterable[Piece]) -> Tensor:
    return torch.cat([piece.data.reshape(-1) for piece in pieces]).float()


def _split(joined: Tensor, like: tuple[Piece, ...]) -> list[Tensor]:
    parts = joined.split([piece.data.numel() for piece in like])
    return [part.view(piece.data.shape) for part, piece in zip(parts, like, strict=True)]


def _balanced_in_shards(direction: Tensor, pieces: tuple[Piece, ...], holders: Any, dtype: torch.dtype) -> Tensor:
    """The matrices are dealt out. Each process gets its own whole, as a sum with zeros, which is exact."""
    shape, device, parts = pieces[0].shape, PartialState().device, _split(direction, pieces)
    count = math.ceil(len(pieces) / dist.get_world_size(holders))
    shares = [slice(first, first + count) for first in range(0, len(pieces), count)]
    own_share, own = dist.get_rank(holders), None

    def room(share: slice) -> tuple[Tensor, list[Tensor]]:
        """For whole matrices, and the places of this process's parts in them."""
        wholes = torch.zeros(len(pieces[share]), math.prod(shape), device=device)
        places = zip(wholes, pieces[share], strict=True)
        return wholes, [whole[piece.start :][: piece.data.numel()] for whole, piece in places]

    for owner, share in enumerate(shares):
        wholes, places = room(share)
        foreach_copy_(places, [part.reshape(-1).to(device) for part in parts[share]])
        dist.reduce(wholes, group=holders, group_dst=owner)
        own = wholes if owner == own_share else own
    if own is not None:
        own = balanced(own.view(len(own), shape[0], -1), dtype).flatten(1)
    steps = []
    for owner, share in enumerate(shares):
        wholes, places = room(share)
        if own is not None and owner == own_share:
            wholes.copy_(own)
        dist.broadcast(wholes, group=holders, group_src=owner)
        steps.append(torch.cat(places))
    return torch.cat(steps).to(direction.device)


def balanced(stack: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Each of (count, rows, columns) made nearly orthogonal, and then its rows of one size."""
    is_tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if is_tall else stack
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-20)).to(dtype)
    for number, (a, b, c) in enumerate(_ROUNDS):
        gram = x @ x.mT
        if number == 0:  # its norm bounds the largest singular value more tightly than the matrix's own
            scale = _LARGEST_SINGULAR_VALUE**2 / (torch.linalg.matrix_norm(gram.float(), keepdim=True) + 1e-20)
            x, gram = x.mul_(scale.sqrt()), gram.mul_(scale)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = factor @ x
    x = (x.mT if is_tall else x).float()
    sizes = torch.linalg.vector_norm(x, dim=2, keepdim=True) / math.sqrt(x.shape[2])
    # A row that holds little but rounding errors must stay small, or launches would drift apart.
    return x * (_STEP_SIZE / sizes.clamp_min(0.02 / math.sqrt(max(x.shape[1:]))))
