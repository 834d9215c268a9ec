"""A language model's head and its cross-entropy, a chunk of rows at a time, so that only one chunk's logits exist."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.devices import cpu_linear
from trainer.errors import InputError
from trainer.private.compiler import mark_rows_dynamic, without_view_tracking
from trainer.private.tensors import onednn_linear

IGNORED = -100
# The logits of so few classes are no larger than a block's activations.
_FEW_CLASSES = 1024
# Logits in a chunk. Fewer would leave the matrix products short of their full rate.
_CPU_CHUNK, _DEVICE_CHUNK = 2**25, 2**27
# Tensor cores need rows whose length is a multiple of this.
_ALIGNMENT = 64
_compiled_softmax: Callable[..., tuple[Tensor, Tensor]] | None = None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["sum", "none"] = "sum",
    scale: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, without ever holding all the logits.

    A target of -100 is left out. The logits are multiplied by `scale`, and then become `cap * tanh(logits / cap)`.
    """
    if reduction not in ("sum", "none") or hidden.shape[:-1] != targets.shape:
        raise InputError(
            f"linear_cross_entropy got hidden states {list(hidden.shape)}, targets {list(targets.shape)} and "
            f'reduction={reduction!r}. Give one target for each hidden state, and "sum" or "none"'
        )
    rows, wanted, device = hidden.flatten(0, -2), targets.flatten(), hidden.device.type
    if len(weight) <= _FEW_CLASSES:
        logits = _scaled(_at_least_fp32(F.linear(rows, weight, bias)), scale, cap or 0.0)
        losses = F.cross_entropy(logits, wanted, reduction=reduction)
        return losses if reduction == "sum" else losses.view(targets.shape)
    rows = rows.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype)
    # fp16's small gradients survive only with the loss scale, which is known in the backward pass.
    if reduction == "sum" and rows.dtype != torch.float16 and torch.is_grad_enabled():
        needed = [tensor is not None and tensor.requires_grad for tensor in (rows, weight, bias)]
        return _total(rows, weight, wanted, bias, scale, cap or 0.0, needed)[0]
    losses = _each(rows, weight, wanted, bias, scale, cap or 0.0)
    return losses.sum() if reduction == "sum" else losses.view(targets.shape)


class Head(nn.Linear):
    """Given targets, it returns their summed loss. It is a layer's forward so that ZeRO-3 gathers the weight for it."""

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return super().forward(input)
        return linear_cross_entropy(input, self.weight, targets, self.bias)


@contextmanager
def compiled_chunks(compiler: Callable[[Any], Any]) -> Iterator[None]:
    """A compiled model sees the loss as one operator, so the work between its matrix products is compiled apart."""
    global _compiled_softmax
    # The compiler's deterministic mode is a context variable, and a GPU's backward pass runs in another thread.
    compiled, context = compiler(_softmax_for_the_compiler), copy_context()

    def softmax(logits: Tensor, targets: Tensor, factors: Tensor, *settings: Any) -> Any:
        with without_view_tracking():
            # Tensors of their own, or it would be compiled for the places that they have in the whole.
            chunk = [logits.detach(), targets.clone(), factors.clone()]
            for tensor in chunk:
                mark_rows_dynamic(tensor)
            return context.copy().run(compiled, *chunk, *settings)

    before, _compiled_softmax = _compiled_softmax, softmax
    try:
        yield
    finally:
        _compiled_softmax = before


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _scaled(logits: Tensor, scale: float, cap: float) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    return cap * torch.tanh(logits / cap) if cap else logits


def _softmax_in_place(
    logits: Tensor, targets: Tensor, factors: Tensor, classes: int, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of factors × losses by the logits. Columns past `classes` are padding."""
    scores = _scaled(_at_least_fp32(logits), scale, cap)
    slopes = 1 - (scores / cap).square_() if cap else None
    scores[:, classes:].fill_(-math.inf)
    scores.sub_(scores.amax(1, keepdim=True))
    chosen = scores.gather(1, targets[:, None])
    total = scores.exp_().sum(1, keepdim=True)
    scores.scatter_(1, targets[:, None], scores.gather(1, targets[:, None]) - total)
    scores.mul_(factors[:, None] * scale / total)
    return (total.log() - chosen)[:, 0], (scores if slopes is None else scores.mul_(slopes)).to(logits.dtype)


def _softmax_for_the_compiler(
    logits: Tensor, targets: Tensor, factors: Tensor, classes: int, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The same, with no scatter, so that it fuses into one kernel and the fp32 logits are never stored."""
    columns, scores = torch.arange(logits.shape[1], device=logits.device), _scaled(_at_least_fp32(logits), scale, cap)
    is_target, real = columns == targets[:, None], scores.masked_fill(columns >= classes, -math.inf)
    total = real.logsumexp(1, keepdim=True)
    gradient = ((real - total).exp() - is_target.to(real.dtype)) * (factors[:, None] * scale)
    gradient = gradient * (1 - (scores / cap).square()) if cap else gradient
    return (total - scores.gather(1, targets[:, None]))[:, 0], gradient.to(logits.dtype)


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    scale: float,
    cap: float,
    factors: Tensor | None,
    needed: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's loss, and those gradients of factors × losses that are `needed`: by hidden, weight and bias."""
    classes, counted = len(weight), targets != IGNORED
    padding = 0 if hidden.is_cpu else -classes % _ALIGNMENT
    table = F.pad(weight.to(hidden.dtype), (0, 0, 0, padding)) if padding else weight.to(hidden.dtype)
    offsets = None if bias is None else F.pad(bias.to(hidden.dtype), (0, padding))
    losses, by_hidden, by_weight, by_bias = _room(hidden, weight, bias, needed)
    factors, targets = counted.to(losses.dtype) if factors is None else factors * counted, targets * counted
    softmax = _compiled_softmax if _compiled_softmax and any(needed) and len(hidden) > 1 else _softmax_in_place
    # Equal chunks, so that none has a single row, which the compiler would treat as another shape.
    count = max(1, math.ceil(len(hidden) * classes / (_CPU_CHUNK if hidden.is_cpu else _DEVICE_CHUNK)))
    bounds = [len(hidden) * number // count for number in range(count + 1)]
    onednn = hidden.is_cpu and hidden.dtype == torch.float32 and cpu_linear.is_faster()
    room = hidden.new_empty(0 if onednn else math.ceil(len(hidden) / count), len(table))
    for part in map(slice, bounds, bounds[1:]) if len(hidden) else ():
        rows = hidden[part]
        logits = onednn_linear(rows, table) if onednn else torch.mm(rows, table.T, out=room[: len(rows)])
        logits = logits if offsets is None else logits.add_(offsets)
        losses[part], gradient = softmax(logits, targets[part], factors[part], classes, scale, cap)
        if needed[0]:
            by_hidden[part] = onednn_linear(gradient, table.T) if onednn else gradient @ table
        if needed[1] and onednn:
            by_weight += cpu_linear.weight_gradient(gradient, rows, table)
        elif needed[1] and by_weight.dtype == rows.dtype and not padding:
            by_weight.addmm_(gradient.T, rows)
        elif needed[1]:
            by_weight += (gradient.T @ rows)[:classes]
        if needed[2]:
            by_bias += gradient.sum(0, dtype=by_bias.dtype)[:classes]
        del logits, gradient
    return losses.masked_fill_(~counted, 0), by_hidden, by_weight, by_bias


def _room(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, needed: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What is summed over chunks is summed in fp32. A gradient that is not needed is empty."""
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return (
        hidden.new_empty(hidden.shape[0], dtype=wide),
        hidden.new_empty(hidden.shape if needed[0] else 0),
        hidden.new_zeros(weight.shape if needed[1] else 0, dtype=wide),
        hidden.new_zeros(weight.shape[0] if needed[2] else 0, dtype=wide),
    )


# These are operators so that the compiler does not unroll the chunks, which would let it hold them all.
@torch.library.custom_op("trainer::head_total", mutates_args=())
def _total(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, scale: float, cap: float, needed: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """All rows of a sum get the same outer factor, so their gradients can be made while the logits are at hand."""
    losses, *gradients = _in_chunks(hidden, weight, targets, bias, scale, cap, None, needed)
    return losses.sum(), *gradients  # type: ignore[return-value]


@torch.library.custom_op("trainer::head_each", mutates_args=())
def _each(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, scale: float, cap: float) -> Tensor:
    return _in_chunks(hidden, weight, targets, bias, scale, cap, None, [False] * 3)[0]


@torch.library.custom_op("trainer::head_gradients", mutates_args=())
def _gradients(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    scale: float,
    cap: float,
    factors: Tensor,
    needed: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """For rows that are weighed after their losses are known. It makes the logits a second time."""
    return _in_chunks(hidden, weight, targets, bias, scale, cap, factors, needed)[1:]


@_total.register_fake
def _(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Any, scale: float, cap: float, needed: Any) -> Any:
    losses, *gradients = _room(hidden, weight, bias, needed)
    return losses.sum(), *gradients


@_each.register_fake
def _(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Any, scale: float, cap: float) -> Tensor:
    return _room(hidden, weight, bias, [False] * 3)[0]


@_gradients.register_fake
def _(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Any, scale: Any, cap: Any, _: Any, needed: Any) -> Any:
    return _room(hidden, weight, bias, needed)[1:]


def _keep_gradients(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.needed = inputs[-1]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _total_backward(ctx: Any, outer: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    made = zip(ctx.saved_tensors, ctx.needed, strict=True)
    by_hidden, by_weight, by_bias = (gradient * outer if is_needed else None for gradient, is_needed in made)
    return by_hidden, by_weight, None, by_bias, None, None, None


def _keep_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.scale, ctx.cap = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _each_backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
    needed = [ctx.needs_input_grad[0], ctx.needs_input_grad[1], ctx.saved_tensors[3] is not None]
    made = zip(_gradients(*ctx.saved_tensors, ctx.scale, ctx.cap, factors, needed), needed, strict=True)
    by_hidden, by_weight, by_bias = (gradient if is_needed else None for gradient, is_needed in made)
    return by_hidden, by_weight, None, by_bias, None, None


_total.register_autograd(_total_backward, setup_context=_keep_gradients)
_each.register_autograd(_each_backward, setup_context=_keep_inputs)
LOSS_OPERATORS = (torch.ops.trainer.head_total.default, torch.ops.trainer.head_each.default)
"""Each begins with the hidden states, the weight and the targets."""
