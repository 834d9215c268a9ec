"""A loss as two CUDA graphs, forward and backward. One launch then stands for hundreds, and the loop stays as it is."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.private.tensors import foreach_mul

Loss = Callable[[nn.Module, Any], Mapping[str, Tensor]]
_WARM_UP_PASSES = 2


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


class GraphedLoss:
    """For a loss whose Python does the same in every call, on batches that are dicts of tensors.

    The first training call is captured, and runs the model several times. Calls that are unlike it take the plain way.
    """

    def __init__(self, loss: Loss, model: nn.Module) -> None:
        self._loss, self._model = loss, model
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._capture: _Capture | None = None
        self._captured_for: Any = None

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> Mapping[str, Tensor]:
        if model is not self._model or not model.training or not torch.is_grad_enabled():
            return self._loss(model, batch)
        conditions = (
            [(name, tensor.shape, tensor.dtype) for name, tensor in batch.items()],
            [module.training for module in self._modules],
            [(parameter.requires_grad, parameter.data_ptr()) for parameter in self._parameters],
        )
        if self._capture is None:
            trained = [parameter for parameter in self._parameters if parameter.requires_grad]
            self._capture, self._captured_for = _Capture(self._loss, model, batch, trained), conditions
        capture = self._capture
        if conditions != self._captured_for or capture.awaits_backward() is not None:
            return self._loss(model, batch)
        for name, tensor in batch.items():
            capture.batch[name].copy_(tensor)
        loss = _Replay.apply(capture, *capture.parameters)
        return {name: loss if name == "loss" else value.clone() for name, value in capture.sums.items()}


class _Capture:
    """The graphs, and the tensors that they read and write."""

    def __init__(self, loss: Loss, model: nn.Module, batch: dict[str, Tensor], trained: list[Any]) -> None:
        self.batch = {name: tensor.clone() for name, tensor in batch.items()}
        self.awaits_backward: Callable[[], Any] = lambda: None
        """The autograd node of a forward pass whose activations are still in the graphs' memory."""
        device = trained[0].device
        module: Any = torch.get_device_module(device)
        stream = module.Stream()
        stream.wait_stream(module.current_stream())
        # Compiling and the libraries' lazy set-up cannot be captured, so they come first.
        with module.stream(stream):
            for number in range(_WARM_UP_PASSES):
                with _waiting_refused(device, number > 0):
                    found = torch.autograd.grad(loss(model, self.batch)["loss"], trained, allow_unused=True)
        module.current_stream().wait_stream(stream)
        self.parameters = [parameter for parameter, used in zip(trained, found, strict=True) if used is not None]
        self.forward, self.backward = module.CUDAGraph(), module.CUDAGraph()
        # Thread-local, since the loader's thread may pin memory meanwhile.
        options = {"stream": stream, "capture_error_mode": "thread_local"}
        with module.graph(self.forward, **options):
            sums = loss(model, self.batch)
        self.outer = torch.ones_like(sums["loss"])
        with module.graph(self.backward, pool=self.forward.pool(), **options):
            self.gradients = torch.autograd.grad(sums["loss"], self.parameters, self.outer)
        self.sums = {name: value.detach() for name, value in sums.items()}


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: _Capture, *_parameters: Tensor) -> Tensor:
        ctx.capture, capture.awaits_backward = capture, weakref.ref(ctx)
        capture.forward.replay()  # dropout draws from the generator as it is seeded now
        return capture.sums["loss"].clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        capture = ctx.capture
        if capture.awaits_backward() is not ctx:
            raise RuntimeError("a loss that replays CUDA graphs takes one backward pass. Call task.loss again")
        capture.awaits_backward = lambda: None
        capture.outer.copy_(outer)
        capture.backward.replay()
        # Copies, or `grad` would adopt the graph's memory, which the next micro-batch overwrites.
        return None, *foreach_mul(capture.gradients, 1.0)


@contextmanager
def _waiting_refused(device: torch.device, applies: bool) -> Iterator[None]:
    """A wait for the GPU would fail the capture, and a failed capture can leave the generator unusable."""
    if not applies or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
