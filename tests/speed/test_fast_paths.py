"""Compiling, determinism, the trial and the images on the device, as far as a CPU shows them."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toy
from fast_runs import (
    at_home,  # noqa: F401
    record,
    words,
)
from harness import TRAIN, assert_follows, assert_identical, cli, curve, in_turn, launcher, rewound, run
from hypothesis import given
from hypothesis import strategies as st
from recipe_runs import COMMANDS, home  # noqa: F401
from torch import nn
from torch._dynamo.utils import counters
from toy import ToyConfig

import trainer
from trainer.data.examples import Job, make_examples
from trainer.data.indexed import Rows
from trainer.devices import precision
from trainer.parallel.buffers import unflatten
from trainer.private.compiler import compiled_graphs
from trainer.process import phases
from trainer.recipes.image.augmentation import CropAndFlipByEpoch
from trainer.report.flops import counting_flops, peak_rate
from trainer.seeding import derive, derive_each
from trainer.speed.compiling import Compiler
from trainer.speed.determinism import in_strict_mode
from trainer.training.fast_paths import FastPaths
from trainer.training.muon import balanced


@pytest.fixture
def quick_compiler(monkeypatch):
    """All of the compiler but the writing of kernels."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "aot_eager")
    torch.compiler.reset()
    counters.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gpt-stream", "lines", "large-vocabulary", "image", "frozen", "tabular", "wide", "wide-full", "dpo", "classify"],
)
def test_a_recipe_compiles_before_its_first_step_with_no_break(name, at_home, quick_compiler, tmp_path):
    graphs = set()
    with phases.listening(lambda phase: graphs.add(compiled_graphs())):
        cli("train", *words(name, tmp_path, "--steps", 20, "--eval-every", 10))
    paths = record(tmp_path)["choices"]["fast_paths"]
    assert paths["compiling"] and all(paths.values())
    assert len(graphs) == 1 and 0 < graphs.pop() <= 2 and not counters["graph_break"]


def rounding_otherwise(graph, _inputs):
    """A backend whose every graph changes the last bits, as real kernels may."""
    return lambda *inputs: [part * (1 + 2**-20) if part.is_floating_point() else part for part in graph(*inputs)]


@pytest.mark.slow
def test_a_compiled_loss_that_reads_the_step_resumes_bit_for_bit(quick_compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda call, real=torch.compile, **_: real(call, backend=rounding_otherwise))
    monkeypatch.setattr(toy.Faults, "step", 0)

    def loss(model, batch):
        return {"loss": toy.loss(model, batch)["loss"] * [1 / (1 + step) for step in range(13)][toy.Faults.step]}

    def train(out):
        torch.compiler.reset()
        toy.Faults.step = 0
        toy.train(ToyConfig(out=out, steps=12, save_every=3, keep=9), lambda c: replace(toy.build(c), loss=loss))

    train(tmp_path / "a")
    assert compiled_graphs() == 2  # the loss with its model, and then the model alone
    train(rewound(tmp_path / "a", tmp_path / "b", 9))
    assert_identical(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_for_bit_without_the_flag(at_home, tmp_path):
    run(*launcher(), TRAIN, *words("large-vocabulary", tmp_path / "a", "--compile", "--dropout", 0.1))
    said = run(
        *launcher(), TRAIN, *words("large-vocabulary", rewound(tmp_path / "a", tmp_path / "b", 3), "--dropout", 0.1)
    )
    assert "| compiled (inductor) | deterministic" in said and "resumed from step 3" in said
    assert_identical(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero2", "deepspeed_zero3"])
def test_the_head_in_chunks_gives_the_same_run_under_every_strategy(strategy, at_home, tmp_path):
    names, script = ["large-vocabulary", "wide", "wide-full", "dpo", "dpo-full"], []
    for name in names:
        cli("train", *words(name, tmp_path / f"{name}-alone", "--steps", 3, "--micro-batch-size", 2))
        script.append(list(map(str, words(name, tmp_path / name, "--steps", 3, "--micro-batch-size", 2))))
    run(*launcher(strategy), *in_turn([TRAIN, *words] for words in script))
    for name in names:
        assert_follows(tmp_path / name, tmp_path / f"{name}-alone")


@pytest.mark.slow
def test_three_processes_resume_bit_for_bit_without_ddps_search(at_home, tmp_path):
    flags, three = ["--batch-size", 12, "--micro-batch-size", 2], launcher("ddp", "--num_processes", 3)
    script = "import sys, torch, runpy\nusual = torch.nn.parallel.DistributedDataParallel.forward\n"
    script += "def forward(ddp, *a, **k):\n    assert not ddp.find_unused_parameters\n    return usual(ddp, *a, **k)\n"
    script += (
        f"torch.nn.parallel.DistributedDataParallel.forward = forward\nrunpy.run_path({str(TRAIN)!r}, None, '__main__')"
    )
    (tmp_path / "train.py").write_text(script)
    run(*three, tmp_path / "train.py", *words("gpt", tmp_path / "a", *flags, "--width", 256))
    run(*three, TRAIN, *words("gpt", rewound(tmp_path / "a", tmp_path / "b", 3), *flags, "--width", 256))
    assert_identical(tmp_path / "b", tmp_path / "a")


def broken_backend(graph, _inputs):
    raise RuntimeError("no C++ compiler")


def wrong_backend(graph, _inputs):
    return lambda *inputs: [2 * value if value.is_floating_point() else value for value in graph(*inputs)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "cause"), [(broken_backend, r"no C++ compiler"), (wrong_backend, "gives a loss")])
def test_compiling_that_fails_or_differs_is_left_out_for_good(backend, cause, tmp_path, monkeypatch, capsys):
    config, usual = ToyConfig(out=tmp_path / "eager", steps=10, dropout=0), torch.compile
    toy.train(config)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **_: usual(function, backend=backend))
        toy.train(replace(config, out=tmp_path / "tried", compile=True))
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "goes without compiling" in line]
    assert cause in line
    assert_identical(tmp_path / "tried", config.out)
    toy.train(replace(config, out=rewound(tmp_path / "tried", tmp_path / "resumed", 5)))
    assert "| eager |" in capsys.readouterr().out
    assert_identical(tmp_path / "resumed", config.out)


@pytest.mark.slow
def test_the_trial_leaves_no_trace_in_a_module_that_counts_and_caches(quick_compiler, tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            if not hasattr(self, "first"):
                self.register_buffer("first", x.mean().detach(), persistent=False)
            return super().forward(x - self.first) * self.calls

    for name in ("compiled", "eager"):
        config = ToyConfig(out=tmp_path / name, steps=3, compile=name == "compiled")
        assert trainer.train(lambda _: toy.regression(model=Counting(4, 1)), config).model.calls == 3
    assert_follows(tmp_path / "compiled", tmp_path / "eager")


def test_the_trial_leaves_no_trace_in_weights_that_a_pass_writes_or_in_the_losss_modules(quick_compiler, tmp_path):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.plain = nn.Parameter(torch.zeros(()), requires_grad=False), torch.zeros(())
            self.register_buffer("buffer", torch.zeros(()))

        def forward(self, x):
            for tensor in (self.weight.data, self.plain, self.buffer):
                tensor.add_(1)
            return x

    of_the_model, of_the_loss = Tally(), Tally()

    def loss(model, batch):
        return {"loss": (of_the_loss(model(batch[0]))[:, 0] - batch[1]).square().sum()}

    task = toy.regression(model=nn.Sequential(nn.Linear(4, 1), of_the_model), loss=loss, modules=[of_the_loss])
    trainer.train(task, ToyConfig(out=tmp_path, steps=3, compile=True))
    assert [[tally.weight, tally.plain, tally.buffer] for tally in (of_the_model, of_the_loss)] == [[3, 3, 3]] * 2


@pytest.mark.slow
def test_a_resume_keeps_its_fast_path_when_the_plain_way_no_longer_fits(at_home, tmp_path, monkeypatch, capsys):
    cli("train", *words("wide", tmp_path / "a"))

    def out_of_memory(self, trial, batches):
        batches += trial.batches(2, 1)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FastPaths, "_plain_pass", out_of_memory)
    cli("train", *words("wide", rewound(tmp_path / "a", tmp_path / "b", 3)))
    assert record(tmp_path / "b")["choices"] == {"fast_paths": {"lean adapters": True}}
    cli("train", *words("wide", tmp_path / "new"))
    assert record(tmp_path / "new")["choices"] == {"fast_paths": {"lean adapters": False}}
    assert capsys.readouterr().out.count("goes without lean adapters") == 1


@pytest.mark.parametrize(("accumulation", "mode"), [(1, "reduce-overhead"), (2, "default")])
def test_the_compilers_own_graphs_never_meet_accumulation(accumulation, mode, quick_compiler, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "reduce-overhead")
    asked = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: asked.append(options.get("mode")) or function)
    compiler = Compiler(trainer.make_accelerator(trainer.Config(grad_accum=accumulation)))
    with compiler.compiled([nn.Linear(1, 1)], by_blocks=False, shapes_vary=False):
        assert asked[-1] == mode


def switches():
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    fills, benchmark = torch.utils.deterministic.fill_uninitialized_memory, torch.backends.cudnn.benchmark
    return torch.are_deterministic_algorithms_enabled(), is_strict, fills, benchmark


@pytest.mark.parametrize(
    ("flag", "users_benchmark", "expected"),
    [
        (None, False, (True, False, False, False)),
        (None, True, (True, False, False, True)),
        (True, True, (True, True, False, False)),
        (False, False, (False, True, True, False)),
    ],
)
def test_kernels_are_deterministic_by_default_and_for_the_run_only(flag, users_benchmark, expected, tmp_path):
    seen = []
    task = toy.regression(loss=lambda model, batch: seen.append(switches()) or {"loss": model(batch[0]).sum()})
    with torch.backends.cudnn.flags(benchmark=users_benchmark):
        before, show = switches(), warnings.showwarning
        trainer.train(task, ToyConfig(out=tmp_path, steps=1, deterministic=flag))
        assert set(seen) == {expected} and (switches(), warnings.showwarning) == (before, show)


def test_a_run_that_began_without_deterministic_kernels_goes_on_without(tmp_path, capsys):
    toy.train(ToyConfig(out=tmp_path / "a", steps=10, deterministic=False))
    toy.train(ToyConfig(out=rewound(tmp_path / "a", tmp_path / "b", 5), steps=10))
    assert capsys.readouterr().out.count("| not deterministic") == 2


def test_one_operator_can_be_held_to_the_strict_mode():
    def unpool():
        return F.max_unpool2d(torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1, 1, dtype=torch.long), 2)

    def attention_gradient():
        states = torch.linspace(0, 1, 128).view(1, 1, 8, 16).requires_grad_()
        return torch.autograd.grad(F.scaled_dot_product_attention(states, states, states).square().sum(), states)

    expected = attention_gradient()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with in_strict_mode(["max_unpool2d", "_scaled_dot_product_flash_attention_for_cpu_backward"], "CPU"):
            with pytest.raises(RuntimeError, match="does not have a deterministic"):
                unpool()
            torch.testing.assert_close(attention_gradient(), expected)
        with pytest.warns(UserWarning, match="does not have a deterministic"):
            unpool()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("capability", "native"), [((8, 0), "bf16 fp16 fp32"), ((7, 5), "fp16 fp32"), ((6, 1), "fp32")]
)
def test_a_cuda_card_is_asked_for_its_native_precisions(capability, native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert precision.native_precisions(torch.device("cuda")) == set(native.split())


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    with pytest.raises(trainer.InputError, match=r"(?s)2 processes .* 1 GPU.*--num_processes 1"):
        trainer.make_accelerator(trainer.Config())


class Pictures(Rows):
    def stacked(self, indices):
        images = np.stack([self.data[index]["image"] for index in indices])
        return {"image": torch.from_numpy(images), "label": torch.from_numpy(indices)}


@given(size=st.sampled_from([8, 32, 50]), flip=st.booleans(), first=st.integers(0, 60), seed=st.integers(0, 9))
def test_whole_batches_of_images_are_those_made_one_by_one(size, flip, first, seed):
    pixels = np.random.RandomState(seed).randint(256, size=(7, size, size, 3), dtype=np.uint8)
    rows = Pictures([{"image": image, "label": label} for label, image in enumerate(pixels)])
    task = toy.regression(transform=(transform := CropAndFlipByEpoch(size, flip)))
    plain = make_examples(task, rows, trainer.Config(seed=seed, micro_batch_size=8), training=True)
    fast = replace(plain, whole_batches=transform.for_whole_batches(rows, torch.device("cpu")))
    job = Job(np.arange(24) * 3 % 7, first)
    torch.testing.assert_close(fast[job].batches, plain[job].batches, rtol=0, atol=0)
    assert derive_each(seed, "a", last=range(first, first + 2)).tolist() == [
        derive(seed, "a", first + n) for n in (0, 1)
    ]


def test_an_image_run_is_the_same_with_its_images_on_the_device_or_in_workers(at_home, tmp_path, monkeypatch):
    cli("train", *words("image", tmp_path / "workers", "--workers", 1))
    calls, usual = [], CropAndFlipByEpoch._whole_batch
    monkeypatch.setattr(CropAndFlipByEpoch, "_whole_batch", lambda *given: calls.append(1) or usual(*given))
    cli("train", *words("image", tmp_path / "resident"))
    assert_identical(tmp_path / "resident", tmp_path / "workers")
    assert len(calls) > 6 and len(curve(tmp_path / "resident")) == 6


def test_muon_in_bf16_takes_nearly_the_same_step():
    gradients = torch.randn(3, 48, 96, generator=torch.Generator().manual_seed(0))
    half, full = balanced(gradients, torch.bfloat16), balanced(gradients)
    assert half.dtype == torch.float32 and F.cosine_similarity(half.flatten(), full.flatten(), 0) > 0.97
    assert torch.linalg.svdvals(half).max() < 1.1 * torch.linalg.svdvals(full).max()


def test_buffers_of_mixed_types_are_copied_a_type_at_a_time(monkeypatch):
    module, usual, lists = nn.Module(), torch._foreach_copy_, []
    for name, dtype in (("a", torch.float32), ("b", torch.bfloat16), ("c", torch.float32)):
        module.register_buffer(name, torch.zeros(2, dtype=dtype))
    monkeypatch.setattr(
        "trainer.parallel.buffers.foreach_copy_", lambda to, of: lists.append({t.dtype for t in to}) or usual(to, of)
    )
    unflatten(torch.arange(6.0), [(module, name) for name in "abc"])
    assert torch.cat(list(module.buffers())).tolist() == list(range(6)) and list(map(len, lists)) == [1, 1]


def test_a_linear_layer_that_returns_a_tuple_is_counted():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    with counting_flops(router := Router(4, 3)) as counts:
        router(torch.ones(5, 4))
        router(x=torch.ones(5, 4))
    assert counts == [2 * 5 * 4 * 3 * 2]


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA A10G", None),
    ],
)
def test_a_cards_peak_is_known_by_its_name_or_not_at_all(card, peak):
    assert peak_rate(f"cuda:0 ({card})", "bf16") == (peak and peak * 1e12) and peak_rate(card, "fp32") is None
