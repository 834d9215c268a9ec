"""torch's variable-length attention as its documentation describes it, with the kernel's rule on types."""

import itertools

import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from simulated import memory


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    if {query.dtype, key.dtype, value.dtype} not in (
        {torch.bfloat16},
        {torch.float16},
    ) or cu_seq_q.dtype != torch.int32:
        raise RuntimeError("FlashAttention only supports fp16 and bf16, with int32 bounds")
    (left, right), attended = window_size, []
    for start, end in itertools.pairwise(memory.on_host(cu_seq_q).tolist()):
        assert end - start <= min(max_q, max_k)
        behind = (places := torch.arange(end - start, device=query.device))[:, None] - places
        visible = ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
        states = (tensor[start:end].transpose(0, 1) for tensor in (query, key, value))
        attended.append(F.scaled_dot_product_attention(*states, visible, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(attended, 1).transpose(0, 1)


def install():
    varlen.varlen_attn = varlen_attn
