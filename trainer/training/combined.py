"""Several optimizers as one."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


class Combined(Optimizer):
    """It owns the groups and the state. A group added later goes to the first part."""

    found_inf: Tensor | None = None

    def __init__(self, parts: dict[str, Optimizer]) -> None:
        self.parts = parts
        super().__init__([group | {"method": name} for name, part in parts.items() for group in part.param_groups], {})
        name, first = next(iter(parts.items()))
        self.defaults = first.defaults | {"method": name}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        from_the_scaler = {"found_inf": self.found_inf, "grad_scale": getattr(self, "grad_scale", None)}
        for name, part in self.parts.items():
            # Handed over each time, since Accelerate replaces both, and DeepSpeed shows one group at a time.
            if groups := [group for group in self.param_groups if group["method"] == name]:
                vars(part).update(param_groups=groups, state=self.state, **from_the_scaler)
                part.step()
