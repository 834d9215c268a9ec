from dataclasses import replace

import pytest
import torch
import toy
from harness import TOY, assert_follows, assert_identical, launcher, run
from toy import ToyConfig

import trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_deterministic_run_resumes_bit_for_bit(precision, compiled, tmp_path):
    config = ToyConfig(out=tmp_path / "a", precision=precision, compile=compiled, deterministic=True, ema=0.9)
    assert toy.train(config).model.head.weight.is_cuda
    with pytest.raises(trainer.Stopped):
        toy.train(replace(config, out=tmp_path / "b", fault="SIGUSR1@7"))
    toy.train(replace(config, out=tmp_path / "b"))
    assert_identical(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_step_that_does_not_log_never_waits_for_the_device(precision, tmp_path):
    def loss(model, batch):
        assert torch.backends.cuda.matmul.allow_tf32
        torch.cuda.set_sync_debug_mode("error" if 3 <= toy.Faults.step < 8 else "default")
        return toy.loss(model, batch)

    try:
        config = ToyConfig(out=tmp_path, precision=precision, steps=9, log_every=9, eval_every=0, save_every=0)
        assert toy.train(config, lambda config: replace(toy.build(config), loss=loss)).step == 9
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero2", "deepspeed_zero3"])
def test_two_gpus_follow_one(strategy, tmp_path):
    toy.train(ToyConfig(out=tmp_path / "a", micro_batch_size=2))
    assert "device cuda" in run(*launcher(strategy), TOY, "--out", tmp_path / "b", "--micro-batch-size", 2)
    assert_follows(tmp_path / "b", tmp_path / "a", 2e-2)  # TF32 keeps 10 bits
