"""`accelerator.backward` under DeepSpeed, which steps inside it. Accelerate's own knows one engine only."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from trainer.errors import InputError
from trainer.parallel.deepspeed import DeepSpeed
from trainer.private.zero import before_engine_backward


class Engines:
    def __init__(self) -> None:
        self.strategies: list[DeepSpeed] = []
        self._reached: set[DeepSpeed] = set()
        self._in_backward, self._hooks = False, ExitStack()

    def close(self) -> None:
        self._hooks.close()

    def add(self, strategy: DeepSpeed) -> None:
        self.strategies.append(strategy)
        if len(self.strategies) > 1 and strategy.accelerator.mixed_precision == "fp16":
            raise InputError("under DeepSpeed, several trained models cannot share fp16's loss scale. Use bf16")
        self._hooks.enter_context(before_engine_backward(strategy.engine, self._refuse_other_passes))
        for name in strategy.trained:
            hook = strategy.parameters[name].register_post_accumulate_grad_hook(lambda _: self._reached.add(strategy))
            self._hooks.callback(hook.remove)

    def _refuse_other_passes(self) -> None:
        if not self._in_backward:
            raise InputError(
                "DeepSpeed takes every backward pass through a model for a step's, so it cannot train a loss that "
                "takes gradients itself. Use accelerate_configs/ddp.yaml"
            )

    def backward(self, loss: Tensor, trained: list[Any], steps: bool, **options: Any) -> None:
        # The step comes before our guard. DeepSpeed skips it for a NaN gradient, so make that of any flaw.
        flaws = [flaw for strategy in self.strategies if (flaw := strategy.buffers.flaw()) is not None]
        for strategy in trained:
            strategy.refuse_freezing()
            strategy.engine.set_gradient_accumulation_boundary(steps)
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
        for strategy in trained if steps else ():
            strategy.engine.step()
