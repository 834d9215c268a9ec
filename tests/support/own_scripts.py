"""Runs a plain Accelerate script with a signal at one of its steps, or in a way that a CPU's launcher would drop.

own_scripts.py [SIGNAL:STEP] [fp16] SCRIPT ...
"""

import os
import runpy
import shutil
import signal
import sys
import threading
from contextlib import ExitStack
from unittest.mock import patch

import accelerate
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainer.parallel import deepspeed_plugin, fsdp
from trainer.private.accelerator import AccelerateState
from trainer.private.zero import leave_out_shared_memory_kernel

_Accelerator = accelerate.Accelerator


def accelerator_on_a_cpu(is_fp16, **options):
    os.environ["DS_ACCELERATOR"] = "cpu"
    if "RANK" in os.environ and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        import deepspeed

        leave_out_shared_memory_kernel(deepspeed)
        made = _Accelerator(kwargs_handlers=[accelerate.InitProcessGroupKwargs(backend="gloo")], **options)
        zero = made.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        deepspeed_plugin.build_models_whole()
        return made
    if os.environ.get("ACCELERATE_USE_FSDP"):
        accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
        options["fsdp_plugin"] = fsdp.make_plugin(on_cpu=True)
        blocks = {"text": "BertLayer", "images": "Conv2d", "stream": "GPT2Block"}
        options["fsdp_plugin"].transformer_cls_names_to_wrap = [blocks[os.path.basename(sys.argv[0])[:-3]]]
    made = _Accelerator(cpu=True, **options)
    if is_fp16:  # a scale that overflows at first and grows often, so that its state matters
        made.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126, backoff_factor=2.0**-40, growth_interval=3)
    return made


def run_script(*words, is_fp16=False):
    with ExitStack() as stack:
        stack.enter_context(AccelerateState().installed())
        stack.enter_context(patch("accelerate.Accelerator", lambda **given: accelerator_on_a_cpu(is_fp16, **given)))
        stack.enter_context(patch("sys.argv", list(map(str, words))))
        runpy.run_path(str(words[0]), run_name="__main__")


def signal_at(name, step):
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == step:
            for thread in threading.enumerate():
                if thread.name == "checkpoint":
                    thread.join()
            os.killpg(0, getattr(signal, name)) if "RANK" not in os.environ else os.kill(os.getpid(), signal.SIGTERM)

    register_optimizer_step_post_hook(count)


def whole_and_resumed(script, out, *flags):
    """The second run takes the first one's older checkpoint."""
    run_script(script, "--out", f"{out}/whole", *flags)
    if torch.distributed.get_rank() == 0:
        shutil.copytree(f"{out}/whole", f"{out}/resumed", ignore=shutil.ignore_patterns("model.*"))
        shutil.rmtree(f"{out}/resumed/checkpoints/{max(os.listdir(f'{out}/resumed/checkpoints'))}")
    torch.distributed.barrier()
    run_script(script, "--out", f"{out}/resumed", *flags)


if __name__ == "__main__":
    words = sys.argv[1:]
    if words[0].startswith("SIG"):
        name, step = words.pop(0).split(":")
        if os.environ.get("RANK", "1") == "1":
            signal_at(name, int(step))
    if words[0] == "twice":
        for job in " ".join(words[1:]).split(" and "):
            whole_and_resumed(*job.split())
    else:
        run_script(*words[words[0] == "fp16" :], is_fp16=words[0] == "fp16")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
