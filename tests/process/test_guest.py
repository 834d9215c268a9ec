"""As a library, the trainer leaves the process as it found it."""

import asyncio
import gc
import logging
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import samples
import torch
import toy
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import find_executable_batch_size
from harness import assert_identical, checkpoints, cli, run, started
from toy import ToyConfig, regression

import trainer
from trainer import Config, Stopped, TrainerError
from trainer.private.accelerator import AccelerateState
from trainer.process import allocator, watchdog
from trainer.process.host import owning_the_process
from trainer.process.signals import STOP_SIGNALS


def process_state():
    return {
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGURG)],
        "warnings": (list(warnings.filters), warnings.showwarning),
        "loggers": [logging.getLogger(name).level for name in ("transformers", "DeepSpeed", "torch.onnx")],
        "torch": (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            vars(torch.Tensor).get("data"),
        ),
        "accelerate": [dict(kind._shared_state) for kind in (PartialState, AcceleratorState, GradientState)],
        "threads": {thread.name for thread in threading.enumerate()} & {"watchdog", "checkpoint"},
    }


def doing_in_step(step, action):
    def build(config):
        def loss(model, batch):
            if toy.Faults.step == step and model.training:
                action()
            return toy.loss(model, batch)

        return replace(toy.build(config), loss=loss)

    return build


@pytest.fixture
def handlers():
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("changes", [{}, {"same_bits": True}, {"fault": "raise@2"}, {"batch_size": 5, "grad_accum": 2}])
def test_a_run_puts_back_what_it_changes_however_it_ends(changes, tmp_path):
    toy.train(ToyConfig(out=tmp_path / "imports", steps=1))  # libraries add warning filters as they load
    before = process_state()
    try:
        toy.train(ToyConfig(out=tmp_path / "run", steps=3, **changes))
    except (ValueError, TrainerError):
        assert changes.keys() & {"fault", "grad_accum"}
    assert process_state() == before


def test_fine_tuning_and_its_model_put_transformers_logging_back(tmp_path):
    from transformers.utils import logging as theirs

    model, data = samples.tiny_language_model(tmp_path / "model"), samples.sums_file(tmp_path / "sums.jsonl")
    theirs.set_verbosity_warning()
    theirs.enable_progress_bar()
    cli(
        "train",
        "finetune",
        "--model",
        model,
        "--data",
        data,
        "--steps",
        1,
        "--batch-size",
        2,
        "--out",
        tmp_path / "run",
    )
    trainer.load(tmp_path / "run").predict("a", max_tokens=1)
    assert theirs.get_verbosity() == logging.WARNING and theirs.is_progress_bar_enabled()


def test_a_finished_run_holds_on_to_no_memory(tmp_path):
    gc.disable()
    try:
        weight = weakref.ref(trainer.train(regression, Config(out=tmp_path, steps=2)).model.weight)
        assert weight() is None
    finally:
        gc.enable()


def test_a_random_search_draws_anew_for_each_trial(tmp_path):
    rates = set()
    for trial in range(4):
        rates.add(rate := 10 ** random.uniform(-4, -1) * np.random.rand() * torch.rand(()).item())
        trainer.train(regression, Config(out=tmp_path / str(trial), steps=2, lr=rate))
    assert len(rates) == 4


def test_the_programs_own_accelerator_works_on_and_changes_nothing(tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a", steps=3))
    with AccelerateState().installed():  # so that other tests do not get it
        own = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
        toy.train(ToyConfig(out=tmp_path / "b", steps=3))
        assert (own.mixed_precision, own.gradient_accumulation_steps) == ("bf16", 4)
        model = own.prepare(torch.nn.Linear(2, 2))
        assert own.prepare(torch.optim.SGD(model.parameters())).gradient_state.num_steps == 4
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_a_run_inside_a_step_of_another_changes_neither(tmp_path):
    inner = Config(out=tmp_path / "inner", steps=3, grad_accum=2)
    toy.train(ToyConfig(out=tmp_path / "a", steps=4))
    toy.train(ToyConfig(out=tmp_path / "b", steps=4), doing_in_step(2, lambda: trainer.train(regression, inner)))
    assert_identical(tmp_path / "b", tmp_path / "a")
    assert_identical(inner.out, trainer.train(regression, replace(inner, out=tmp_path / "alone")).folder)


def test_runs_in_threads_take_turns(tmp_path):
    def build(config):
        return regression(model=torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1)))

    configs = [Config(out=tmp_path / str(seed), steps=60, seed=seed, grad_accum=1 + seed) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda config: trainer.train(build, config), configs))
    for config in configs:
        assert_identical(
            config.out, trainer.train(build, replace(config, out=tmp_path / f"{config.seed}-alone")).folder
        )


def test_the_programs_handler_is_called_too_and_its_exit_waits_for_the_checkpoint(handlers, tmp_path):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("SIGUSR1"))
    with pytest.raises(Stopped, match="at step 2"):
        toy.train(ToyConfig(out=tmp_path / "a", fault="SIGUSR1@2"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    with pytest.raises(SystemExit, match="3"):
        toy.train(ToyConfig(out=tmp_path / "b", fault="SIGTERM@2"))
    assert heard == ["SIGUSR1"] and checkpoints(tmp_path / "b") == [2]


def test_an_ignored_signal_stays_ignored_and_a_new_handler_stays(handlers, tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert toy.train(ToyConfig(out=tmp_path / "a", steps=3, fault="SIGINT@2")).step == 3
    toy.train(ToyConfig(out=tmp_path / "b", steps=2), doing_in_step(1, lambda: signal.signal(signal.SIGUSR1, print)))
    assert signal.getsignal(signal.SIGUSR1) is print and signal.getsignal(signal.SIGINT) == signal.SIG_IGN


def test_asyncio_still_hears_its_signals(tmp_path):
    async def program():
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, (heard := asyncio.Event()).set)
        toy.train(ToyConfig(out=tmp_path / "run", steps=3, fault="SIGHUP@2"))
        return await asyncio.wait_for(heard.wait(), 10)

    assert asyncio.run(program())


def test_a_signal_raises_nothing_into_the_programs_code_but_for_ctrl_c(tmp_path):
    def build(number):
        def sending(config):
            signal.raise_signal(number)
            finished.append(number)
            return regression()

        return sending

    finished = []
    for number in (signal.SIGTERM, signal.SIGINT):
        with pytest.raises(Stopped, match="before training began"):
            trainer.train(build(number), Config(out=tmp_path))
    assert finished == [signal.SIGTERM]


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_stall_is_named_and_neither_the_run_nor_the_process_is_ended(in_a_thread, tmp_path, capsys, monkeypatch):
    def wait_for_the_report():
        while "It waits on" not in "".join(said):
            time.sleep(0.2)
            said.append(capsys.readouterr().err)
        time.sleep(0.5)

    monkeypatch.setattr(watchdog, "EXIT_SECONDS", 0)
    said, config = [], ToyConfig(out=tmp_path, steps=3, stall_timeout="1s")
    with ThreadPoolExecutor(1) as pool:
        train = (lambda *given: pool.submit(toy.train, *given).result()) if in_a_thread else toy.train
        assert train(config, doing_in_step(2, wait_for_the_report)).step == 3
    assert "stalled in step 2" in "".join(said) and "in wait_for_the_report" in "".join(said)


@pytest.mark.slow
def test_a_run_that_stands_in_a_debugger_is_not_stalled(tmp_path):
    program = f"""
import io, pdb, sys, time, pathlib, toy, trainer, torch._dynamo, trainer.loop
class Slow(io.StringIO):
    def readline(self):
        time.sleep(5)
        return "continue\\n"
def build(config):
    pdb.Pdb(stdin=Slow(), stdout=sys.stdout, nosigint=True).set_trace()
    return toy.regression()
trainer.main(build, trainer.Config(out=pathlib.Path({str(tmp_path)!r}), steps=2, stall_timeout="3s"))
"""
    assert "stood still" not in run(sys.executable, "-c", program)


@pytest.mark.slow
def test_a_micro_batch_that_computes_for_long_is_no_stall(tmp_path):
    def compute():
        until = time.monotonic() + 4
        while time.monotonic() < until:
            pass

    with owning_the_process():
        assert toy.train(ToyConfig(out=tmp_path, steps=3, stall_timeout="3s"), doing_in_step(3, compute)).step == 3


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not count a process's bytes")
@pytest.mark.parametrize("to_a_file", [True, False])
@pytest.mark.slow
def test_a_slow_download_counts_as_activity_and_waiting_does_not(to_a_file, tmp_path):
    """In a process of its own, since this one's other threads and children count too."""
    program = f"""
import socket, sys, threading, time
from trainer.process.activity import Activity
connection, activity = socket.create_connection(("127.0.0.1", int(sys.argv[1]))), Activity()
def download():
    with open({str(tmp_path / "file")!r}, "wb", 0) as file:
        while True:
            file.write(bytes(10_000)) and time.sleep(0.1) if {to_a_file} else connection.recv(1 << 16)
def is_busy():
    activity.forget(), activity.is_busy(), time.sleep(1.1)
    return activity.is_busy()
idle = is_busy()
connection.send(b"go")
threading.Thread(target=download, daemon=True).start()
print(idle, is_busy())
"""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        started(sys.executable, "-c", program, server.getsockname()[1]) as process,
    ):
        with server.accept()[0] as connection, suppress(ConnectionError):
            connection.recv(2)
            while process.poll() is None:
                connection.send(bytes(0 if to_a_file else 10_000))
                time.sleep(0.1)
        assert process.communicate()[0] == "False True\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("[enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_running_out_of_memory_is_still_torchs_error_with_our_advice(error, tmp_path):
    def loss(model, batch):
        if len(batch[0]) > 2:
            raise error
        return {"loss": model(batch[0]).square().sum()}

    def fit(size):
        return trainer.train(regression(loss=loss), Config(out=tmp_path, steps=2, batch_size=size)).step

    with pytest.raises(torch.OutOfMemoryError, match="--micro-batch-size 2"):
        fit(4)
    assert find_executable_batch_size(fit, starting_batch_size=4)() == 2


def test_the_program_may_change_its_directory(tmp_path, monkeypatch):
    def build(moves):
        def loss(model, batch):
            if moves:
                os.chdir(tmp_path / "elsewhere")
            return {"loss": model(batch["v"].float()[:, None].expand(-1, 4)).square().sum()}

        return lambda _: regression(train_data=trainer.source("rows.jsonl"), val_data="holdout", loss=loss)

    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"v": {number}}}\n' for number in range(50)))
    monkeypatch.chdir(tmp_path)
    for name, moves in (("a", False), ("b", True)):
        result = trainer.train(build(moves), Config(out=name, checkpoints=f"store-{name}", steps=6, save_every=2))
    assert_identical(result.folder, tmp_path / "a")
    assert not os.listdir(tmp_path / "elsewhere")


def test_only_a_process_that_is_ours_has_its_allocator_tuned(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(allocator, "_glibc", lambda: type("libc", (), {"mallopt": lambda *given: calls.append(given)}))
    trainer.train(regression, Config(out=tmp_path / "a", steps=1))
    assert not calls
    with owning_the_process():
        trainer.train(regression, Config(out=tmp_path / "b", steps=1))
    assert calls


@pytest.mark.slow
def test_importing_the_package_patches_nothing():
    program = """
import importlib, pkgutil, sys
import accelerate, accelerate.optimizer, safetensors.torch, torch
owners = [accelerate.optimizer, accelerate.Accelerator, accelerate.optimizer.AcceleratedOptimizer, safetensors.torch,
          torch, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.distributed, torch.random]
before = [dict(vars(owner)) for owner in owners]
import trainer
for module in pkgutil.walk_packages(trainer.__path__, "trainer."):
    if not module.name.endswith("__main__") and ".serve" not in module.name:
        importlib.import_module(module.name)
print([name for owner, own in zip(owners, before) for name, value in own.items()
       if vars(owner)[name] is not value and "trainer" in str(getattr(vars(owner)[name], "__module__", "trainer"))
       or hasattr(vars(owner)[name], "cache_info") != hasattr(value, "cache_info")], "data" in vars(torch.Tensor))
"""
    assert run(sys.executable, "-c", program).splitlines()[-1] == "[] False"


def test_a_run_replaces_no_method_of_the_accelerator_or_the_optimizer(tmp_path):
    config = Config(out=tmp_path, steps=1)
    with trainer.Run(accelerator := trainer.make_accelerator(config), regression, config) as run:
        model, optimizer = accelerator.prepare(run.task.model, trainer.make_optimizer(run.task, run.config))
        run.restore(model, optimizer)
        for owner in (accelerator, optimizer, optimizer.optimizer):
            assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]
    assert isinstance(accelerator, Accelerator) and type(accelerator).__name__ == "TrainerAccelerator"
