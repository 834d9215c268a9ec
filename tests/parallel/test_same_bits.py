"""--same-bits. Run as a script, this file trains all its runs in one launch."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import jobs
import pytest
import torch
import toy
from harness import assert_follows, assert_identical, cli, launcher, rewound, run
from hypothesis import given
from hypothesis import strategies as st
from jobs import JobConfig
from torch import nn
from toy import ToyConfig

import trainer
from trainer import InputError
from trainer.cli.script import exit_after
from trainer.parallel.ordered_sum import Stretch, largest_within
from trainer.training.sums import Sums, Totals

SAME = ToyConfig(same_bits=True, micro_batch_size=2, steps=10, keep=9, ema=0.9, clip=0.3)
TOYS = {
    "indexed": SAME,
    "stream": replace(SAME, stream=True, batch_size=36),
    "bad-step": replace(SAME, steps=4, fault="nan-input@2"),
    "muon": replace(SAME, steps=3, optimizer="muon"),
    "fast-muon": replace(SAME, steps=3, optimizer="fast-muon"),
    "bf16": replace(SAME, steps=3, precision="bf16"),
    "fp16": replace(SAME, steps=3, precision="fp16"),
}


class Experts(nn.Module):
    """Some weights serve a few micro-batches only, one serves none, and one is of another type."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(8))
        self.norm, self.unused = nn.BatchNorm1d(3, momentum=None), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        logits = self.experts[int(x[0, 0] * 100) % 8](x) * self.scale.float()
        return self.norm(logits) if x[0, 1] > 0 else logits


class Routed(jobs.Job):
    def build(self, config):
        return replace(super().build(config), model=Experts())


class NoisyTwoPasses(jobs.Job):
    def learn(self, micro_batches):
        for index, batch in micro_batches:
            self.run.seed(self.step, index)
            with self.accelerator.accumulate(self.model):
                for _ in range(2):
                    sums = self.loss(self.model, batch)
                    self.accelerator.backward(sums["loss"] * self.scale)
            self.run.add(sums)
        if self.run.guard(self.clip(self.model)):
            self.run.task.model[3].weight.grad += torch.randn(3, 40) * 0.01
            self.optimizer.step()
        self.optimizer.zero_grad()


EDITED = ["Metrics", "AdversarialWithoutFreezing", "TwoOptimizers", "Unfreezing", "Temperature", "LateEncoder"]
JOBS = {name: jobs.JOBS[name] for name in EDITED} | {"Routed": Routed, "NoisyTwoPasses": NoisyTwoPasses}


def train_all(folder):
    for name, config in TOYS.items():
        toy.train(replace(config, out=folder / name))
    for name, kind in JOBS.items():
        kind().train(JobConfig(out=folder / name, same_bits=True))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    train_all(folder := tmp_path_factory.mktemp("alone"))
    return folder


@pytest.fixture(scope="module", params=[2, 3])
def launched(request, alone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launched")
    rewound(alone / "stream", folder / "moved", 5)
    run(*launcher("ddp", "--num_processes", request.param), __file__, folder, env={"OMP_NUM_THREADS": "2"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TOYS, *JOBS])
def test_any_number_of_processes_gives_the_same_weights_and_figures(name, launched, alone):
    assert_identical(launched / name, alone / name)


@pytest.mark.slow
def test_a_run_changes_its_number_of_processes_and_keeps_its_bits(launched, alone, tmp_path):
    assert_identical(launched / "moved", alone / "stream")
    toy.train(replace(TOYS["stream"], out=rewound(launched / "stream", tmp_path / "run", 5)))
    assert_identical(tmp_path / "run", alone / "stream")


@pytest.mark.slow
def test_it_is_the_usual_run_to_rounding(alone, tmp_path):
    toy.train(replace(SAME, out=tmp_path / "toy", same_bits=False))
    assert_follows(tmp_path / "toy", alone / "indexed")
    for name in ("Routed", "AdversarialWithoutFreezing", "TwoOptimizers", "Temperature"):
        JOBS[name]().train(JobConfig(out=tmp_path / name))
        assert_follows(tmp_path / name, alone / name, 5e-4)


def test_the_thread_count_changes_no_bit_and_is_put_back(tmp_path):
    def build(config):
        rows = [(torch.randn(20_000), torch.ones(1)) for _ in range(8)]
        return toy.regression(model=nn.Sequential(nn.Linear(20_000, 8), nn.Linear(8, 1)), train_data=rows)

    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            trainer.train(build, trainer.Config(out=tmp_path / str(threads), steps=3, batch_size=4, same_bits=True))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
    assert_identical(tmp_path / "3", tmp_path / "1")


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_process_holds_few_partial_sums_and_they_cover_its_micro_batches(accumulation, processes):
    whole = Stretch(0, accumulation * processes)
    for first in range(0, whole.stop, accumulation):
        stretches = largest_within(whole, Stretch(first, first + accumulation))
        assert [index for stretch in stretches for index in range(*stretch)] == list(range(first, first + accumulation))
        assert len(stretches) <= 2 * math.log2(accumulation) + 2
        assert len(stretches) == 1 or processes.bit_count() > 1


@given(st.lists(st.tuples(st.floats(-1e30, 1e30), st.integers(0, 2)), min_size=1))
def test_a_logged_sum_does_not_depend_on_which_process_had_which_batch(batches):
    processes = [Sums() for _ in range(3)]
    for value, rank in batches:
        processes[rank].add({"loss": value})
    assert Totals.of_processes(sums.read() for sums in processes).sums == {"loss": math.fsum(v for v, _ in batches)}


class Penalised(jobs.Job):
    def clip(self, model):
        self.accelerator.backward(model[0].weight.square().sum())
        return super().clip(model)


class Skipping(jobs.Job):
    def learn(self, micro_batches):
        super().learn(micro_batches[1:])


def with_model(*layers):
    job = jobs.Job()
    job.build = lambda config: replace(jobs.Job.build(job, config), model=nn.Sequential(*layers))
    return job


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (with_model(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))), "_u.* changes in the forward pass"),
        (with_model(nn.Linear(6, 3), nn.SyncBatchNorm(3)), "1 is a SyncBatchNorm"),
        (jobs.LazyAndGrowing(), "3.seen changes in the forward pass"),
        (jobs.Sparse(), "sparse gradient of 0"),
        (Penalised(), "inside accelerator.accumulate"),
        (Skipping(), "as many for each micro-batch"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(job, named, tmp_path):
    with pytest.raises(InputError, match=named):
        job.train(JobConfig(out=tmp_path, same_bits=True))


def test_another_micro_batch_size_and_compilation_are_refused(alone, tmp_path, capsys):
    with pytest.raises(InputError, match="--micro-batch-size was 2 and is now 4"):
        toy.train(replace(SAME, out=rewound(alone / "indexed", tmp_path / "run", 5), micro_batch_size=4))
    cli("train", "lm", "--same-bits", "--compile", "--out", tmp_path / "compiled", code=2)
    assert "Drop --compile" in capsys.readouterr().err


if __name__ == "__main__":

    def train_and_go_on(folder):
        train_all(folder)
        toy.train(replace(TOYS["stream"], out=folder / "moved"))

    exit_after(lambda: train_and_go_on(Path(sys.argv[1])))
