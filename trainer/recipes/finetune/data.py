"""A source's rows as tokenised examples, indexed or streamed."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from trainer import InputError
from trainer.recipes.finetune.chat.layout import Layout
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.examples import ChatEncoder, Pair, PairEncoder
from trainer.recipes.kit import (
    Example,
    Prepared,
    PreparedRows,
    Rows,
    Source,
    Splits,
    Tally,
    cached_json,
    digest,
    hold_out,
    in_groups,
    prepared,
    tallies,
)

SURVEYED_ROWS = 1000
"""Of a stream, before the first step."""


class Examples(PreparedRows):
    """`row` numbers the source's rows that have examples. A pair is two entries, one after the other."""

    SCHEMA = pa.schema({"tokens": pa.large_list(pa.int32()), "learnt": pa.large_list(pa.bool_()), "row": pa.int64()})

    def __init__(self, made: Prepared, in_pairs: bool) -> None:
        super().__init__(made)
        self._in_pairs, self._stride = in_pairs, 2 if in_pairs else 1
        self.lengths = self._stride * lengths_in(self.columns["tokens"]).reshape(-1, self._stride).max(1)

    def __len__(self) -> int:
        return len(self.data) // self._stride

    def row(self, index: int) -> Example | Pair:
        return Pair(self._entry(2 * index), self._entry(2 * index + 1)) if self._in_pairs else self._entry(index)

    def _entry(self, index: int) -> Example:
        return Example(*(self.columns[name][index].values.to_numpy(zero_copy_only=False) for name in Example._fields))

    def hold_out(self) -> tuple[Rows, Rows]:
        """By rows, so that the turns of a conversation stay on one side."""
        return hold_out(self, groups=self.columns["row"].to_numpy()[:: self._stride])


def load_data(splits: Splits, encoder_for: Callable[[Source], ChatEncoder], config: FinetuneConfig) -> tuple[Any, Any]:
    def load(source: Source, _training: bool) -> Any:
        encoder = encoder_for(source)
        return source.stream(encoder) if config.streaming else _indexed(source, encoder, config.skip_bad_rows)

    def split(source: Source) -> tuple[Any, Any]:
        return load(source, True).split() if config.streaming else load(source, True).hold_out()

    return splits.task_data(load, split)


def _indexed(source: Source, encoder: ChatEncoder, skip_bad: bool) -> Examples:
    tokenizer, context, in_pairs = encoder.tokenizer, encoder.context, isinstance(encoder, PairEncoder)

    def entries(tally: Tally) -> Iterator[tuple[Example, int]]:
        for number, examples in enumerate(encoder.by_row(source.rows(tally), tally)):
            yield from ((example, number) for example in (examples[0] if in_pairs else examples))

    def batches(tally: Tally) -> Iterator[dict[str, Any]]:
        for group in in_groups(entries(tally)):
            examples, rows = zip(*group, strict=True)
            tokens, learnt = map(list_column, zip(*examples, strict=True))
            yield {"tokens": tokens, "learnt": learnt, "row": list(rows)}

    how = [
        (encoder.own_reader or type(encoder)).__name__,
        asdict(encoder.layout),
        sorted(encoder.template.stops),
        context,
        encoder.vocabulary,
        encoder.as_at_inference,
    ]
    key = [source.cache_key, spelling_of(tokenizer), *how]
    rows = Examples(prepared("examples", key, Examples.SCHEMA, batches, skip_bad), in_pairs)
    if not len(rows):
        wanted = "two answers that differ" if in_pairs else "a target"
        raise InputError(
            f"no row of {source.name} has {wanted} within {context} tokens ({tallies(rows.counts)}). "
            "Raise --context, or check that the rows have answers"
        )
    rows.fingerprint = f"{len(rows):,} rows, {source.fingerprint}"
    return rows


def lengths_in(column: Any) -> np.ndarray:
    return np.asarray(pyarrow.compute.list_value_length(column), np.int64)


def list_column(arrays: Any) -> Any:
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), np.concatenate(arrays))


def spelling_of(tokenizer: Any) -> str:
    return digest([tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token_id])


def features_in(source: Source, layout: Layout, streaming: bool) -> set[str]:
    """What its conversations have that a chat template may have no place for."""

    def of_row(row: Any) -> set[str]:
        fields = layout.fields(row)
        conversations = layout.preference(fields) if layout.rejected else [layout.conversation(fields)]
        return {feature for conversation in conversations for feature in conversation.features}

    def scan() -> list[str]:
        found: set[str] = set()
        rows = itertools.islice(source.rows(), SURVEYED_ROWS if streaming else None)
        for features in source.tally(quiet=True).converted(of_row, rows):
            found |= features
        return sorted(found)

    if layout.is_plain:
        return set()
    return set(scan() if streaming else cached_json("features", [source.cache_key, asdict(layout)], scan))
