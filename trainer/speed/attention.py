"""Causal attention over rows that lie end to end, as a `transformers` attention function."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_VARLEN: Any = import_module(name) if find_spec(name := "torch.nn.attention.varlen") else None
_VARLEN_TAKES = frozenset(inspect.signature(_VARLEN.varlen_attn).parameters if _VARLEN else ())
_HALVES = (torch.bfloat16, torch.float16)


class PackedRows(NamedTuple):
    grid: Tensor
    """(rows, longest): each token's place in the packed sequence, padded on the right."""
    cells: Tensor
    """Each packed token's place in the flattened grid."""
    bounds: Tensor | None
    """Where each row begins, and the last one ends. With these, variable-length attention is used."""
    context: int


def has_varlen() -> bool:
    """It runs on a GPU, in half precision."""
    return {"window_size", "scale"} <= _VARLEN_TAKES


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    packing: PackedRows | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The states are (batch, heads, tokens, features), and the result is (batch, tokens, heads, features)."""
    if packing is None:
        return _sdpa(module, query, key, value, mask, options), None
    window = options.get("sliding_window")
    # Compiled, it must not depend on this batch's rows whether there is a mask.
    if window and window >= (packing.context if torch.compiler.is_compiling() else packing.grid.shape[1]):
        window = None
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    if packing.bounds is not None and is_plain:
        return _end_to_end(query, key, value, packing, window, options.get("scaling")), None
    return _side_by_side(module, query, key, value, packing, window, options), None


def _end_to_end(query: Tensor, key: Tensor, value: Tensor, rows: PackedRows, window: int | None, scale: Any) -> Tensor:
    query, key, value = (states[0].transpose(0, 1).to(_computing_type(value)) for states in (query, key, value))
    grouping = {"enable_gqa": True} if "enable_gqa" in _VARLEN_TAKES else {}
    if not grouping:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    longest, reach = rows.grid.shape[1], (window - 1 if window else -1, 0)
    return _VARLEN.varlen_attn(
        query, key, value, rows.bounds, rows.bounds, longest, longest, scale=scale, window_size=reach, **grouping
    )[None]


def _side_by_side(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rows: PackedRows, window: int | None, options: Any
) -> Tensor:
    """The plain twin. Its padding is on the right, where causal attention keeps every real token from seeing it."""
    grid, mask = rows.grid, None
    query, key, value = (
        states[0].transpose(0, 1).index_select(0, grid.flatten()).unflatten(0, grid.shape).transpose(1, 2)
        for states in (query, key, value)
    )
    if window:
        places = torch.arange(grid.shape[1], device=grid.device)
        mask = ((places[:, None] >= places) & (places[:, None] - places < window))[None, None]
    return _sdpa(module, query, key, value, mask, options).flatten(0, 1).index_select(0, rows.cells)[None]


def _sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # With grouped heads in fp32, CUDA has only the kernel that holds every pair of tokens.
    if not query.is_cpu and key.shape[1] != query.shape[1] and _computing_type(value) not in _HALVES:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, query, key, value, mask, **options)[0]


def _computing_type(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
