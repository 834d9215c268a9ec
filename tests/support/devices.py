"""What the GPU tests need to know of the device, which may be real or the one in simulation/."""

import gc
import json
import os
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toy
from torch import nn

import trainer
from trainer.cli import probes, profile
from trainer.devices.device import default_device
from trainer.process import phases

SIMULATION = {"PYTHONPATH": str(Path(__file__).parents[1] / "gpu" / "simulation")}
DEVICE = default_device()
IS_SIMULATED = DEVICE.type == "simulated"
# TF32 keeps 10 bits.
TOLERANCE = 1e-4 if IS_SIMULATED else 2e-2
only_real = pytest.mark.skipif(IS_SIMULATED, reason="the simulation does not cover this")
only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="it reads the simulation's counters")
two_devices = pytest.mark.skipif(not IS_SIMULATED and torch.accelerator.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def brief_tools(monkeypatch):
    """For the files that import it. The simulated device takes long over each step of --profile and --check."""
    monkeypatch.setattr(profile, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(profile, "_TRACED_STEPS", 1)
    monkeypatch.setattr(probes, "_OVERFIT_STEPS", 12 if IS_SIMULATED else probes._OVERFIT_STEPS)


@contextmanager
def in_steps(first, last, on_phase):
    """Calls `on_phase` as each phase of these steps begins, and with None after them."""
    step, before = 0, "other"

    def listen(phase):
        nonlocal step, before
        step, before = step + ((before, phase) == ("other", "data")), phase
        if first <= step <= last + 1:
            on_phase(phase if step <= last else None)

    with phases.listening(listen):
        yield
    assert step >= last


@contextmanager
def waits_in_steps(first=3, last=5):
    """Collects the host's waits for the device. On CUDA, a wait raises."""
    waits = Counter()

    def on_phase(phase):
        if IS_SIMULATED:
            waits.update(torch.simulated.counters.syncs if on_phase.is_counting else {})
            torch.simulated.counters.syncs.clear()
            on_phase.is_counting = phase is not None
        elif DEVICE.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if phase else "default")

    on_phase.is_counting = False
    try:
        with in_steps(first, last, on_phase):
            yield waits
    finally:
        on_phase(None)


@contextmanager
def own_launches_in_step(step=3):
    """Collects the kernels of one step outside its forward and backward passes."""
    own, launches = Counter(), torch.simulated.counters.launches

    def on_phase(phase):
        own.update(launches if on_phase.is_counting else {})
        launches.clear()
        on_phase.is_counting = phase not in (None, "forward", "backward")

    on_phase.is_counting = False
    with in_steps(step, step, on_phase):
        yield own


def quiet_config(out, **settings):
    """Its steps 3 to 5 neither log, evaluate nor save."""
    return toy.ToyConfig(out=out, steps=7, log_every=7, eval_every=0, save_every=0, ema=0.9, **settings)


def with_norms(layers):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.1 if n else None)) for n in range(layers)]
    return lambda config: toy.regression(model=nn.Sequential(*blocks, nn.Linear(4, 1)))


def measure_budgets(folder):
    found = {}
    for precision in ("fp32", "bf16", "fp16"):
        with waits_in_steps() as found[f"waits in {precision}"]:
            toy.train(quiet_config(folder / precision, precision=precision, micro_batch_size=6))
    for layers in (2, 53) if IS_SIMULATED else ():
        with own_launches_in_step() as found[f"launches with {layers} norms"]:
            trainer.train(with_norms(layers), replace(quiet_config(folder / str(layers)), steps=4))
    return found


class Probe(nn.Module):
    """Notes the device's memory at each call, and takes an argument that must stay on the CPU."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 256), *(nn.Linear(256, 256) for _ in range(8)), nn.Linear(256, 1))
        self.allocated = []

    def forward(self, x, lengths):
        assert lengths.is_cpu
        self.allocated.append(torch.get_device_module(DEVICE).memory_allocated())
        return self.layers(x)


def bytes_a_parameter(folder):
    """Between the micro-batches of a step, when the weights, the optimizer's state and the gradients all exist."""
    gc.collect()
    before, model = torch.get_device_module(DEVICE).memory_allocated(), Probe()
    task = toy.regression(model=model, loss=lambda model, batch: {"loss": model(batch[0], torch.ones(1)).sum()})
    trainer.train(task, toy.ToyConfig(out=folder, steps=3, micro_batch_size=2))
    return (model.allocated[-1] - before) / sum(parameter.numel() for parameter in model.parameters())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = measure_budgets(folder)
    if "ACCELERATE_USE_FSDP" not in os.environ:
        found["bytes a parameter"] = bytes_a_parameter(folder / "memory")
    (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
