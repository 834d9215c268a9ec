"""Tokenizers, text and Llamas of any real shape, with random contents. Speed and memory do not depend on more."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers import DEVICE

GPT2_VOCABULARY = 50_257
LLAMA_3_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
TINY_LLAMA = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
_SPECIAL = ["<unknown>", "<end>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Each word, from w0 on, is one token."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [*_SPECIAL, *(f"w{number}" for number in range(vocabulary - len(_SPECIAL)))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, _SPECIAL[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_SPECIAL)
    named = {"unk_token": "<unknown>", "eos_token": "<end>", "chat_template": _TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)


def write_llama(folder: Path, vocabulary: int, sizes: dict[str, Any]) -> None:
    import transformers

    write_tokenizer(folder, vocabulary)
    settings = transformers.LlamaConfig(vocab_size=vocabulary, eos_token_id=_SPECIAL.index("<end>"), **sizes)
    with DEVICE:
        transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(folder)


def _words(draw: np.random.Generator, count: int, vocabulary: int) -> str:
    return " ".join(f"w{number}" for number in draw.integers(vocabulary - len(_SPECIAL), size=count))


def write_text(path: Path, vocabulary: int, tokens: int) -> None:
    draw = np.random.default_rng(0)
    path.write_text("".join(_words(draw, 100, vocabulary) + "\n" for _ in range(tokens // 100)))


def write_chats(path: Path, vocabulary: int, rows: int, lengths: tuple[int, int], asked: float) -> None:
    """Of `lengths` tokens, shortest to longest, of which the share `asked` is the question."""
    draw = np.random.default_rng(0)
    with path.open("w") as file:
        for length in draw.integers(*lengths, size=rows, endpoint=True) - 4:  # the template adds four
            question = max(1, int(asked * length))
            sizes = {"user": question, "assistant": length - question}
            messages = [{"role": role, "content": _words(draw, size, vocabulary)} for role, size in sizes.items()]
            print(json.dumps({"messages": messages}), file=file)
