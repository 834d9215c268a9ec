"""Autocast for the operators that matter here, with the types that CUDA gives them. All others pass through."""

from functools import partial

import torch
from torch.utils._pytree import tree_map

from simulated.counters import NAME
from simulated.memory import is_ours

_KEY = "AutocastPrivateUse1"
_every_operator, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_AS_ASKED = ("linear", "matmul", "addmm", "mm", "bmm", "conv1d", "conv2d", "scaled_dot_product_attention")
_FP32 = ("layer_norm", "cross_entropy_loss", "mse_loss", "softmax.int", "log_softmax.int")
# cuDNN's recurrent layers run in fp16 under autocast, also when bf16 was asked for.
_FP16 = ("lstm.input", "lstm.data", "gru.input", "gru.data")


def install():
    _every_operator.fallback(torch.library.fallthrough_kernel, _KEY)
    for names, dtype in ((_AS_ASKED, None), (_FP32, torch.float32), (_FP16, torch.float16)):
        for full_name in names:
            name, _, overload = full_name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _aten.impl(operator, partial(_run_in, dtype, operator), _KEY)


def _run_in(dtype, operator, /, *args, **kwargs):
    def cast(value):
        is_eligible = is_ours(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        args, kwargs = tree_map(cast, (args, kwargs))
        return operator(*args, **kwargs)
