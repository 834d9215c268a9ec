"""Rows as token sequences, with a mask of the tokens that are learnt."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trainer import InputError
from trainer.recipes.finetune.chat.fields import Fields
from trainer.recipes.finetune.chat.layout import Layout, is_undesirable
from trainer.recipes.finetune.chat.messages import Conversation, Message, shared_length
from trainer.recipes.finetune.chat.rendering import Refused
from trainer.recipes.finetune.chat.template import ChatTemplate
from trainer.recipes.kit import (
    CONTINUES,
    WHERE,
    BadRecord,
    Example,
    Row,
    Tally,
    current_rules,
    enough_of,
    ids_in_pieces,
)


class Pair(NamedTuple):
    chosen: Example
    rejected: Example


@dataclass
class _Passage:
    """Turns that the model meets in one text, since each prompt goes on from the turn before."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    last_message: int = -1


@dataclass(frozen=True)
class ChatEncoder:
    template: ChatTemplate
    layout: Layout
    context: int
    vocabulary: int = 1 << 31
    """The rows of the model's embedding."""
    own_reader: Any = None
    """A stored run's, in place of `of_row`."""
    as_at_inference: bool = field(default_factory=lambda: current_rules().matches_libraries)
    """Special tokens that a text already has are not added again, and a text file is tokenised whole."""

    @property
    def tokenizer(self) -> Any:
        return self.template.tokenizer

    def __call__(self, rows: Iterable[Row], tally: Tally) -> list[Any]:
        return [example for examples in self.by_row(rows, tally) for example in examples]

    def by_row(self, rows: Iterable[Row], tally: Tally) -> Iterator[list[Any]]:
        """The examples of each row that has any."""
        reader = self.own_reader(self) if self.own_reader else self
        for runs_on, group in itertools.groupby(rows, lambda row: CONTINUES in row):
            if runs_on:
                yield from ([example] for example in self._of_running_text(group))
            else:
                yield from filter(None, tally.converted(lambda row: reader.of_row(row, tally), group))

    def _of_running_text(self, rows: Iterator[Row]) -> Iterator[Example]:
        """Text files are cut into full sequences, each of which starts as any text does."""
        first, running = next(rows), np.empty(0, np.int32)
        start = self._known(start_of_a_text(self.tokenizer) if self.as_at_inference else [], first[WHERE])
        texts, room = (
            ((row["text"], row[CONTINUES]) for row in itertools.chain([first], rows)),
            max(2, self.context - len(start)),
        )
        pieces = (
            (tokenised(self.tokenizer, t, first[WHERE], add_special_tokens=False)["input_ids"], c) for t, c in texts
        )
        for ids, continues in ids_in_pieces(self.tokenizer, texts) if self.as_at_inference else pieces:
            ids = list(ids if continues or list(ids[: len(start)]) != list(start) else ids[len(start) :])
            if not continues and len(running):  # a file ends only where the next begins
                ids = [*self._end_after(running[-4:].tolist()), *start, *ids]
            running = np.concatenate([running, self._known(ids, first[WHERE])])
            while len(running) >= room:
                yield _started(start, running[:room])
                running = running[room - 1 :]
        if len(running) > 1:
            yield _started(start, running)

    def of_row(self, row: Row, tally: Tally) -> list[Any]:
        fields = self.layout.fields(row)
        if self.layout.text:
            whole = [_all_learnt(self._plain(fields.text(fields.required(self.layout.text), self.layout.text), fields))]
        elif is_undesirable(fields):
            tally.counts["rows_left_out_for_a_false_label"] += 1
            return []
        else:
            whole = self._of_conversation(self.layout.conversation(fields), fields)
        fields.count_unused(tally)
        return self._cut(whole, tally)

    def of_tokens(self, tokens: np.ndarray, learnt: np.ndarray, tally: Tally) -> list[Any]:
        return self._cut([Example(tokens, learnt)], tally)

    def _cut(self, whole: list[Example], tally: Tally, least: int = 1) -> list[Any]:
        """Each up to its last target within the context. The row is dropped if fewer than `least` have one."""
        ends = [np.flatnonzero(example.learnt[: self.context])[-1:] + 1 for example in whole]
        kept = [Example(e.tokens[: end[0]], e.learnt[: end[0]]) for e, end in zip(whole, ends, strict=True) if end.size]
        if len(kept) < least:
            tally.counts["dropped_rows"] += 1
            return []
        if any(example.learnt[self.context :].any() for example in whole):
            tally.counts["truncated_rows"] += 1
        if len(kept) > least:
            tally.counts["rows_split_by_the_template"] += 1
        return kept

    def _plain(self, text: str, fields: Fields) -> np.ndarray:
        text = enough_of(text, self.tokenizer, self.context)
        if self.as_at_inference and text.rstrip().endswith(self.template.stop_texts):  # as a template leaves it
            text = text.rstrip()
        ids = tokenised(self.tokenizer, text, fields.where)["input_ids"] if text else []
        if self.as_at_inference:
            ids = with_one_start(ids, self.tokenizer)
            ids = ids[:-1] if ids[1:] and self.template.stops.issuperset(ids[-2:]) else ids  # the tokenizer's own end
        return self._known(ids + self._end_after(ids), fields.where)

    def _end_after(self, ids: list[int]) -> list[int]:
        ends = self.template.stops if self.as_at_inference else [self.tokenizer.eos_token_id]
        return [self.tokenizer.eos_token_id] if ids and ids[-1] not in ends else []

    def _of_conversation(self, conversation: Conversation, fields: Fields) -> list[Example]:
        try:
            passages = list(self._passages(conversation, fields.where))
        except Refused as refusal:
            raise fields.bad(str(refusal)) from refusal
        checked = 0
        for passage in passages:
            for message in conversation.messages[checked : (checked := passage.last_message + 1)]:
                _name_what_is_not_shown(message, passage.text, fields)
        return [self._tokenised(passage, fields) for passage in passages]

    def _passages(self, conversation: Conversation, where: str) -> Iterator[_Passage]:
        passage, measured = _Passage(), self.context // 2
        for number, prompt, answer in self.template.turns(conversation, self.as_at_inference):
            if not prompt.startswith(passage.text):
                yield passage
                passage = _Passage()
            passage.text, passage.last_message = prompt + answer, number
            passage.spans.append((len(prompt), len(passage.text)))
            # Each turn renders all before it, so the work ends soon after the context does.
            if len(prompt) > 2 * measured:
                measured = len(prompt)
                start = enough_of(prompt, self.tokenizer, self.context)
                if len(tokenised(self.tokenizer, start, where, add_special_tokens=False)["input_ids"]) >= self.context:
                    break
        if passage.spans:
            yield passage

    def _tokenised(self, passage: _Passage, fields: Fields) -> Example:
        text = enough_of(passage.text, self.tokenizer, self.context)
        encoded = tokenised(self.tokenizer, text, fields.where, add_special_tokens=False, return_offsets_mapping=True)
        tokens, (starts, ends) = self._known(encoded["input_ids"], fields.where), np.array(encoded["offset_mapping"]).T
        learnt = np.zeros(len(tokens), bool)
        for start, end in passage.spans:
            learnt |= (ends > start) & (starts < end)
        learnt[0], learnt[-1] = False, learnt[-1] or text != passage.text  # so that the row counts as cut
        return Example(tokens, learnt)

    def _known(self, ids: list[int], where: str) -> np.ndarray:
        refuse_unembedded(ids, self.tokenizer, self.vocabulary, where)
        return np.array(ids, np.int32)


class PairEncoder(ChatEncoder):
    def of_row(self, row: Row, tally: Tally) -> list[Any]:
        fields = self.layout.fields(row)
        if self.layout.is_plain:
            sides = self._of_texts(fields)
        else:
            chosen, rejected = (self._of_conversation(side, fields) for side in self.layout.preference(fields))
            if len(chosen) > 1 or len(rejected) > 1:
                raise fields.bad(
                    "an answer has several turns, and the model's chat template rewrites a turn once another follows"
                )
            sides = chosen + rejected
        fields.count_unused(tally)
        if len(sides) < 2 or not all(side.learnt.any() for side in sides):
            tally.counts["rows_with_equal_or_empty_answers"] += 1
            return []
        if self.as_at_inference and np.array_equal(sides[0].tokens[: self.context], sides[1].tokens[: self.context]):
            tally.counts["rows_with_equal_answers_within_the_context"] += 1
            return []
        kept = self._cut(sides, tally, least=2)
        return [Pair(*kept)] if kept else []

    def _of_texts(self, fields: Fields) -> list[Example]:
        """Two whole texts, whose common start is the prompt."""
        names = [self.layout.response or "", self.layout.rejected or ""]
        sides = [self._plain(fields.text(fields.required(name), name), fields) for name in names]
        shared = max(1, shared_length(sides[0].tolist(), sides[1].tolist()))
        return [Example(side, np.arange(len(side)) >= shared) for side in sides]


def tokenised(tokenizer: Any, text: str, where: str, **options: Any) -> Any:
    try:
        return tokenizer(text, verbose=False, **options)
    except Exception as error:  # `tokenizers` raises no narrower kind, as for a character that it has no token for
        raise BadRecord(f"{where}: the model's tokenizer cannot take it ({error})") from error


def start_of_a_text(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text, such as its BOS."""
    bare, whole = (tokenizer(tokenizer.eos_token, add_special_tokens=adds)["input_ids"] for adds in (False, True))
    return whole[:1] if len(whole) > len(bare) and whole[0] == tokenizer.bos_token_id else []


def with_one_start(ids: list[int], tokenizer: Any) -> list[int]:
    """A text that went through a template has its BOS already."""
    return ids[1:] if ids[:2] == [tokenizer.bos_token_id] * 2 and start_of_a_text(tokenizer) else ids


def _started(start: np.ndarray, tokens: np.ndarray) -> Example:
    return _all_learnt(np.concatenate([start, tokens]))


def refuse_unembedded(ids: list[int], tokenizer: Any, vocabulary: int, where: str) -> None:
    if (last := max(ids, default=0)) >= vocabulary:
        raise InputError(
            f"{where} needs the token {tokenizer.convert_ids_to_tokens(last)!r}, number {last:,} of the tokenizer, and "
            f"the model's embedding has {vocabulary:,} rows. Train with --method full, which adds rows for new tokens, "
            "or give the tokenizer that belongs to the model"
        )


def _all_learnt(tokens: np.ndarray) -> Example:
    return Example(tokens, np.arange(len(tokens)) > 0)


def _name_what_is_not_shown(message: Message, text: str, fields: Fields) -> None:
    """A template may drop a text without a word, as some do with what stands beside a tool call."""
    parts = {"content": message.content.rpartition("</think>")[2]}
    if message.role != "tool":
        parts["name"] = message.name
    if message.is_learnt:
        parts["reasoning"] = message.reasoning
    for name, part in parts.items():
        if max(re.findall(r"\w+", part[:200]), key=len, default="") not in text:
            fields.pass_over(f"{message.role}.{name}")


def marked_text(example: Example | Pair, tokenizer: Any) -> str:
    """The example as text, with what is learnt between ⟦ and ⟧."""
    if isinstance(example, Pair):
        return "\n".join(f"{name}: {marked_text(side, tokenizer)}" for name, side in example._asdict().items())
    cuts = np.flatnonzero(np.diff(example.learnt)) + 1
    runs = zip(np.split(example.tokens, cuts), np.split(example.learnt, cuts), strict=True)
    return "".join(("⟦{}⟧" if learnt[0] else "{}").format(tokenizer.decode(run.tolist())) for run, learnt in runs)
