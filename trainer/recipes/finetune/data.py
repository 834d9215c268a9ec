"""A source's rows as tokenised examples, indexed or streamed."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from trainer.data.fingerprint import digest
from trainer.data.indexed import hold_out
from trainer.errors import InputError
from trainer.messages import tallies
from trainer.recipes.finetune.chat import ChatEncoder
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.lm.data import Lines
from trainer.sources.source import Source
from trainer.sources.splits import Splits


def load_data(splits: Splits, encoder_for: Callable[[Source], ChatEncoder], config: FinetuneConfig) -> tuple[Any, Any]:
    def load(source: Source, _training: bool) -> Any:
        encoder = encoder_for(source)
        return source.stream(encoder) if config.streaming else _indexed(source, encoder, config.skip_bad_rows)

    def split(source: Source) -> tuple[Any, Any]:
        return load(source, True).split() if config.streaming else hold_out(load(source, True))

    return splits.task_data(load, split)


def _indexed(source: Source, encoder: ChatEncoder, skip_bad: bool) -> Lines:
    tokenizer, context = encoder.tokenizer, encoder.context
    spelling = digest([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token_id])
    key = [source.cache_key, asdict(encoder.layout), spelling, context]
    rows = Lines.of(key, np.int32, lambda tally: encoder.examples(source.rows(tally), tally), skip_bad)
    if not len(rows):
        raise InputError(
            f"no row of {source.name} has a target within {context} tokens ({tallies(rows.counts)}). "
            "Raise --context, or check that the rows have answers"
        )
    rows.fingerprint = f"{len(rows):,} rows, {source.fingerprint}"
    return rows
