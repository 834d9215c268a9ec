"""A source's rows as tokenised examples, indexed or streamed."""

from dataclasses import asdict
from typing import Any

import numpy as np

from trainer.data.fingerprint import digest
from trainer.errors import InputError
from trainer.messages import tallies
from trainer.recipes.finetune.chat import ChatEncoder
from trainer.recipes.lm.data import Lines
from trainer.sources.blobs import cached_blobs
from trainer.sources.source import Source


def load_examples(source: Source, encoder: ChatEncoder, streaming: bool) -> Any:
    if streaming:
        return source.stream(encoder)
    tokenizer, context = encoder.tokenizer, encoder.context
    spelling = digest([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token_id])
    key = [source.cache_key, asdict(encoder.layout), spelling, context]
    blobs = cached_blobs("chat", key, lambda n: (example.tobytes() for example in encoder.examples(source.rows(n), n)))
    if not len(blobs):
        raise InputError(
            f"no row of {source.name} has a target within {context} tokens ({tallies(blobs.counts)}). "
            "Raise --context, or check that the rows have answers"
        )
    rows = Lines(blobs, np.int32)
    rows.fingerprint = f"{len(rows):,} rows, {source.fingerprint}"
    return rows
