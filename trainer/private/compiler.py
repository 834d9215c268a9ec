"""torch.compile's switches and counters."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from trainer.scoped import setting

# A custom operator's body runs with this or without, by its caller, and a compiled function would tell the two apart.
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView


def without_duck_shapes() -> AbstractContextManager[None]:
    """The compiler takes sizes that are equal in the first batch for one size, and compiles again once they differ."""
    from torch.fx.experimental import _config

    return setting(_config, "use_duck_shape", False)


def without_size_thresholds() -> AbstractContextManager[None]:
    """On a GPU this fusion holds from some number of tokens on, and a batch on the other side compiles again."""
    from torch._inductor.config import triton

    return setting(triton, "mix_order_reduction", False) if hasattr(triton, "mix_order_reduction") else nullcontext()


def with_known_graphs_only(function: Any) -> Any:
    """It runs the graphs that the function has, or else eagerly. The public stance would hold for its callees too."""
    return torch._dynamo.run(function)


def mark_rows_dynamic(tensor: Tensor) -> None:
    """So that one graph serves any number of rows. `dynamic=True` would free every other size too."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def compiled_graphs() -> int:
    """So far in this process. torch publishes no count."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0
