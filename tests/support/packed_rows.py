"""Tiny causal models, and rows to pack."""

import numpy as np
import torch
import transformers

from trainer.causal.packing import Example

WINDOW = {"sliding_window": 8, "head_dim": 16}


def tiny(kind, **settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 1031, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=0, **shape | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def rows():
    draw = np.random.RandomState(0)
    return [Example(draw.randint(1031, size=n).astype(np.int32), np.arange(n) > n // 3) for n in (21, 5, 13)]
