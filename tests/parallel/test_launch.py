"""What the launcher asks for is honoured, or refused with what to do."""

import base64
import dataclasses
import fnmatch
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from harness import BIN, ROOT, TOY, assert_follows, cli, free_port, launcher, python, run, started

from trainer import Config, InputError, make_accelerator
from trainer.parallel.deepspeed_plugin import make_plugin
from trainer.parallel.rendezvous import collective_timeout, join_process_group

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
        ({"ACCELERATE_SAGEMAKER_DISTRIBUTED_TYPE": "DATA_PARALLEL"}, {}, "SageMaker"),
        ({"PMI_SIZE": "4", "PMI_RANK": "1", "MPI_LOCALNRANKS": "2"}, {}, "-x MASTER_ADDR=HOST"),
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
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size asks for tensor parallelism"),
        ({"torch_autocast": {"enabled": True}}, "torch_autocast.enabled"),
        ({"sequence_parallel_size": 2}, "sequence parallelism"),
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


def test_the_manual_says_what_becomes_of_every_key_that_accelerate_config_writes():
    from accelerate.commands.config import cluster, config_args

    source = Path(cluster.__file__).read_text()
    keys = {field.name for field in dataclasses.fields(config_args.ClusterConfig)}
    keys |= set(re.findall(r'(?:fsdp|deepspeed|mpirun)_config\["(\w+)"\]', source))
    for section, prefix in (("dynamo", "dynamo_"), ("parallelism", "parallelism_config_")):
        keys |= {prefix + key for key in re.findall(rf'{section}_config\[prefix \+ "(\w+)"\]', source)}
    table = (
        (ROOT / "docs/distributed.md").read_text().partition("## Launchers and their settings")[2].partition("\n## ")[0]
    )
    named = re.findall(r"`([\w*]+)[`:]", table)
    sections = {"deepspeed_config", "fsdp_config", "dynamo_config", "mpirun_config", "parallelism_config"}
    assert not [key for key in keys - sections if not any(fnmatch.fnmatch(key, name) for name in named)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    python(TOY, "--steps", 3, "--micro-batch-size", 2, "--out", out := tmp_path_factory.mktemp("alone"))
    return out


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mpirun", "deepspeed"])
def test_other_launchers_train_together(kind, alone, tmp_path):
    words = [TOY, "--steps", 3, "--micro-batch-size", 2, "--out", tmp_path]
    if kind == "deepspeed":  # what its runner starts on each machine
        world = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()
        start = [sys.executable, "-m", "deepspeed.launcher.launch", "--world_info", world, "--master_port", free_port()]
        output = run(*start, "--master_addr", "127.0.0.1", *words, env={"DS_ACCELERATOR": "cpu"})
    else:
        job = {"MASTER_PORT": str(free_port()), "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
        ranks = [job | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank} for rank in "01"]
        with started(sys.executable, *words, env=ranks[1]) as second:
            output = run(sys.executable, *words, env=ranks[0])
            assert second.wait(60) == 0
    assert "2 processes | DDP" in output
    assert_follows(tmp_path, alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "units"),
    [
        ({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 100}, "3 units"),
        ({"auto_wrap_policy": "NO_WRAP"}, "1 unit"),
    ],
)
def test_fsdps_other_answers_leave_the_run_as_it_is(policy, units, alone, tmp_path):
    fsdp = policy | {"version": 2, "state_dict_type": "FULL_STATE_DICT", "reshard_after_forward": False}
    section = json.dumps({f"fsdp_{key}": value for key, value in fsdp.items()})
    text = ANSWERS.replace("debug: false", "debug: true").replace("affinity: false", "affinity: true")
    (tmp_path / "a.yaml").write_text(text + f"distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {section}\n")
    output = run(*launcher(tmp_path / "a.yaml"), TOY, "--steps", 3, "--micro-batch-size", 2, "--out", tmp_path / "run")
    assert re.search(f"FSDP2 in {units}", output)
    assert_follows(tmp_path / "run", alone)


def test_deepspeeds_local_rank_may_stand_before_a_command(capsys):
    cli("--local_rank=0", "train", "lm", "--help")
    assert "--context" in capsys.readouterr().out


def test_several_processes_on_an_apple_gpu_are_sent_to_one_or_to_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=r"ACCELERATE_USE_CPU=true .*\n  python train\.py"):
        make_accelerator(Config())


def test_nccl_waits_longer_than_the_watchdog(monkeypatch):
    asked = {}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **options: asked.update(options))
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
        monkeypatch.setenv(name, str(value))
    join_process_group(False, False, collective_timeout(Config(stall_timeout="2h")))
    assert 2 < asked["timeout"].total_seconds() / 3600 < 5 and collective_timeout(Config(stall_timeout="0")).days == 7
