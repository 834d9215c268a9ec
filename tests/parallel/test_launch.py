"""What the launcher asks for is honoured, or refused with what to do."""

import json
import shlex
import sys

import pytest
import torch
from harness import BIN, TOY, launcher, run, started

from trainer import Config, InputError, make_accelerator
from trainer.parallel.deepspeed_plugin import make_plugin

ANSWERS = "compute_environment: LOCAL_MACHINE\ndebug: false\ndowncast_bf16: 'no'\nmachine_rank: 0\nnum_machines: 1\n"
ANSWERS += "main_training_function: main\nrdzv_backend: static\nsame_network: true\nenable_cpu_affinity: false\n"


@pytest.mark.slow
def test_the_default_file_of_accelerate_config_is_honoured(tmp_path):
    env = {"HF_HOME": str(tmp_path)}
    run(BIN / "accelerate", "config", "default", "--mixed_precision", "bf16", env=env)
    launch = [BIN / "accelerate", "launch", "--gradient_accumulation_steps", 3]
    output = run(*launch, TOY, "--out", tmp_path / "run", "--steps", 1, env=env)
    assert "| bf16" in output and "batch 12 = 4 micro × 3 accumulation" in output


@pytest.mark.slow
def test_a_launch_that_starts_too_few_processes_is_refused_with_a_command_that_works(tmp_path):
    (tmp_path / "a.yaml").write_text(ANSWERS + "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\n")
    output = run(*launcher(tmp_path / "a.yaml"), TOY, "--out", tmp_path / "run", "--steps", 1, code=None)
    assert "asked for 2 processes and started one" in output and not (tmp_path / "run").exists()
    advice = next(line for line in output.splitlines() if line.startswith("  accelerate launch"))
    assert "2 processes | DDP" in run(*shlex.split(advice))


@pytest.mark.slow
def test_an_fsdp_file_as_accelerate_config_writes_it(tmp_path):
    fsdp = {"activation_checkpointing": True, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "version": 2}
    fsdp |= {"cpu_ram_efficient_loading": True, "offload_params": False, "reshard_after_forward": True}
    section = json.dumps({f"fsdp_{key}": value for key, value in fsdp.items()})
    (tmp_path / "a.yaml").write_text(ANSWERS + f"distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {section}\n")
    output = run(*launcher(tmp_path / "a.yaml"), TOY, "--out", tmp_path / "run", "--steps", 2, "--precision", "fp16")
    assert "FSDP2 in 3 units | fp16" in output and "fsdp_cpu_ram_efficient_loading is not used" in output


@pytest.mark.slow
def test_a_deepspeed_file_as_accelerate_config_writes_it(tmp_path):
    deepspeed = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5, "zero_stage": 3, "zero3_init_flag": True}
    deepspeed |= {"offload_optimizer_device": "none", "offload_param_device": "none", "zero3_save_16bit_model": False}
    text = f"distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {json.dumps(deepspeed)}\n"
    (tmp_path / "a.yaml").write_text(ANSWERS + text)
    first, second = (["--out", tmp_path / name, "--steps", 2] for name in "ab")
    output = run(*launcher(tmp_path / "a.yaml"), TOY, *first, "--clip", 0.5, "THEN", *second, code=None)
    assert "3 micro × 2 accumulation × 2 processes" in output and (tmp_path / "a" / "model").exists()
    assert "gradient_clipping is 0.5 and --clip is 1" in output and not (tmp_path / "b").exists()


@pytest.mark.slow
def test_a_cpu_launch_uses_every_core_unless_told_otherwise(tmp_path, monkeypatch):
    from trainer.devices.cpu import usable_cores

    monkeypatch.delenv("OMP_NUM_THREADS")
    told = launcher(None, "--num_cpu_threads_per_process", 1)
    with started(*told, TOY, "--out", tmp_path / "a", "--steps", 1) as process:
        assert f"{usable_cores()} thread(s)" in run(*launcher(), TOY, "--out", tmp_path / "b", "--steps", 1)
        assert "1 thread(s)" in process.communicate()[0]


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, {"grad_accum": 2}, "gradient_accumulation_steps is 4"),
        ({"ACCELERATE_GRADIENT_CLIPPING": "2.0"}, {}, "--clip 2"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {}, "fp8 is not supported"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "Megatron"),
        ({"WORLD_SIZE": "3"}, {}, "--batch-size 32 does not divide into 3 processes.*--batch-size 33"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, {}, "only version 2"),
    ],
)
def test_a_launcher_that_disagrees_is_refused(env, config, message, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        make_accelerator(Config(**config))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"optimizer": {"type": "Adam"}}, "optimizer section"),
        ({"train_micro_batch_size_per_gpu": 5}, "train_micro_batch_size_per_gpu is 5"),
        ({"bf16": {"enabled": True}}, "bf16.enabled disagrees"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "offload_optimizer_device"),
    ],
)
@pytest.mark.slow
def test_a_deepspeed_json_that_disagrees_is_refused(file, message, tmp_path, monkeypatch):

    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | file))
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "ds.json"))
    with pytest.raises(InputError, match=message):
        make_plugin(Config(), 1, "no")


def test_a_cpu_without_bf16_says_that_it_is_slow(monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False}, raising=False)
    make_accelerator(Config(precision="bf16"))
    assert "no bf16 instructions" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities") or sys.platform != "linux", reason="it compares the two")
def test_the_cpus_features_are_the_same_without_torchs_own_list(monkeypatch):
    from trainer.devices import cpu

    def decisions():
        features = cpu.cpu_features()
        return "AMD" in features["cpu_name"], bool(features.get("avx512_f")), cpu.is_native("bf16")

    with_it = decisions()
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    assert decisions() == with_it
