"""The jobs of jobs.py under every strategy. One launch runs them all, since starting takes longer than they do."""

import re
from functools import cache

import jobs
import pytest
from harness import assert_follows, assert_identical, events, launcher, rewound, run
from jobs import JobConfig
from safetensors.torch import load_file

pytestmark = pytest.mark.slow
LAUNCHES = {"ddp": ["ddp", "--num_processes", 3], "fsdp": ["fsdp"], "zero2": ["deepspeed_zero2"]}
LAUNCHES["zero3"] = ["deepspeed_zero3"]
NAMES = [name for name in jobs.JOBS if name not in ("Job", "SmallAdversarial", "Bypassing", "Edited")]
IN_HALF_PRECISION = {"ddp": ["Adversarial:fp16"], "fsdp": ["Joint:fp16", "Unfreezing:bf16", "Distillation:bf16"]}
MOVING = ["Adversarial", "Distillation"]
_DEEPSPEED_REFUSES = {
    "AdversarialWithoutFreezing": "a backward pass reached",
    "TwoOptimizers": "one optimizer for each trained model",
    "Unfreezing": "2.linear.weight, 2.norm.bias, 2.norm.weight became trainable",
    "InputGradient": "a loss that takes gradients itself",
    "Sparse": "sparse gradient",
    "LateEncoder": "DeepSpeed settles what it trains",
    "OneOptimizerForTwo": "cannot hold parameters of anything else",
    "Clamping": "the loop has changed",
    "MeanWithModule": "Make them part of that model",
}
REFUSED = {
    "ddp": {},
    "fsdp": {name: _DEEPSPEED_REFUSES[name] for name in ("InputGradient", "Sparse")} | {"TorchsAverage": "be copied"},
    "zero2": _DEEPSPEED_REFUSES | {"OwnAverage": "the loop has changed"},
    "zero3": _DEEPSPEED_REFUSES | dict.fromkeys(["OwnAverage", "TorchsAverage"], "looks like a weight average"),
}
for refusals in REFUSED.values():
    refusals |= {"MeanInADict": "is a mean", "InBatchNegatives": "give --micro-batch-size"}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return cache(lambda name: jobs.JOBS[name]().train(JobConfig(out=folder / name)).folder)


@pytest.fixture(scope="module", params=LAUNCHES)
def launched(request, tmp_path_factory, reference):
    strategy, folder = request.param, tmp_path_factory.mktemp(request.param)
    moved = [rewound(reference(name), folder / f"{name}:on", 4).name for name in MOVING]
    moved += [rewound(reference("Job"), folder / "Edited:on", 4).name]
    moved += ["Bypassing:on"] if strategy == "ddp" else []
    output = run(
        *launcher(*LAUNCHES[strategy]), jobs.__file__, folder, *NAMES, *IN_HALF_PRECISION.get(strategy, ()), *moved
    )
    return strategy, folder, output


@pytest.mark.parametrize("name", NAMES)
def test_a_job_follows_one_process_and_resumes_bit_for_bit_or_is_refused_by_name(launched, name, reference):
    strategy, folder, _ = launched
    if name in REFUSED[strategy]:
        assert REFUSED[strategy][name] in (folder / f"{name}.refused").read_text()
    else:
        assert_follows(folder / name, reference(name), 5e-4)
        assert_identical(folder / f"{name}-resumed", folder / name)


def test_an_edit_is_noticed_also_on_another_launch(launched):
    assert "holds a run of other code" in (launched[1] / "Edited:on.refused").read_text()


def test_half_precision_resumes_bit_for_bit(launched):
    strategy, folder, _ = launched
    for name in IN_HALF_PRECISION.get(strategy, ()):
        assert_identical(folder / f"{name}-resumed", folder / name)


def test_only_the_jobs_that_deserve_a_warning_get_one(launched):
    strategy, folder, output = launched
    assert strategy != "ddp" or "differs between the processes" in (folder / "Bypassing:on.refused").read_text()
    assert output.count("changes in each forward pass") == output.count("3.seen changes in each forward pass") > 0


@pytest.mark.parametrize("name", MOVING)
def test_a_run_moves_to_the_launch_and_back(launched, name, reference, tmp_path):
    assert_follows(launched[1] / f"{name}:on", reference(name), 5e-4)
    jobs.JOBS[name]().train(JobConfig(out=rewound(launched[1] / name, tmp_path / "run", 4)))
    assert_follows(tmp_path / "run", reference(name), 5e-4)


def test_further_models_are_sharded_and_saved_in_pieces(launched):
    strategy, folder, _ = launched
    teacher = sum(parameter.numel() for parameter in jobs.network(width=64).parameters())
    share = int((folder / "Distillation.held").read_text()) / teacher
    assert share == pytest.approx(0.5 if strategy in ("fsdp", "zero3") else 1, abs=0.02)
    files = sorted((folder / "Adversarial" / "checkpoints" / "step-00000008").glob("*.safetensors"))
    moments = [
        sum(v.numel() for key, v in load_file(file).items() if re.match(".*critic/.*/exp_avg$", key)) for file in files
    ]
    assert sum(moments) == sum(parameter.numel() for parameter in jobs.network(3, 1).parameters())
    assert strategy == "ddp" or moments[0] == pytest.approx(moments[1], rel=0.05)


def test_histograms_are_of_whole_tensors(launched, reference):
    strategy, folder, _ = launched
    tolerance = 0.1 if "zero" in strategy else 1e-3  # DeepSpeed has taken the step already
    for kind in ("weights",) if "zero" in strategy else ("weights", "gradients"):
        ours, theirs = (
            events(f).Histograms(f"{kind}/3.weight") for f in (folder / "Histograms", reference("Histograms"))
        )
        assert ours[0].histogram_value.num == 120
        assert ours[0].histogram_value.sum_squares == pytest.approx(
            theirs[0].histogram_value.sum_squares, rel=tolerance
        )
