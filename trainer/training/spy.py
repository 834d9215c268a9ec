"""Watches the operators of one pass of a user's loss, and turns its dropout off."""

import re
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONVERSIONS = {"item", "__float__", "float", "double", "to", "cpu", "detach", "clone", "neg", "squeeze"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv"}
_DISTANCES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)


class Reduction(NamedTuple):
    """How a number came about."""

    kind: str
    """"mean" or "sum"."""
    size: int
    """Of all that was reduced."""
    factors: list[float]
    """The plain numbers that it was then scaled by."""
    divisor: float | None = None
    """Of a cross-entropy's mean, which leaves out ignored targets and counts the others by their class's weight."""


class Spy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.dropout: set[float] = set()
        self.classes: list[int] = []
        self.broadcast: str | None = None
        """The shapes of a column and a row of which a loss took all pairs."""
        self.normalises_the_batch = self.communicates = False
        self.models_running = 0
        self._reductions: dict[int, tuple[Any, Reduction]] = {}

    def reduction_of(self, value: Any) -> Reduction | None:
        return self._reductions.get(id(value), (None, None))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is F.batch_norm:
            self.normalises_the_batch |= bool(kwargs.get("training"))
        elif kwargs.get("training") is True:
            self.dropout.add(args[10] if func is F.multi_head_attention_forward else kwargs.get("p", 0))
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention:
            self.dropout.add(args[4] if len(args) > 4 else kwargs.pop("dropout_p", 0))
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        elif func in _DISTANCES and len(args) > 1:
            row, column = sorted((list(tensor.shape) for tensor in args[:2]), key=len)
            if column == [*row, 1] and row > [1]:
                self.broadcast = f"{column} and {row}"
        elif func in (F.cross_entropy, F.nll_loss):
            self.classes.append(args[0].shape[min(1, args[0].ndim - 1)])
        elif (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            self.communicates |= not self.models_running  # a sharded model gathers its own weights
        result = func(*args, **kwargs)
        is_a_number = isinstance(result, float) or (isinstance(result, Tensor) and result.ndim == 0)
        if is_a_number and args and isinstance(args[0], Tensor) and (found := self._traced(func, name, args, kwargs)):
            self._reductions[id(result)] = result, found
        return result

    def _traced(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Reduction | None:
        if (kind := kwargs.get("reduction", name)) in ("mean", "sum") and args[0].ndim:
            is_over_classes = kind == "mean" and func in (F.cross_entropy, F.nll_loss)
            return Reduction(kind, args[0].numel(), [], _divisor(args[1], kwargs) if is_over_classes else None)
        if name in _CONVERSIONS:
            return self.reduction_of(args[0])
        parts = [self.reduction_of(operand) for operand in args if isinstance(operand, Tensor)]
        known = [part for part in parts if part and parts[0] and part.kind == parts[0].kind]
        operator = re.sub(r"^__[ri]?|_+$", "", name)
        if (
            operator not in _ARITHMETIC
            or len(known) < len(parts)
            or (len(known) > 1 and operator not in ("add", "sub"))
        ):
            return None
        factors = [float(operand) for operand in args if isinstance(operand, int | float)]
        factors += [factor for part in known for factor in part.factors]
        divisor = next((part.divisor for part in known if part.divisor), None)
        return Reduction(known[0].kind, sum(part.size for part in known), factors, divisor)


def _divisor(targets: Tensor, options: dict[str, Any]) -> float | None:
    if targets.is_floating_point():
        return None
    counted = targets[targets != options.get("ignore_index", -100)]
    return float(len(counted) if options.get("weight") is None else options["weight"][counted].sum())
