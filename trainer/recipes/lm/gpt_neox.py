"""Our GPT's weights as those of `transformers`' GPT-NeoX, and back. No value changes."""

import re
from typing import Any

import torch

from trainer.recipes.kit import Stored, whole

StateDict = dict[str, Any]
LAYOUT = "gpt_neox"
_ENDS = {"embedding": "gpt_neox.embed_in", "norm": "gpt_neox.final_layer_norm", "head": "embed_out"}
_IN_A_BLOCK = {
    "attention_norm": "input_layernorm",
    "qkv": "attention.query_key_value",
    "attention_out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp_in": "mlp.dense_h_to_4h",
    "mlp_out": "mlp.dense_4h_to_h",
}


def _names(layers: int) -> dict[str, str]:
    blocks = ((n, ours, theirs) for n in range(layers) for ours, theirs in _IN_A_BLOCK.items())
    return _ENDS | {f"blocks.{n}.{ours}": f"gpt_neox.layers.{n}.{theirs}" for n, ours, theirs in blocks}


def their_weights(weights: StateDict, heads: int) -> StateDict:
    found: StateDict = {}
    for ours, theirs in _names(sum(name.endswith(".qkv.weight") for name in weights)).items():
        weight = Stored.of(weights[f"{ours}.weight"])
        found[f"{theirs}.weight"] = _reordered(weight, heads, back=False) if ours.endswith("qkv") else weight
        if re.search(r"norm$|\.mlp_", ours):  # it has biases there, and ours has none
            found[f"{theirs}.bias"] = torch.zeros(weight.shape[0], dtype=weight.dtype)
    return found


def our_weights(weights: StateDict, heads: int) -> StateDict:
    names = _names(sum(name.endswith(".query_key_value.weight") for name in weights))
    found = {f"{ours}.weight": weights[f"{theirs}.weight"] for ours, theirs in names.items()}
    return {name: _reordered(w, heads, back=True) if ".qkv." in name else w for name, w in found.items()}


def _reordered(qkv: Stored, heads: int, back: bool) -> Stored:
    """Theirs has a head's query, key and value together, and turns feature i with i + half, not with i + 1."""
    rows = torch.arange(qkv.shape[0]).view(3, heads, -1)
    rows[:2] = torch.cat([rows[:2, :, 0::2], rows[:2, :, 1::2]], -1)
    order = rows.transpose(0, 1).flatten()
    order = order.argsort() if back else order
    return Stored(qkv.shape, qkv.dtype, lambda start, stop: Stored.of(whole(qkv)[order]).read(start, stop))
