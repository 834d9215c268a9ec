"""An accelerator in pure Python. It computes with the CPU's kernels and holds a program to a GPU's rules.

    PYTHONPATH=tests/gpu/simulation accelerate launch train.py

docs/devices.md says what it cannot show. It is built on torch's experimental hooks for a backend in Python, so it
follows the torch in constraints.txt.
"""

import os

from simulated.counters import NAME, counters

__all__ = ["NAME", "counters", "install"]


def install():
    from simulated import attention, autocast, collectives, kernels, recurrent, runtime

    os.environ["DS_ACCELERATOR"] = "cpu"  # Accelerate imports DeepSpeed if it is there
    runtime.install()
    kernels.install()
    recurrent.install()
    autocast.install()
    attention.install()
    collectives.install()
