"""--arch: an architecture of `transformers` with new weights, and its batches."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trainer import InputError
from trainer.recipes.kit import CausalBatches, Example, from_pretrained, hub_kernels, transformers
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.tokenizers import Pretrained, Tokenizer

# Published configs round their vocabulary up by less than this.
_MOST_SPARE_ROWS = 1024


def settings_for(config: LMConfig, tokenizer: Tokenizer) -> Any:
    settings = from_pretrained("AutoConfig", config.arch).get_text_config()
    vars(settings).pop("quantization_config", None)
    if not (isinstance(tokenizer, Pretrained) and 0 <= settings.vocab_size - tokenizer.size < _MOST_SPARE_ROWS):
        settings.vocab_size = tokenizer.size
    # A padding token's row would never learn.
    settings.bos_token_id, settings.eos_token_id, settings.pad_token_id = tokenizer.separator, tokenizer.separator, None
    if getattr(settings, "max_position_embeddings", config.context) < config.context:
        settings.max_position_embeddings = config.context
    return settings


def new_model(settings: Any) -> Any:
    library = transformers("--arch")
    if settings.is_encoder_decoder or type(settings) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"--arch is a {settings.model_type} model, which is no causal language model. Give one that is"
        )
    if getattr(settings, "is_decoder", True) is False and type(settings) in library.MODEL_FOR_MASKED_LM_MAPPING:
        raise InputError(f"--arch is a {settings.model_type} encoder, which would see its targets. Give a causal model")
    with hub_kernels.unless_asked_for():
        model = library.AutoModelForCausalLM.from_config(settings, dtype="float32", trust_remote_code=False)
    model.config.architectures = [type(model).__name__]
    return model


def has_a_tokenizer(arch: str) -> bool:
    """A model on the Hub is taken to have one."""
    return not Path(arch).exists() or any(Path(arch).glob("tokenizer*.json"))


@dataclass
class Collate:
    """With a separator, each document of a sequence is a row of its own."""

    batches: CausalBatches
    separator: int | None

    def __call__(self, sequences: list[np.ndarray]) -> dict[str, Tensor]:
        rows = []
        for tokens in sequences:
            starts: Any = [] if self.separator is None else np.flatnonzero(tokens[1:-1] == self.separator) + 1
            rows += [tokens[start : stop + 1] for start, stop in itertools.pairwise([0, *starts, len(tokens) - 1])]
        return self.batches.collate([Example(row, np.arange(len(row)) > 0) for row in rows])
