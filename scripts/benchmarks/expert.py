"""The tuned loop for a GPU: bf16, the model compiled with its loss, fused AdamW, and for a small model one graph."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.deterministic
from torch import Tensor, nn

from benchmarks import tuned
from benchmarks.peers import DEVICE
from benchmarks.turns import Clock
from trainer.speed.graphs import has_graphs


def choose_kernels(is_deterministic: bool) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(is_deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32 = not is_deterministic, True


def token_loss(model: nn.Module, batch: tuned.Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1).float(), batch[1].flatten())


def train(
    model: nn.Module, batches: Iterator[tuned.Batch], loss: Any, with_muon: bool, as_one_graph: bool, clock: Clock
) -> None:
    """Until the clock ends it. The rate is constant, which spares the loop a copy in each step."""
    as_one_graph, parameters = as_one_graph and has_graphs(DEVICE), list(model.parameters())
    optimizers, compiled = tuned.optimizers(model, 6e-4, with_muon, capturable=as_one_graph), torch.compile(loss)

    def step(batch: tuned.Batch) -> None:
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type != "cpu", cache_enabled=False):
            mean = compiled(model, batch)
        mean.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()

    take = _captured(step, next(batches)) if as_one_graph else step
    for batch in batches:
        clock.tick(batch[1].numel())
        take(batch)


def _captured(step: Callable[[Any], None], first: tuned.Batch) -> Callable[[Any], None]:
    module: Any = torch.get_device_module(DEVICE)
    inputs, stream, graph = [part.clone() for part in first], module.Stream(), module.CUDAGraph()
    stream.wait_stream(module.current_stream())
    with module.stream(stream):
        for _ in range(3):
            step(inputs)
    module.current_stream().wait_stream(stream)
    with module.graph(graph, stream=stream):
        step(inputs)

    def replay(batch: tuned.Batch) -> None:
        for place, part in zip(inputs, batch, strict=True):
            place.copy_(part)
        graph.replay()

    return replay
