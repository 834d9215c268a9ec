"""The toy task as a script that takes only the steps which a test has allowed, so the test knows where it stands."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import toy
from harness import wait_until

from trainer.cli.arguments import parse
from trainer.cli.script import exit_after

SETTINGS = {"steps": 25, "micro_batch_size": 6, "precision": "fp32"}
COMMAND = [
    __file__,
    *(word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", str(value))),
]


class Gate:
    def __init__(self, folder):
        self._folder, self._file = Path(folder), Path(f"{folder}.gate")

    def allow(self, steps):
        self._file.with_suffix(".new").write_text(str(steps))
        self._file.with_suffix(".new").replace(self._file)

    def _mark(self, step, processes):
        return Path(f"{self._folder}.waiting-{step}-of-{processes}")

    def hold(self, step):
        """In the script."""
        while step > int(self._file.read_text()):
            if os.environ["RANK"] == "0":
                self._mark(step, os.environ["WORLD_SIZE"]).touch()
            time.sleep(0.05)

    def wait_for(self, step, processes):
        wait_until(self._mark(step, processes).exists, 150)


def build(config):
    def loss(model, batch):
        Gate(config.out).hold(toy.Faults.step)
        return toy.loss(model, batch)

    return replace(toy.build(config), loss=loss)


if __name__ == "__main__":
    exit_after(lambda: toy.train(parse(toy.ToyConfig, sys.argv[1:])[0], build))
