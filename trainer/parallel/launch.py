"""An `Accelerator` for this launch, verified to be what was asked for."""

import atexit
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import (
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
)

from trainer.config import Config
from trainer.devices.cpu import is_native, usable_cores
from trainer.devices.device import default_device
from trainer.devices.precision import choose_precision
from trainer.errors import InputError, TrainerError, require
from trainer.messages import warn
from trainer.parallel import deepspeed_plugin, fsdp
from trainer.parallel.accelerator import TrainerAccelerator
from trainer.parallel.mesh import asked_parallelism
from trainer.parallel.models import strategy_of
from trainer.parallel.process_settings import ProcessSettings
from trainer.parallel.rendezvous import collective_timeout, join_process_group
from trainer.private.zero import leave_out_shared_memory_kernel
from trainer.process.launcher import Launch, asked_strategy, env_flag, is_orphan, number, read_launch
from trainer.process.other_launchers import missing_variables
from trainer.process.progress import waiting_for
from trainer.process.signals import Interrupted
from trainer.process.watchdog import Watchdog, WatchedWork
from trainer.scoped import environment


def new_accelerator(config: Config, stored_precision: Callable[[], str | None]) -> TrainerAccelerator:
    config.validate()
    settings = ProcessSettings(variables := missing_variables(), collective_timeout(config))
    with environment(variables):
        return _new_accelerator(config, stored_precision, settings)


def _new_accelerator(
    config: Config, stored_precision: Callable[[], str | None], settings: ProcessSettings
) -> TrainerAccelerator:
    if is_orphan():
        raise TrainerError("the launcher died during start-up")
    launch, strategy = read_launch(), asked_strategy()
    on_cpu = launch.cpu or not torch.accelerator.is_available()
    device = torch.device("cpu") if on_cpu else default_device()
    _require_a_gpu_each(device, launch)
    if device.type == "cuda" and strategy != "single":  # or asking about it would start CUDA on the first GPU
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    named = launch.precision or (deepspeed_plugin.named_precision() if strategy == "DeepSpeed" else None)
    precision = choose_precision(config, named, device, stored_precision).replace("fp32", "no")
    accumulation = _accumulation(config, launch)

    parallelism = asked_parallelism(strategy)
    if strategy == "FSDP":
        fsdp.refuse_unsupported_settings()
    if strategy != "single":
        try:
            with Watchdog(config, WatchedWork()), waiting_for("the job's other processes to start"):
                join_process_group(on_cpu, fsdp.offloads(), collective_timeout(config))
        except Interrupted as interruption:
            raise interruption.reason from None
        atexit.unregister(_leave_process_group)
        atexit.register(_leave_process_group)

    # Without the search for unused parameters DDP regroups its buckets after its first backward pass, which
    # reorders the sums: with three ranks a resumed run then drifts.
    options: dict[str, Any] = {
        "mixed_precision": precision,
        "parallelism_config": parallelism,
        "kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        # FSDP would hold whole gradients between micro-batches, which is what it is there to avoid.
        "gradient_accumulation_plugin": GradientAccumulationPlugin(accumulation, sync_each_batch=strategy == "FSDP"),
    }
    with settings.recording():
        if strategy == "FSDP":
            options["fsdp_plugin"] = fsdp.make_plugin(on_cpu)
        if on_cpu:
            _adapt_to_the_cpu(strategy, launch, options)
        if strategy == "DeepSpeed":
            options["deepspeed_plugin"] = deepspeed_plugin.make_plugin(config, accumulation, precision)
        accelerator = TrainerAccelerator(settings, **options)
        if strategy == "DeepSpeed":
            deepspeed_plugin.build_models_whole()
        if on_cpu:
            _adapt_precision_to_the_cpu(accelerator)
        _verify(accelerator, launch, strategy, precision)
    return accelerator


def _adapt_to_the_cpu(strategy: str, launch: Launch, options: dict[str, Any]) -> None:
    if launch.launcher is not None and not launch.threads_chosen:
        # The launchers default to one thread, which suits a process that only feeds a GPU.
        torch.set_num_threads(usable_cores())
    os.environ["DS_ACCELERATOR"] = "cpu"  # Accelerate also imports DeepSpeed under FSDP, if it is installed
    if strategy == "DeepSpeed":
        if options["mixed_precision"] == "fp16":
            raise InputError("DeepSpeed has no fp16 on a CPU. Add --precision fp32 or --precision bf16")
        # Told of the CPU, Accelerate drops DeepSpeed for DDP; told of no backend, it runs the ranks apart.
        os.environ.pop("ACCELERATE_USE_CPU", None)
        options["kwargs_handlers"].append(InitProcessGroupKwargs(backend="gloo"))
        leave_out_shared_memory_kernel(require("deepspeed", "deepspeed", "DeepSpeed"))
        return
    options["cpu"] = True
    if strategy == "FSDP":
        # Accelerate only turns FSDP on for what it believes to be a multi-GPU launch.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU


def _adapt_precision_to_the_cpu(accelerator: Accelerator) -> None:
    precision = accelerator.mixed_precision
    if precision == "fp16":
        # Accelerate would report fp16 and compute in fp32.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu")
    if precision != "no" and not is_native(precision):
        warn(
            f"this CPU has no {precision} instructions, so {precision} runs many times slower than fp32. "
            "For fp32, add --precision fp32, or give the launcher --mixed_precision no"
        )


def abandon_process_group() -> None:
    """After an error. Under NCCL an orderly exit waits for the other ranks, which are waiting for this one."""
    atexit.unregister(_leave_process_group)


def _require_a_gpu_each(device: torch.device, launch: Launch) -> None:
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "mps" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "Apple's GPU cannot be shared by several processes. Put ACCELERATE_USE_CPU=true before the command to "
            f"rehearse on the CPU, or train in one process, with the same global batch:\n  python {launch.script}"
        )
    if device.type == "cuda" and processes > (gpus := torch.cuda.device_count()):
        raise InputError(
            f"{processes} processes were started on a machine with {gpus} GPU(s), and NCCL needs a GPU for each. "
            f"The global batch stays the same with fewer:\n  accelerate launch --num_processes {gpus} {launch.script}"
        )


def _accumulation(config: Config, launch: Launch) -> int:
    """Our accumulation, once the launcher is known to agree with us."""
    if env_flag("ACCELERATE_USE_MEGATRON_LM"):
        raise InputError(
            "Megatron-LM, with its tensor and pipeline parallelism, is not supported. Launch with a file from "
            "accelerate_configs/"
        )
    if (kind := os.environ.get("ACCELERATE_SAGEMAKER_DISTRIBUTED_TYPE", "NO")) != "NO":
        raise InputError(f"SageMaker's distributed_type {kind} is not supported. Start its job with torchrun")
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if launch.processes not in (None, processes) and asked_strategy() == "single":
        raise InputError(
            f"the launcher was asked for {launch.processes} processes and started one. This starts them all, "
            f"with or without GPUs:\n  accelerate launch --multi_gpu --num_processes {launch.processes} {launch.script}"
        )
    accumulation, clip = launch.accumulation, launch.clip
    if asked_strategy() == "DeepSpeed":
        in_file = deepspeed_plugin.file_settings()
        accumulation = number(in_file.get("gradient_accumulation_steps", accumulation), int)
        clip = number(in_file.get("gradient_clipping", clip), float)
    if clip not in (None, config.clip):
        raise InputError(
            f"the launcher's gradient_clipping is {clip:g} and --clip is {config.clip:g}. Take the setting out of "
            f"the launcher's config, or end the command with: --clip {clip:g}"
        )
    if config.micro_batch_size is None and config.grad_accum is None:
        config = replace(config, grad_accum=accumulation)
    ours = config._split_batch(processes)[1]
    if accumulation not in (None, ours):
        raise InputError(
            f"the launcher's gradient_accumulation_steps is {accumulation}, and --batch-size {config.batch_size} "
            f"is split into {ours} here. Take the setting out of the launcher's config, or run the same command "
            "without --micro-batch-size and --grad-accum"
        )
    return ours


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _verify(accelerator: Accelerator, launch: Launch, strategy: str, precision: str) -> None:
    processes = launch.processes or int(os.environ.get("WORLD_SIZE", 1))
    asked = (strategy, processes, precision)
    actual = (strategy_of(accelerator), accelerator.num_processes, accelerator.mixed_precision)
    if asked != actual or (launch.cpu and accelerator.device.type != "cpu"):
        files = {"FSDP": "fsdp", "DeepSpeed": "deepspeed_zero2", "DDP": "ddp", "single": "single_gpu"}
        describe = "{}, {} process(es), mixed precision {}".format
        raise InputError(
            f"the launch asked for {describe(*asked)}{' on the CPU' if launch.cpu else ''}, but Accelerate set up "
            f"{describe(*actual)} on {accelerator.device}. Try:\n  accelerate launch --config_file "
            f"accelerate_configs/{files[strategy]}.yaml --num_processes {processes} {launch.script}"
        )
