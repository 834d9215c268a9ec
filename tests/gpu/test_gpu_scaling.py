"""--same-bits, deferred models and offloading, on two processes with an accelerator each."""

import json

import large_jobs
import pytest
import toy
from devices import DEVICE, TOLERANCE, two_devices
from harness import TOY, assert_follows, assert_identical, launcher, run
from toy import ToyConfig

pytestmark = pytest.mark.gpu


@two_devices
def test_two_devices_give_the_same_bits_as_one(tmp_path):
    flags = ["--steps", 4, "--micro-batch-size", 2, "--same-bits", "--ema", 0.9]
    run(*launcher("ddp"), TOY, "--out", tmp_path / "two", *flags)
    toy.train(ToyConfig(out=tmp_path / "one", steps=4, micro_batch_size=2, same_bits=True, ema=0.9))
    assert_identical(tmp_path / "two", tmp_path / "one")


@two_devices
@pytest.mark.parametrize("offloaded", ["false", "true"])
def test_deferred_models_fill_their_shards_on_the_devices_or_in_host_memory(offloaded, tmp_path):
    names = ["toy", "distillation"]
    run(
        *launcher("fsdp", "--fsdp_offload_params", offloaded),
        large_jobs.__file__,
        tmp_path,
        tmp_path,
        *names,
        "toy-fp16",
    )
    assert_identical(tmp_path / "toy-fp16:resumed", tmp_path / "toy-fp16")
    for name in names:
        large_jobs.RUNS[name](tmp_path, tmp_path / f"{name}:alone")
        assert_follows(tmp_path / name, tmp_path / f"{name}:alone", max(TOLERANCE, 5e-4))
        assert_identical(tmp_path / f"{name}:resumed", tmp_path / name)
    held = json.loads((tmp_path / "toy.1").read_text())["held on"]
    assert held == ["cpu" if offloaded == "true" else DEVICE.type]
