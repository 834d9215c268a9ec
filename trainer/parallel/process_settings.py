"""What a launch changes in the whole process. It is in force only while an accelerator is made, and during its runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch

from trainer.devices.cpu import torch_threads
from trainer.devices.device import cublas_workspace
from trainer.private.accelerator import AccelerateState
from trainer.private.distributed import new_groups_wait
from trainer.process.host import in_turn, restoring
from trainer.scoped import environment, set_variables


class ProcessSettings:
    def __init__(self, variables: Mapping[str, str], timeout: timedelta) -> None:
        self._accelerate, self._timeout = AccelerateState(), timeout
        self._variables: dict[str, str | None] = dict(variables)
        self._threads: int | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """What the block changes is noted, and undone."""
        with in_turn(), restoring(), self._accelerate.installed(), new_groups_wait(self._timeout):
            variables, threads = dict(os.environ), torch.get_num_threads()
            try:
                yield
            finally:
                changed = {name for name, _ in variables.items() ^ dict(os.environ).items()}
                self._variables |= {name: os.environ.get(name) for name in changed}
                set_variables({name: variables.get(name) for name in changed})
                if torch.get_num_threads() != threads:
                    self._threads = torch.get_num_threads()
                    torch.set_num_threads(threads)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with in_turn(), restoring(), self._accelerate.installed(), environment(self._variables), ExitStack() as stack:
            stack.enter_context(cublas_workspace())
            stack.enter_context(new_groups_wait(self._timeout))
            if self._threads:
                stack.enter_context(torch_threads(self._threads))
            yield
