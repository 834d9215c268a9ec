"""--profile: where a step's time goes, and what to change. It drives the real loop, in a temporary folder."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Sized
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from trainer.cli.output import print_table
from trainer.config import Config
from trainer.devices.device import default_device, peak_memory
from trainer.messages import quiet, say
from trainer.private.compiler import compiled_graphs
from trainer.process import phases
from trainer.speed.estimates import compiles_by_default
from trainer.task import Build, Loop, Task

_PHASES = ("data", "forward", "backward", "optimizer")
_WARM_STEPS, _TIMED_SECONDS, _TRACED_STEPS = 2, 1.5, 3
_CUDA_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize")
_READS = ("aten::item", "aten::is_nonzero", "aten::nonzero")


class _Done(BaseException):
    """Ends the loop. It is no Exception, so that a user's loop does not catch it."""


@dataclass
class _Trial:
    """Times steps without the profiler, which would inflate small operators, and then traces a few."""

    least_steps: int
    traces: bool
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    step_seconds: float = 0.0
    recompiles: int = 0
    state_bytes: int = 0
    could_compile: bool = True
    device: torch.device = field(default_factory=default_device)
    profiler: Any = None
    _steps_begun: int = 0
    _began: float = 0.0
    _phase: str = "other"
    _entered: float = 0.0
    _traced_phase: ExitStack = field(default_factory=ExitStack)

    def run(self, build: Build, config: Config, loop: Loop) -> "_Trial":
        def measured_build(*given: Any) -> Task:
            task = build(*given)
            self.state_bytes = sum(p.nbytes * (4 if p.requires_grad else 1) for p in task.model.parameters())
            if (settled := task._hints.config) and settled.compile is None:  # as the real run would decide
                rows = len(task.train_data) if isinstance(task.train_data, Sized) else None
                real = replace(settled, steps=asked.steps, epochs=asked.epochs)._resolved(1, 1, rows)
                settled.compile = compiles_by_default(task, real)
            self.could_compile = not (settled or config).compile
            return replace(task, flops=task.flops or 0.0)

        asked = config
        with tempfile.TemporaryDirectory() as out, phases.listening(self._enter), quiet(), suppress(_Done):
            never = 10**9
            endless: Any = {"steps": never, "epochs": None, "log_every": never, "eval_every": 0, "save_every": 0}
            config = replace(config._kept_in(Path(out)), trackers=(), time_limit=None, save_minutes=0, **endless)
            loop(measured_build, config)
        return self

    def _enter(self, phase: str) -> None:
        self._traced_phase.close()
        if self.profiler is None:
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
            self.seconds[self._phase] += time.perf_counter() - self._entered
        if (self._phase, phase) == ("other", "data"):
            self._begin_step()
        if self.profiler is not None:
            self._traced_phase.enter_context(torch.profiler.record_function(phase))
        self._phase, self._entered = phase, time.perf_counter()

    def _begin_step(self) -> None:
        self._steps_begun += 1
        now, timed = time.perf_counter(), self._steps_begun - 1 - _WARM_STEPS
        if timed == 0:
            self.seconds.clear()
            self._began, self.recompiles = now, -compiled_graphs()
        elif self.profiler is not None:
            if timed == self.steps + _TRACED_STEPS:
                self.profiler.stop()
                raise _Done
        elif timed >= self.least_steps and now - self._began >= _TIMED_SECONDS:
            self.steps, self.step_seconds = timed, (now - self._began) / timed
            self.recompiles += compiled_graphs()
            if not self.traces:
                raise _Done
            self.profiler = torch.profiler.profile(activities=torch.profiler.supported_activities(), acc_events=True)
            self.profiler.start()

    def share(self, phase: str) -> float:
        return self.seconds[phase] / self.steps / self.step_seconds


def profile(build: Build, config: Config, loop: Loop) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it announces each start and stop
    resident = psutil.Process().memory_info().rss
    trial = _Trial(least_steps=4, traces=True).run(build, config, loop)
    say(f"a step takes {_ms(trial.step_seconds)} on {trial.device} (mean of {trial.steps})")
    shares = {phase: trial.share(phase) for phase in _PHASES}
    shares["other"] = max(0.0, 1 - sum(shares.values()))
    print_table([[f"  {name}", _ms(share * trial.step_seconds), f"{share:.0%}"] for name, share in shares.items()])
    _print_operators(trial)
    syncs = _syncs(trial) / _TRACED_STEPS
    on_cpu = " (reads of a tensor's value, each of which would stall a GPU)" if trial.device.type == "cpu" else ""
    say(f"device syncs in a step's forward and backward: {syncs:g}{on_cpu}")
    say(f"recompiles after warm-up: {trial.recompiles}")
    used = peak_memory(trial.device) - (resident if trial.device.type == "cpu" else 0)
    say(
        f"memory: {used / 2**20:,.0f} MB at the peak, against an estimate of {trial.state_bytes / 2**20:,.1f} MB for "
        "weights, gradients and optimizer; the rest is activations, data and workspace"
    )
    trace = Path(f"{Path(config.out).resolve()}-trace.json")
    trace.parent.mkdir(parents=True, exist_ok=True)
    trial.profiler.export_chrome_trace(str(trace))
    say(f"trace: {trace} (open it in Perfetto or chrome://tracing)")

    # Workers begin with a store of batches, so a trial must outlast it.
    waits = shares["data"] > 0.1
    counts = sorted({0, 1, 2, 4, min(16, os.cpu_count() or 1)} if waits else {0, 2})
    times = {
        count: _Trial(4 * count + 4 if waits else 3, False)
        .run(build, replace(config, workers=count), loop)
        .step_seconds
        for count in counts
    }
    say("a step with " + ", ".join(f"--workers {count}: {_ms(seconds)}" for count, seconds in times.items()))
    say(f"verdict: {_verdict(trial, shares, times, syncs, config)}")


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.2f} ms"


def _print_operators(trial: _Trial) -> None:
    labels = (*_PHASES, "other", "Optimizer.", "enumerate(", "autograd::")
    events = [event for event in trial.profiler.key_averages() if not event.key.startswith(labels)]
    # A kernel is listed beside the operator that launched it. The profiler does not see those of every device.
    kernels = [event for event in events if event.device_type.name != "CPU"]
    events, measure = (kernels, "self_device_time_total") if kernels else (events, "self_cpu_time_total")
    total = sum(getattr(event, measure) for event in events) or 1
    say("top operators:" if kernels or trial.device.type == "cpu" else "top operators, by the host's time:")
    top = sorted(events, key=lambda event: -getattr(event, measure))[:5]
    print_table(
        [[f"  {e.key[:70]}", f"{getattr(e, measure) / total:.0%}", f"{e.count // _TRACED_STEPS}×"] for e in top]
    )


def _syncs(trial: _Trial) -> int:
    def ancestors(event: Any) -> list[str]:
        return [event.cpu_parent.name, *ancestors(event.cpu_parent)] if event.cpu_parent else []

    def is_read(event: Any) -> bool:
        """Some operators read values for themselves. This counts those that Python code asked for."""
        return event.name in _READS and not any(name.startswith("aten::") for name in ancestors(event))

    events = [event for event in trial.profiler.events() if {"forward", "backward"} & set(ancestors(event))]
    # CUDA's own trace also shows the waits that no read causes, such as that of a blocking copy.
    return max(sum(map(is_read, events)), sum(event.name in _CUDA_WAITS for event in events))


def _verdict(trial: _Trial, shares: dict[str, float], times: dict[int, float], syncs: float, config: Config) -> str:
    if trial.recompiles:
        return "torch.compile keeps recompiling. Keep shapes and Python values fixed, or add --no-compile"
    # The fewest workers that come within a tenth of the best time.
    best = min(count for count, seconds in times.items() if seconds <= 1.1 * min(times.values()))
    compute = shares["forward"] + shares["backward"]
    if shares["data"] > 0.25:
        gain = trial.step_seconds / times[best]
        remedy = (
            f"--workers {best} makes a step {gain:.1f} times as fast"
            if gain > 1.15 and best > (config.workers or 0)
            else "More workers do not help, so make the transform cheaper or do its work once beforehand"
        )
        return f"the data is the bottleneck: {shares['data']:.0%} of a step waits for it. {remedy}"
    if trial.step_seconds < 0.005 or compute < 0.5:
        return "a step is so small that its fixed costs, the optimizer's included, dominate. Raise --batch-size"
    on_gpu = trial.device.type != "cpu"
    options = {
        "--compile": trial.could_compile,
        "--precision bf16": on_gpu and config.precision is None and not config._half_precisions,
        "a larger --micro-batch-size": config.micro_batch_size or config.grad_accum,
        "taking .item() and such out of the loss": on_gpu and syncs,
        "more processes, with accelerate_configs/ddp.yaml" if on_gpu else "a GPU": True,
    }
    advice = [option for option, applies in options.items() if applies]
    return f"compute is the bottleneck: {compute:.0%} of a step is forward and backward. Try {', or '.join(advice)}"
