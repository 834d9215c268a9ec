"""The peak memory of QLoRA against plain LoRA."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.lora import MODEL, ours_alone
from benchmarks.measuring import isolated, print_table
from benchmarks.peers import DEVICE
from trainer.devices.cpu import is_native
from trainer.recipes.finetune.config import FinetuneConfig

_WAYS: dict[str, dict[str, Any]] = {
    "LoRA": {"base_dtype": "fp32"},
    "LoRA, `--base-dtype bf16`": {"base_dtype": "bf16"},
    "`--quantize nf4`": {"quantize": "nf4", "base_dtype": "fp32"},
    "`--quantize nf4 --base-dtype bf16`": {"quantize": "nf4", "base_dtype": "bf16"},
}


def _write_a_larger_llama(folder: str) -> None:
    """Of 1.07B parameters. Memory does not depend on their values."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    settings = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(data: Path, _rounds: int) -> None:
    """Four steps of one example, with recomputed blocks, as one would train where memory is short."""
    common: dict[str, Any] = {"data": str(data / "gsm8k" / "train.jsonl"), "activation_checkpointing": True}
    common["compile"] = False
    with tempfile.TemporaryDirectory() as larger:
        isolated(partial(_write_a_larger_llama, larger))
        rows = []
        for name, way in _WAYS.items():
            if way["base_dtype"] == "bf16" and DEVICE.type == "cpu" and not is_native("bf16"):
                continue  # it would take hours
            configs = (FinetuneConfig(model=model, batch_size=1, **common, **way) for model in (MODEL, larger))
            results = list(map(ours_alone, configs))
            rows.append([name, *(f"{result[key]:,.0f}" for result in results for key in ("memory", "ms"))])
    print_table(["", "SmolLM2-135M: peak MB", "ms a step", "a Llama of 1.07B: peak MB", "ms a step"], rows)
