"""Examples to a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from trainer.errors import InputError


def stack(examples: Sequence[Any], float64: bool, field: str = "the examples") -> Any:
    """Numbers, arrays and images become tensors, dicts and tuples keep their form, and the rest goes in lists."""
    first = examples[0]
    if isinstance(first, Mapping):
        if odd := next((example for example in examples if example.keys() != first.keys()), None):
            raise InputError(f"{field} have different keys: {list(first)} and {list(odd)}. Give the task a transform")
        return {key: stack([example[key] for example in examples], float64, f"the values of {key!r}") for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and first and isinstance(first[0], Tensor)):
        parts = enumerate(zip(*examples, strict=True))
        columns = [stack(column, float64, f"the values at [{at}]") for at, column in parts]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if not _is_numeric(first):
        return list(examples)
    try:
        if isinstance(first, Tensor):
            return torch.stack(list(examples))
        tensor = torch.from_numpy(np.array(examples))
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot stack {field}: they differ in shape, or some are missing. Give the task a transform that makes "
            "them alike, or a collate that pads"
        ) from error
    return tensor.float() if tensor.dtype == torch.float64 and not float64 else tensor


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return not value or _is_numeric(value[0])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor | Image | int | float)
