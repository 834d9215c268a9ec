"""The `perf/` figures, and a word when a run is held up by its data or by recompiling."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator

from trainer.devices.device import device_name, peak_memory
from trainer.messages import warn
from trainer.private.compiler import compiled_graphs
from trainer.report.flops import matmul_rate, peak_rate

_SLOW_DATA_SECONDS = 2.0


class Speed:
    """Times training alone: evaluation and saving are left out."""

    _pauses = 0

    def __init__(self, accelerator: Accelerator, counts_tokens: bool, flops: float | None) -> None:
        self._accelerator, self._counts_tokens, self._examples = accelerator, counts_tokens, 0
        self.flops = flops
        self._since, self._steps, self._count, self._waited = time.perf_counter(), 0, 0, 0.0
        self._steps_seen, self._total_waited = 0, 0.0
        self._steady_seconds, self._steady_waited, self._warned_of_data = 0.0, 0.0, False
        self._last_step_end = self._since
        self._graphs, self._compiling_steps = compiled_graphs(), 0

    def start(self) -> None:
        self._since = self._last_step_end = time.perf_counter()

    def step(self, count: int, examples: int, total_waited: float) -> None:
        now, waited = time.perf_counter(), total_waited - self._total_waited
        self._steps, self._count, self._waited = self._steps + 1, self._count + count, self._waited + waited
        self._steps_seen, self._total_waited = self._steps_seen + 1, total_waited
        self._examples += examples
        if self._steps_seen > 1:  # the first step also starts the workers and fills the window
            self._steady_seconds += now - self._last_step_end
            self._steady_waited += waited
        self._last_step_end = now
        self._advise()

    def _advise(self) -> None:
        if not self._warned_of_data and self._steady_waited > max(_SLOW_DATA_SECONDS, self._steady_seconds / 2):
            self._warned_of_data = True
            warn(
                f"this run spends {self._steady_waited / self._steady_seconds:.0%} of its time waiting for data. "
                "Raise --workers; --profile tries a few counts"
            )
        if (graphs := compiled_graphs()) != self._graphs:
            self._graphs, self._compiling_steps = graphs, self._compiling_steps + 1
            if self._compiling_steps == 5:
                warn(
                    "torch.compile keeps recompiling, which is slower than not compiling. Keep shapes and Python "
                    "values the same from step to step, or add --no-compile; TORCH_LOGS=recompiles names the cause"
                )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Blocks may nest, and the loop may log inside one."""
        began, self._pauses = time.perf_counter(), self._pauses + 1
        try:
            yield
        finally:
            self._pauses -= 1
        if not self._pauses:
            now = time.perf_counter()
            self._since, self._last_step_end = (
                min(then + now - began, now) for then in (self._since, self._last_step_end)
            )

    def take(self) -> dict[str, float]:
        """The figures since the last call."""
        if not self._steps:
            return {}
        accelerator, seconds = self._accelerator, time.perf_counter() - self._since
        figures = {
            "perf/step_seconds": seconds / self._steps,
            "perf/examples_per_second": self._examples / seconds,
            "perf/data_wait": self._waited / seconds,
            "perf/peak_memory_mb": peak_memory(accelerator.device) / 2**20,
        }
        if self._counts_tokens:
            figures["perf/tokens_per_second"] = self._count / seconds
        if self.flops and accelerator.is_main_process:
            with self.paused():
                rate = matmul_rate(accelerator.device, accelerator.mixed_precision) * accelerator.num_processes
            figures["perf/flops_per_second"] = self.flops * self._count / seconds
            figures["perf/flops_share"] = figures["perf/flops_per_second"] / rate
            if peak := peak_rate(device_name(accelerator.device), accelerator.mixed_precision):
                figures["perf/mfu"] = figures["perf/flops_per_second"] / (peak * accelerator.num_processes)
        self._since, self._steps, self._count, self._waited = time.perf_counter(), 0, 0, 0.0
        self._examples = 0
        return figures
