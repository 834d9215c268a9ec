"""LoRA on a small chat model, beside TRL and `transformers.Trainer`. The rates count tokens that are not padding."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

from benchmarks.measuring import Figures, interleaved, isolated, print_ratios
from benchmarks.peers import DEVICE, Work, trainer_arguments
from benchmarks.steps import run_ours
from benchmarks.turns import Clock, alone
from trainer.catalog import recipe_part
from trainer.causal.packing import Example
from trainer.data.indexed import IndexedOrder
from trainer.data.opening import open_data
from trainer.process.allocator import keep_freed_memory
from trainer.recipes.finetune.config import FinetuneConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Three of these hold as many tokens as our eight examples.
_PACKED_LENGTH = 544
_IS_ON_A_GPU = DEVICE.type != "cpu"


def _timed_model(name: str, clock: Clock) -> Any:
    import peft
    import transformers

    def tick(_module: Any, _args: Any, given: dict[str, Any]) -> None:
        # Without each example's first token, as ours are without its last. TRL pads with the position 0.
        real = given["position_ids"] > 0 if "position_ids" in given else given["attention_mask"][:, 1:]
        clock.tick(int(real.sum()))

    keep_freed_memory(sharded=False)
    attention = "flash_attention_2" if _IS_ON_A_GPU and importlib.util.find_spec("flash_attn") else "sdpa"
    dtype = "bfloat16" if _IS_ON_A_GPU else "float32"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention)
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear")
    )
    model.register_forward_pre_hook(tick, with_kwargs=True)
    return model


def _trainer(examples: list[Example], clock: Clock) -> None:
    import transformers

    model = _timed_model(MODEL, clock)
    rows = [{"input_ids": e.tokens.tolist(), "labels": np.where(e.learnt, e.tokens, -100).tolist()} for e in examples]
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(MODEL))
    work = Work(model, rows, 8, F.mse_loss)
    arguments = trainer_arguments(work, 0, train_sampling_strategy="sequential", bf16=_IS_ON_A_GPU)
    transformers.Trainer(model, arguments, collator, rows).train()


def trl_packed(name: str, examples: list[Example], packs: int, length: int, clock: Clock) -> None:
    """With a loss on the answers alone, in our precision, without recomputing, and on a GPU with Liger if installed."""
    import datasets
    import transformers
    import trl

    rows = [{"input_ids": e.tokens.tolist(), "completion_mask": e.learnt.astype(int).tolist()} for e in examples]
    settings = trl.SFTConfig(
        "out",
        packing=True,
        max_length=length,
        per_device_train_batch_size=packs,
        completion_only_loss=True,
        gradient_checkpointing=False,
        bf16=_IS_ON_A_GPU,
        use_liger_kernel=_IS_ON_A_GPU and importlib.util.find_spec("liger_kernel") is not None,
        use_cpu=not _IS_ON_A_GPU,
        max_steps=10**6,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    dataset, tokenizer = datasets.Dataset.from_list(rows), transformers.AutoTokenizer.from_pretrained(name)
    trl.SFTTrainer(_timed_model(name, clock), settings, train_dataset=dataset, processing_class=tokenizer).train()


def examples_in_our_order(config: FinetuneConfig, steps: int) -> list[Example]:
    rows: Any = open_data(recipe_part("finetune", "task").build(config))[0]
    return list(rows.rows(IndexedOrder(len(rows), config.seed).draw(steps * config.batch_size)))


def ours_alone(config: Any) -> Figures:
    return alone(partial(run_ours, config, counted="inputs"))


def compare(data: Path, rounds: int) -> dict[str, list[Figures]]:
    """One after the other, since together they would not fit in memory."""
    config = FinetuneConfig(model=MODEL, data=str(data / "gsm8k" / "train.jsonl"))
    examples = isolated(partial(examples_in_our_order, config, 32))
    contenders = {
        "ours": partial(ours_alone, config),
        "TRL": partial(alone, partial(trl_packed, MODEL, examples, 3, _PACKED_LENGTH)),
        "transformers.Trainer": partial(alone, partial(_trainer, examples)),
    }
    return interleaved(contenders, rounds)


def measure(data: Path, rounds: int) -> None:
    print_ratios(compare(data, rounds), "rate", "tokens a second", 0, ("memory", "peak MB"))
