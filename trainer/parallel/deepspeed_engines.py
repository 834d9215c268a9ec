"""`accelerator.backward` under DeepSpeed, which steps inside it. Accelerate's own knows one engine only."""

from typing import Any

from torch import Tensor

from trainer.errors import InputError
from trainer.parallel.deepspeed import DeepSpeedBackend
from trainer.private.tensors import before_engine_backward


class Engines:
    def __init__(self) -> None:
        self.backends: list[DeepSpeedBackend] = []
        self._reached: set[DeepSpeedBackend] = set()
        self._in_backward = False

    def add(self, backend: DeepSpeedBackend) -> None:
        self.backends.append(backend)
        if len(self.backends) > 1 and backend.accelerator.mixed_precision == "fp16":
            raise InputError("under DeepSpeed, several trained models cannot share fp16's loss scale. Use bf16")
        before_engine_backward(backend.engine, self._refuse_other_passes)
        for name in backend.trained:
            backend.parameters[name].register_post_accumulate_grad_hook(lambda _: self._reached.add(backend))

    def _refuse_other_passes(self) -> None:
        if not self._in_backward:
            raise InputError(
                "DeepSpeed takes every backward pass through a model for a step's, so it cannot train a loss that "
                "takes gradients itself. Use accelerate_configs/ddp.yaml"
            )

    def backward(self, loss: Tensor, trained: list[Any], steps: bool, **options: Any) -> None:
        # The step comes before our guard. DeepSpeed skips it for a NaN gradient, so make that of any flaw.
        flaws = [flaw for backend in self.backends if (flaw := backend.buffers.flaw()) is not None]
        for backend in trained:
            backend.refuse_freezing()
            backend.engine.set_gradient_accumulation_boundary(steps)
        self._reached.clear()
        self._in_backward = True
        trained[0].engine.backward(loss * (1 + 0 * loss.detach() + sum(flaws)), **options)
        self._in_backward = False
        for other in self._reached.difference(trained):
            raise InputError(
                f"a backward pass reached {type(other.model).__name__}, and DeepSpeed cannot drop that gradient. Name "
                "the model in accelerator.accumulate to train it by this loss, or else call its requires_grad_(False) "
                "for the length of this pass"
            )
        for backend in trained if steps else ():
            backend.engine.step()
