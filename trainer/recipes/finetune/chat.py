"""Rows in the usual layouts as conversations, and those as tokens with the assistant's turns marked."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trainer.data.records import Tally
from trainer.errors import BadRecord, InputError
from trainer.messages import listing
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.sources.rows import (
    CONTINUES,
    WHERE,
    Row,
    as_text,
    cell,
    choose_column,
    column_key,
    columns_of,
    find_column,
    text_cell,
)

Message = dict[str, Any]
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
"""For a base model, which has no template."""
_PAIRS = [("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output")]
_PAIRS += [("instruction", "response"), ("input", "output")]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_MARK = "\ue000turn\ue001"


@dataclass(frozen=True)
class Layout:
    """Which columns hold what. Only one of `messages`, `prompt` and `text` is set."""

    messages: str | None = None
    prompt: str | None = None
    response: str | None = None
    text: str | None = None

    @staticmethod
    def of(row: Row, config: FinetuneConfig) -> "Layout":
        named = {name: getattr(config, f"{name}_column") for name in ("messages", "prompt", "response", "text")}
        if any(named.values()):
            return Layout(**{k: choose_column(row, v, (), f"--{k}-column") for k, v in named.items() if v})
        names = columns_of(row)
        for wanted in ("messages", "conversations", "conversation"):
            if found := find_column(names, wanted):
                return Layout(messages=found)
        for prompt, response in _PAIRS:
            if find_column(names, prompt) and find_column(names, response):
                return Layout(prompt=prompt, response=response)
        if found := find_column(names, "text"):
            return Layout(text=found)
        raise InputError(
            f"{row[WHERE]} is in no known layout. Its columns are: {listing(names, 40)}. Name them with "
            "--prompt-column and --response-column, or --messages-column, or --text-column"
        )

    def conversation(self, row: Row) -> list[Message]:
        """Each message has `learnt`, which says whether it is a target."""
        messages = _messages(cell(row, self.messages), row, self.messages) if self.messages else self._exchange(row)
        if (system := _optional(row, "system")) and not any(message["role"] == "system" for message in messages):
            messages.insert(0, _message("system", system))
        return messages

    def _exchange(self, row: Row) -> list[Message]:
        assert self.prompt and self.response
        prompt, response = cell(row, self.prompt), cell(row, self.response)
        if isinstance(prompt, list):
            before = [message | {"learnt": False} for message in _messages(prompt, row, self.prompt)]
        else:
            used = (column_key(self.prompt), column_key(self.response))
            extras = (_optional(row, name) for name in ("input", "context") if name not in used)
            before = [_message("user", "\n\n".join(filter(None, [text_cell(row, self.prompt), *extras])))]
        if isinstance(response, list):
            return before + _messages(response, row, self.response)
        return [*before, _message("assistant", text_cell(row, self.response))]


def _optional(row: Row, name: str) -> str:
    found = find_column(columns_of(row), name)
    return text_cell(row, found) if found and row[found] is not None else ""


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content, "learnt": role == "assistant" and bool(content.strip())}


def _messages(value: Any, row: Row, column: str) -> list[Message]:
    if isinstance(value, str):  # a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRecord(f"{row[WHERE]}: {column!r} is not a list of messages")
    messages = []
    for item in value:
        role, content = item.get("role") or item.get("from"), item.get("content", item.get("value"))
        if item.get("tool_calls"):
            raise BadRecord(f"{row[WHERE]}: tool calls are not supported; write them out in the message's content")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(as_text(part["text"], row, "content") for part in content)
        role = as_text(role, row, "role").strip().lower()
        if (role := _ROLES.get(role, role)) not in ("system", "developer", "user", "assistant", "tool"):
            raise BadRecord(f"{row[WHERE]}: the role {role!r} is none of system, user, assistant and tool")
        messages.append(_message(role, as_text(content, row, "content")))
    return messages


@dataclass(frozen=True)
class ChatEncoder:
    """A row becomes one int32 array: a learnt token t stands as t, and any other as ~t."""

    tokenizer: Any
    layout: Layout
    context: int

    def __call__(self, rows: Iterable[Row], tally: Tally) -> list[np.ndarray]:
        return list(self.examples(rows, tally))

    def examples(self, rows: Iterable[Row], tally: Tally) -> Iterator[np.ndarray]:
        running = np.empty(0, np.int32)
        for row in rows:
            if CONTINUES in row:  # a text file: it is cut into full sequences, and ends only where the next begins
                ids = self.tokenizer(row["text"], add_special_tokens=False, verbose=False)["input_ids"]
                end = [self.tokenizer.eos_token_id] if len(running) > 0 and not row[CONTINUES] else []
                running = np.concatenate([running, np.array(end + ids, np.int32)])
                while len(running) >= self.context:
                    yield np.concatenate([~running[:1], running[1 : self.context]])
                    running = running[self.context - 1 :]
                continue
            try:
                ids, learnt = self._text(row) if self.layout.text else self._conversation(row)
            except BadRecord as bad:
                tally.corrupt(bad)
                continue
            learnt[:1] = False  # nothing comes before it to predict it from
            if not (targets := np.flatnonzero(learnt[: self.context])).size:
                tally.counts["dropped_rows"] += 1
                continue
            if learnt[self.context :].any():
                tally.counts["truncated_rows"] += 1
            yield np.where(learnt, ids, ~ids)[: targets[-1] + 1]
        if len(running) > 1:
            yield np.concatenate([~running[:1], running[1:]])

    def _text(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        text, end = text_cell(row, self.layout.text or ""), self.tokenizer.eos_token_id
        ids = self.tokenizer(text, verbose=False)["input_ids"] if text else []
        ids = np.array([*ids, end] if ids and ids[-1] != end else ids, np.int32)
        return ids, np.ones(len(ids), bool)

    def _conversation(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        messages = self.layout.conversation(row)
        text = self._render(messages, row) if messages else ""
        spans = [self._span(messages, turn, text, row) for turn, message in enumerate(messages) if message["learnt"]]
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"]).reshape(-1, 2)
        learnt, special = np.zeros(len(ids), bool), self._special_ids
        for start, end in spans:
            learnt |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
            # The turn's end token is found by its place, never by its id: it may also be the pad token.
            after = int(np.searchsorted(offsets[:, 0], end))
            closing = next((at for at in range(after, len(ids)) if text[slice(*offsets[at])].strip()), None)
            if closing is not None and int(ids[closing]) in special:
                learnt[after : closing + 1] = True
            elif closing is None:  # the template ends the conversation with no token at all
                ids = np.append(ids[:after], np.int32(self.tokenizer.eos_token_id))
                learnt = np.append(learnt[:after], True)
        return ids, learnt

    @cached_property
    def _special_ids(self) -> set[int]:
        return {*self.tokenizer.added_tokens_decoder, self.tokenizer.eos_token_id}

    def _render(self, messages: list[Message], row: Row) -> str:
        plain = [{"role": message["role"], "content": message["content"]} for message in messages]
        try:
            return str(self.tokenizer.apply_chat_template(plain, tokenize=False))
        except Exception as error:  # a template raises what it likes
            raise BadRecord(f"{row[WHERE]}: the model's chat template refuses it ({error})") from error

    def _span(self, messages: list[Message], turn: int, text: str, row: Row) -> tuple[int, int]:
        """Where a turn stands in the text: render it again with a mark in its place. Few templates mark spans."""
        marked = [message | {"content": _MARK} if at == turn else message for at, message in enumerate(messages)]
        before, found, after = self._render(marked, row).partition(_MARK)
        # A template may rewrite the turn, as those with a <think> block do. What they add to it is learnt with it.
        start = next((at for at, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), len(before))
        if not found or not text.endswith(after):
            raise BadRecord(f"{row[WHERE]}: message {turn + 1} cannot be found in what the chat template makes of it")
        return start, len(text) - len(after)


def token_ids(example: np.ndarray) -> np.ndarray:
    return np.where(example < 0, ~example, example).astype(np.int64)


def marked_text(example: np.ndarray, tokenizer: Any) -> str:
    """The example as text, with what is learnt between ⟦ and ⟧."""
    runs = np.split(example, np.flatnonzero(np.diff(example < 0)) + 1)
    return "".join(("{}" if run[0] < 0 else "⟦{}⟧").format(tokenizer.decode(token_ids(run).tolist())) for run in runs)
