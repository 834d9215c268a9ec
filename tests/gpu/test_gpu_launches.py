"""Two processes with an accelerator each."""

import json
from dataclasses import replace

import devices
import pytest
import toy
from devices import DEVICE, IS_SIMULATED, TOLERANCE, only_real, two_devices
from harness import TOY, assert_follows, assert_identical, launcher, rewound, run
from toy import ToyConfig

pytestmark = pytest.mark.gpu
STRATEGIES = ["ddp", "fsdp", *(pytest.param(f"deepspeed_zero{stage}", marks=only_real) for stage in (2, 3))]


@two_devices
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_devices_follow_one_resume_bit_for_bit_and_hand_over_to_a_cpu(strategy, tmp_path, monkeypatch):
    config = ToyConfig(out=tmp_path / "one", steps=10, micro_batch_size=6, ema=0.9, deterministic=True)
    config = replace(config, fault="nan-input@3")
    flags = ["--steps", 10, "--micro-batch-size", 6, "--ema", 0.9, "--deterministic", "--fault", config.fault]
    toy.train(config)
    toy.train(still := replace(config, out=tmp_path / "still", dropout=0))  # a CPU draws other masks

    def launch(**runs):
        words = [word for out, own in runs.items() for word in ("--out", tmp_path / out, *flags, *own, "THEN")]
        return run(*launcher(strategy), TOY, *words)

    half = ["--precision", "bf16"]
    assert f"device {DEVICE.type}" in launch(two=[], half=half, still_two=["--dropout", 0])
    assert_follows(tmp_path / "two", config.out, TOLERANCE)

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    toy.train(replace(still, out=rewound(tmp_path / "still_two", tmp_path / "to_cpu", 5)))
    toy.train(replace(still, out=tmp_path / "cpu"))
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    for source, copy in (("two", "two_again"), ("half", "half_again"), ("cpu", "from_cpu")):
        rewound(tmp_path / source, tmp_path / copy, 5)
    assert launch(two_again=[], half_again=half, from_cpu=["--dropout", 0]).count("resumed from step 5") == 3
    for name in ("two", "half"):
        assert_identical(tmp_path / f"{name}_again", tmp_path / name)
    for name in ("to_cpu", "from_cpu"):
        assert_follows(tmp_path / name, still.out, TOLERANCE)


@two_devices
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_devices_keep_the_budgets(strategy, tmp_path):
    run(*launcher(strategy), devices.__file__, tmp_path)
    for rank in (0, 1):
        found = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert [found[f"waits in {precision}"] for precision in ("fp32", "bf16", "fp16")] == [{}, {}, {}]
        assert strategy == "fsdp" or found["bytes a parameter"] == pytest.approx(16, abs=0.5)
        if IS_SIMULATED:
            assert found["launches with 53 norms"] == found["launches with 2 norms"]
