"""DeepSpeed's settings: what the launcher asks for, and the plugin that agrees with the run's own."""

import json
import os
from pathlib import Path
from typing import Any

from accelerate import DeepSpeedPlugin

from trainer.config import Config
from trainer.errors import InputError, require
from trainer.messages import say
from trainer.process.host import quiet_logger
from trainer.process.launcher import asked_strategy, env_flag

FIXED_AT_THE_START = "DeepSpeed settles what it trains at the start. Use accelerate_configs/fsdp.yaml or ddp.yaml"
ONE_OPTIMIZER = (
    "DeepSpeed needs one optimizer for each trained model, prepared in one call with it. A second would never get a "
    "gradient. Use one optimizer with several groups, or accelerate_configs/fsdp.yaml"
)

_UNSUPPORTED = {
    "tensor_parallel.autotp_size": "tensor parallelism",
    "expert_parallel.enabled": "expert parallelism",
    "sequence_parallel_size": "sequence parallelism",
    "pipeline.stages": "pipeline parallelism",
    "hybrid_engine.enabled": "an engine that also generates",
    "compile.deepcompile": "a compiler other than that of --compile",
    **dict.fromkeys(("amp.enabled", "torch_autocast.enabled"), "a mixed precision other than that of --precision"),
    **dict.fromkeys(("data_efficiency.enabled", "curriculum_learning.enabled"), "another order of the data"),
    "progressive_layer_drop.enabled": "dropped layers",
    "zero_optimization.zero_quantized_weights": "weights that are rounded on their way",
    "zero_optimization.zero_quantized_gradients": "gradients that are rounded on their way",
}


def file_settings() -> dict[str, Any]:
    """The launcher's deepspeed_config_file, if it has one."""
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    try:
        return {} if path == "none" else dict(json.loads(Path(path).read_text()))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read deepspeed_config_file {path}: {error}") from error


def named_precision() -> str | None:
    """That which the launcher's deepspeed_config_file turns on, or fp32 if it turns bf16 off."""
    enabled = {dtype: file_settings().get(dtype, {}).get("enabled") for dtype in ("bf16", "fp16")}
    return next((dtype for dtype in enabled if enabled[dtype] is True), "fp32" if enabled["bf16"] is False else None)


def shards_weights() -> bool:
    if asked_strategy() != "DeepSpeed":
        return False
    stage = file_settings().get("zero_optimization", {}).get("stage", os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE"))
    return str(stage) == "3"


def make_plugin(config: Config, accumulation: int, precision: str) -> DeepSpeedPlugin:
    require("deepspeed", "deepspeed", "DeepSpeed")
    quiet_logger("DeepSpeed")
    if env_flag("ACCELERATE_DEEPSPEED_ZERO3_INIT"):
        say("zero3_init_flag is not used: with trainer.deferred_init no process holds the whole model")
    _refuse_what_changes_the_run(file_settings())
    plugin = DeepSpeedPlugin(zero3_init_flag=False)
    settings = plugin.deepspeed_config
    for section in ("optimizer", "scheduler"):
        if section in settings:
            raise InputError(f"the DeepSpeed file's {section} section would override the trainer's own. Take it out")
    zero = settings["zero_optimization"]
    if zero.get("stage") not in (1, 2, 3):
        raise InputError(
            f"zero_stage {zero.get('stage')} shards nothing. Use 1, 2 or 3, or accelerate_configs/ddp.yaml"
        )
    for offload in ("offload_optimizer", "offload_param"):
        if (device := zero.get(offload, {}).get("device", "none")) not in ("none", "cpu"):
            raise InputError(
                f"{offload}_device {device} is not supported. Set it to cpu or none in the launcher's config"
            )
    if zero_offloads(zero, "param") and zero["stage"] < 3:
        raise InputError("offload_param_device needs zero_stage 3. Raise the stage, or set it to none")
    if zero.get("mics_shard_size", -1) > 0:
        raise InputError("mics_shard_size is not supported. Take it out, or use accelerate_configs/hsdp.yaml")
    # Or Accelerate would put DeepSpeed's own Adam in the optimizer's place, whatever that was.
    settings["zero_force_ds_cpu_optimizer"] = False
    parts = accumulation * int(os.environ.get("WORLD_SIZE", 1))
    micro = max(config.batch_size // parts, 1)
    for key, ours in (("train_micro_batch_size_per_gpu", micro), ("train_batch_size", micro * parts)):
        if settings.get(key, "auto") not in ("auto", ours):
            raise InputError(f'the DeepSpeed file\'s {key} is {settings[key]}, and ours is {ours}. Set it to "auto"')
        settings[key] = ours
    for dtype in ("fp16", "bf16"):
        if settings.get(dtype, {}).get("enabled", "auto") not in ("auto", precision == dtype):
            raise InputError(
                f"the DeepSpeed file's {dtype}.enabled disagrees with the mixed precision asked for, {precision}. "
                'Set it to "auto"'
            )
        settings.setdefault(dtype, {})["enabled"] = precision == dtype
    # ZeRO-2 would otherwise let a NaN into the weights under bf16.
    settings["bf16"]["check_grad_overflow"] = True
    # DeepSpeed clips inside its own step, and ignores the limit given to clip_grad_norm_.
    settings.update(gradient_accumulation_steps=accumulation, gradient_clipping=config.clip)
    # Its defaults suit billions of parameters: buckets of gigabytes, and anything under 100,000 left unsharded.
    for key, size in (("reduce_bucket_size", 50_000_000), ("stage3_param_persistence_threshold", 1_000)):
        if zero.get(key, "auto") == "auto":
            zero[key] = size
    if zero.get("stage3_prefetch_bucket_size") == "auto":
        del zero["stage3_prefetch_bucket_size"]
    return plugin


def _refuse_what_changes_the_run(settings: dict[str, Any]) -> None:
    for path, what in _UNSUPPORTED.items():
        section, _, key = path.rpartition(".")
        value = (settings.get(section) or {} if section else settings).get(key)
        if value is True or (type(value) is int and value > 1):
            raise InputError(f"the DeepSpeed file's {path} asks for {what}, which is not supported. Take it out")


def zero_offloads(zero: dict[str, Any], what: str) -> bool:
    return bool(zero.get(f"offload_{what}", {}).get("device") == "cpu")


def build_models_whole() -> None:
    """Accelerate tells transformers of ZeRO-3, whose from_pretrained would then wait for ranks that wait for it."""
    require("transformers.integrations.deepspeed", "deepspeed", "DeepSpeed").unset_hf_deepspeed_config()
