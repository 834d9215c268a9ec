"""torch.compile for a run's models and its loss. Models are compiled in place, so their names and types stay."""

import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn

from trainer.messages import say
from trainer.parallel.blocks import inside_recomputing, repeated_blocks
from trainer.private.compiler import with_known_graphs_only, without_duck_shapes, without_size_thresholds
from trainer.scoped import replaced
from trainer.speed.head import compiled_chunks

# Up to this many blocks, one graph of the whole model starts about as soon, and is faster.
_FEW_BLOCKS = 12
_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def launcher_compiles(accelerator: Accelerator) -> bool:
    return bool(accelerator.state.dynamo_plugin.backend != DynamoBackend.NO)


class Compiler:
    """With the launcher's dynamo settings, if it has any. While it is open, Accelerate itself compiles nothing."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, plugin = accelerator, accelerator.state.dynamo_plugin
        self._options: dict[str, Any] = plugin.to_kwargs() if launcher_compiles(accelerator) else {}
        self._options.pop("use_regional_compilation", None)
        self._is_regional = bool(plugin.use_regional_compilation)
        self.is_settled = False
        """Once the trial is over, the loss gets no new graphs."""
        self._patches = ExitStack()
        self._patches.enter_context(replaced(plugin, "backend", DynamoBackend.NO))

    def close(self) -> None:
        self._patches.close()

    @property
    def backend(self) -> str:
        return str(self._options.get("backend", "inductor"))

    def is_better_by_blocks(self, model: nn.Module, has_light_loss: bool) -> bool:
        """A loss that we know nothing of is compiled with its model, since its work may be most of the gain."""
        blocks = repeated_blocks(model)
        kinds = {tuple(parameter.shape for parameter in block.parameters()) for block in blocks}
        return self._is_regional or (has_light_loss and len(blocks) > _FEW_BLOCKS and len(kinds) <= 2)

    @contextmanager
    def compiled(self, models: list[nn.Module], by_blocks: bool, shapes_vary: bool) -> Iterator[None]:
        self._leave_out_graphs()
        options: Any = self._options | ({"dynamic": True} if shapes_vary else {})
        with ExitStack() as stack:
            stack.enter_context(without_duck_shapes())
            if shapes_vary:
                stack.enter_context(without_size_thresholds())
            stack.enter_context(compiled_chunks(partial(torch.compile, backend=self.backend)))
            for model in models:
                call = torch.compile(_new_caller(), **options)
                call = partial(_with_input_gradient, call) if by_blocks and shapes_vary else call
                # Of `forward` alone, so that the hooks of FSDP stay outside.
                for module in repeated_blocks(model) if by_blocks else [model]:
                    forward = inside_recomputing(module.forward, partial(_through, call))
                    stack.enter_context(replaced(module, "forward", forward))
            yield

    def loss(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """One graph with the model that it calls. Under DDP the wrapper divides the two.

        A call that fits no graph of the trial runs eagerly around the compiled model. Graphs made on the way would
        depend on the steps that this process has seen, and a resume would round otherwise.
        """
        caller = _new_caller()
        options: Any = self._options | {"fullgraph": False}
        compiling, settled = torch.compile(caller, **options), with_known_graphs_only(caller)
        return lambda *args, **kwargs: (settled if self.is_settled else compiling)(loss, *args, **kwargs)

    def _leave_out_graphs(self) -> None:
        """The compiler's CUDA graphs overwrite the gradients of one micro-batch with those of the next."""
        if self._accelerator.gradient_accumulation_steps == 1:
            return
        options = self._options
        if options.get("mode") in _WITHOUT_GRAPHS or self.backend == "cudagraphs":
            say(
                "the compiler's CUDA graphs, which the launcher asks for, are left out: they lose accumulated gradients"
            )
            options["mode"] = _WITHOUT_GRAPHS.get(options.get("mode", ""), options.get("mode"))
            options["backend"] = "aot_eager" if self.backend == "cudagraphs" else self.backend


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _through(call: Callable[..., Any], forward: Any) -> Any:
    """A partial, so that a deep copy of the model runs its own layers. `generate` reads its signature."""
    return update_wrapper(partial(call, forward), forward, updated=())


def _with_input_gradient(call: Callable[..., Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Behind a frozen embedding the first block's input needs no gradient, which would compile that block apart."""
    if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and torch.is_grad_enabled():
        args = (args[0] if args[0].requires_grad else args[0].detach().requires_grad_(), *args[1:])
    return call(forward, *args, **kwargs)


def _new_caller() -> Callable[..., Any]:
    """torch keeps graphs by their function's code, and at most eight. So each model gets code of its own."""
    return types.FunctionType(_call.__code__.replace(), globals())
