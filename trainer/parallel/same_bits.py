"""--same-bits: what takes the place of DDP, and what is refused since it could not keep the promise."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.parallel.blocks import refuse_sparse
from trainer.parallel.ordered_buffers import OrderedBuffers
from trainer.parallel.ordered_sum import OrderedSum
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import Strategy

_EVEN_PASSES = (
    "--same-bits needs every backward pass inside accelerator.accumulate, and as many for each micro-batch. Add a "
    "term of the whole step to each micro-batch's loss, or drop the flag"
)


def refuse_the_launch(strategy: str, is_compiled: bool) -> None:
    if strategy not in ("single", "DDP"):
        raise InputError(
            f"--same-bits does not work under {strategy}, whose sums and updates depend on where the weights are cut. "
            "Use accelerate_configs/ddp.yaml, or drop the flag"
        )
    if is_compiled:
        raise InputError(
            "--same-bits does not work with a compiled model, whose kernels depend on the batches that each process "
            "has seen. Drop --compile or the launcher's dynamo_backend, or drop --same-bits"
        )


class SameBits(Strategy):
    """The model runs as in one process. `OrderedBackward` combines its gradients."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, ranks: Ranks) -> None:
        super().__init__(accelerator, model, ranks)
        self.buffers = OrderedBuffers(model, ranks)

    def prepare(self, given: nn.Module, optimizers: list[Any]) -> list[Any]:
        self.attach(self.accelerator.prepare_model(given, evaluation_mode=True))  # which leaves out DDP
        for tensor in (*given.parameters(), *given.buffers()) if self.accelerator.num_processes > 1 else ():
            if not tensor.is_sparse:
                dist.broadcast(first := tensor.detach().contiguous(), src=0)
                tensor.detach().copy_(first)
        return []

    def attach(self, prepared: nn.Module) -> None:
        refuse_sparse(self.model, "--same-bits", otherwise="drop the flag")
        for name, module in self.model.named_modules():
            if isinstance(module, nn.SyncBatchNorm):
                raise InputError(f"{name} is a SyncBatchNorm, which --same-bits cannot keep. Use a plain BatchNorm")
        super().attach(prepared)

    def describe(self) -> str:
        return "same bits"


class OrderedBackward:
    """`accelerator.backward`. Gradients appear in `grad` after the last micro-batch, added over all processes."""

    def __init__(self, accelerator: Accelerator, ranks: Ranks) -> None:
        self._accelerator, self._ranks = accelerator, ranks
        self._series: int | None = None
        self._passes: Counter[int] = Counter()
        self._sums: dict[tuple[int, int], OrderedSum] = {}

    @contextmanager
    def micro_batch(self, series: int) -> Iterator[None]:
        """Models that take turns have a series of micro-batches each."""
        outer, self._series, self._passes[series] = self._series, series, 0
        try:
            yield
        finally:
            self._series = outer

    def backward(self, loss: Tensor, parameters: list[Tensor], **options: Any) -> None:
        if self._series is None:
            raise InputError(_EVEN_PASSES)
        accelerator, key = self._accelerator, (self._series, self._passes[self._series])
        self._passes[self._series] += 1
        earlier = _take_gradients(parameters)
        # One division, where Accelerate's and DDP's two would round by the launch.
        loss = loss / (accelerator.gradient_accumulation_steps * accelerator.num_processes)
        (loss if accelerator.scaler is None else accelerator.scaler.scale(loss)).backward(**options)
        if key not in self._sums:
            self._sums[key] = OrderedSum(accelerator.gradient_accumulation_steps, self._ranks)
        self._sums[key].add(_take_gradients(parameters))
        total = self._sums.pop(key).total(parameters) if self._sums[key].is_complete else {}
        for parameter, gradient in (total | earlier).items():
            parameter.grad = (
                gradient.add_(total[parameter]) if parameter in total and parameter in earlier else gradient
            )

    def refuse_open_sums(self) -> None:
        """At the end of a step."""
        if self._sums:
            raise InputError(_EVEN_PASSES)


def _take_gradients(parameters: list[Tensor]) -> dict[Tensor, Tensor]:
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in gradients:
        parameter.grad = None
    return gradients
