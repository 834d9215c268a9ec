"""What the GPU tests need to know of the device, which may be real or the one in simulation/."""

import json
import os
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import toy
from torch import nn

import trainer
from trainer import phases
from trainer.backends.device import default_device

SIMULATION = {"PYTHONPATH": str(Path(__file__).parent / "simulation")}
DEVICE = default_device()
IS_SIMULATED = DEVICE.type == "simulated"
# TF32 keeps 10 bits.
TOLERANCE = 1e-4 if IS_SIMULATED else 2e-2
only_real = pytest.mark.skipif(IS_SIMULATED, reason="the simulation does not cover this")
only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="it reads the simulation's counters")
two_devices = pytest.mark.skipif(not IS_SIMULATED and torch.accelerator.device_count() < 2, reason="needs two GPUs")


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
def own_launches_in_step(step=4):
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
            toy.train(quiet_config(folder / precision, precision=precision, micro_batch_size=3))
    for layers in (2, 53) if IS_SIMULATED else ():
        with own_launches_in_step() as found[f"launches with {layers} norms"]:
            trainer.train(with_norms(layers), quiet_config(folder / str(layers)))
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = measure_budgets(folder)
    (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
