"""Rows as prompts, each with the data's own answer and the row that a reward function gets."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from trainer import InputError
from trainer.recipes.finetune.chat.rendering import Refused
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.data import list_column, spelling_of
from trainer.recipes.finetune.examples import ChatEncoder, tokenised
from trainer.recipes.kit import (
    WHERE,
    ExactMatch,
    PreparedRows,
    Row,
    SeededTransform,
    Source,
    Splits,
    Tally,
    digest,
    enough_of,
    hold_out,
    in_groups,
    prepared,
    tallies,
)


@dataclass(frozen=True)
class Prompt:
    tokens: np.ndarray
    answer: str | None
    facts: str
    """JSON: the data's `row`, `where` it is, and the prompt's `messages`."""
    seed: int | None = None
    """None asks for one answer, the likeliest."""


@dataclass(frozen=True)
class PromptEncoder(ChatEncoder):
    matching: ExactMatch | None = None
    """Given if the reward is the data's own answer, which each row must then have."""

    def of_row(self, row: Row, tally: Tally) -> list[Any]:
        fields, layout = self.layout.fields(row), self.layout
        conversation, answer = layout.conversation(fields), None
        if conversation.messages and conversation.messages[-1].role == "assistant":
            *before, last = conversation.messages
            conversation, answer = replace(conversation, messages=before), last.content
        elif layout.messages and layout.response:
            answer = fields.optional_text(layout.response)
        if not conversation.messages:
            raise fields.bad("it has no prompt")
        if self.matching and not answer:
            raise fields.bad("it has no answer. Give --response-column, or --reward")
        if self.matching and answer and self.matching.answer_in(answer) is None:
            raise fields.bad(f"--answer-pattern finds nothing in its answer {answer[-120:]!r}")
        try:
            text = enough_of(self.template.prompt(conversation, for_training=True), self.tokenizer, self.context)
        except Refused as refusal:
            raise fields.bad(str(refusal)) from refusal
        ids = tokenised(self.tokenizer, text, fields.where, add_special_tokens=False)["input_ids"]
        if len(ids) >= self.context:  # a prompt that is cut asks something else
            tally.counts["dropped_rows"] += 1
            return []
        messages = [{"role": message.role, "content": message.content} for message in conversation.messages]
        facts = {"row": {key: row[key] for key in row if key != WHERE}, "where": fields.where, "messages": messages}
        return [Prompt(self._known(ids, fields.where), answer or None, json.dumps(facts, default=str))]


class _Prompts(PreparedRows):
    SCHEMA = pa.schema({"tokens": pa.large_list(pa.int32()), "answer": pa.large_string(), "facts": pa.large_string()})

    def row(self, index: int) -> Prompt:
        tokens, answer, facts = (self.columns[name][index] for name in self.SCHEMA.names)
        return Prompt(tokens.values.to_numpy(), answer.as_py(), facts.as_py())


@dataclass
class WithSeed(SeededTransform):
    """So that the samples follow the prompt's place in the run, and not the process or the batch that it is in."""

    greedy: bool

    def __call__(self, row: Prompt, seed: int = 0, epoch: int = 0) -> Prompt:
        return replace(row, seed=None if self.greedy else seed)


def load_prompts(
    splits: Splits, encoder_for: Callable[[Source], ChatEncoder], config: FinetuneConfig
) -> tuple[Any, Any]:
    def load(source: Source, _training: bool) -> Any:
        return source.stream(encoder_for(source)) if config.streaming else _indexed(source, encoder_for(source), config)

    def split(source: Source) -> tuple[Any, Any]:
        if config.streaming:
            return load(source, True).split()
        rows = load(source, True)
        return hold_out(rows, groups=[digest([rows.row(index).tokens]) for index in range(len(rows))])

    return splits.task_data(load, split)


def _indexed(source: Source, encoder: ChatEncoder, config: FinetuneConfig) -> _Prompts:
    def batches(tally: Tally) -> Iterator[dict[str, Any]]:
        prompts = (vars(own[0]) for own in encoder.by_row(source.rows(tally), tally))
        for group in in_groups(prompts):
            columns = {name: [prompt[name] for prompt in group] for name in _Prompts.SCHEMA.names}
            yield columns | {"tokens": list_column(columns["tokens"])}

    key = [source.cache_key, spelling_of(encoder.tokenizer), vars(encoder.layout), encoder.context, encoder.vocabulary]
    key += [config.reward is None, config.answer_pattern]
    rows = _Prompts(prepared("prompts", key, _Prompts.SCHEMA, batches, config.skip_bad_rows))
    if not len(rows):
        raise InputError(
            f"no prompt of {source.name} is under {encoder.context} tokens ({tallies(rows.counts)}). Raise --context"
        )
    rows.fingerprint = f"{len(rows):,} prompts, {source.fingerprint}"
    return rows
