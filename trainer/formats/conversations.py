"""How release 1 read conversations. A run that began then goes on with the examples that it had."""

import json
from typing import Any

import numpy as np

from trainer.data.records import Tally
from trainer.errors import BadRecord
from trainer.sources.rows import WHERE, Row, as_text, cell, column_key, columns_of, find_column, text_cell

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ENTRY = "reads_as_release_1"
_MARK = "\ue000turn\ue001"


def reader_for(recipe: dict[str, Any]) -> "type[Release1Reader] | None":
    """For the run with this recipe.json, if it does not read its rows as today's do."""
    return Release1Reader if recipe.get(_ENTRY, True) else None


def entries_for(reader: object) -> dict[str, Any]:
    """Those by which recipe.json remembers it."""
    return {_ENTRY: reader is not None}


class Release1Reader:
    remark = "this run reads its rows as release 1 did: without turn weights, history, labels, reasoning or tools"

    def __init__(self, encoder: Any) -> None:
        self._encoder, self.layout, self.tokenizer = encoder, encoder.layout, encoder.tokenizer

    def of_row(self, row: Row, tally: Tally) -> list[Any]:
        if self.layout.text:
            return self._encoder.of_row({name: row[name] for name in (WHERE, *_named(row, self.layout.text))}, tally)
        messages = self._conversation(row)
        text = self._render(messages, row) if messages else ""
        spans = [self._span(messages, turn, text, row) for turn, message in enumerate(messages) if message["learnt"]]
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"]).reshape(-1, 2)
        learnt, special = np.zeros(len(ids), bool), {*self.tokenizer.added_tokens_decoder, self.tokenizer.eos_token_id}
        for start, end in spans:
            learnt |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
            after = int(np.searchsorted(offsets[:, 0], end))
            closing = next((at for at in range(after, len(ids)) if text[slice(*offsets[at])].strip()), None)
            if closing is not None and int(ids[closing]) in special:
                learnt[after : closing + 1] = True
            elif closing is None:  # the template ends the conversation with no token at all
                ids = np.append(ids[:after], np.int32(self.tokenizer.eos_token_id))
                learnt = np.append(learnt[:after], True)
        learnt[:1] = False
        return self._encoder.of_tokens(ids, learnt, tally)

    def _conversation(self, row: Row) -> list[Message]:
        column = self.layout.messages
        messages = _messages(row, column) if column else self._exchange(row)
        if (system := _optional(row, "system")) and not any(message["role"] == "system" for message in messages):
            messages.insert(0, _message("system", system))
        return messages

    def _exchange(self, row: Row) -> list[Message]:
        prompt, response = self.layout.prompt or "", self.layout.response or ""
        if isinstance(cell(row, prompt), list):
            before = [message | {"learnt": False} for message in _messages(row, prompt)]
        else:
            used = (column_key(prompt), column_key(response))
            extras = (_optional(row, name) for name in ("input", "context") if name not in used)
            before = [_message("user", "\n\n".join(filter(None, [text_cell(row, prompt), *extras])))]
        if isinstance(cell(row, response), list):
            return before + _messages(row, response)
        return [*before, _message("assistant", text_cell(row, response))]

    def _render(self, messages: list[Message], row: Row) -> str:
        plain = [{"role": message["role"], "content": message["content"]} for message in messages]
        try:
            return str(self.tokenizer.apply_chat_template(plain, tokenize=False))
        except Exception as error:  # a template raises what it likes
            raise BadRecord(f"{row[WHERE]}: the model's chat template refuses it ({error})") from error

    def _span(self, messages: list[Message], turn: int, text: str, row: Row) -> tuple[int, int]:
        marked = [message | {"content": _MARK} if at == turn else message for at, message in enumerate(messages)]
        before, found, after = self._render(marked, row).partition(_MARK)
        start = next((at for at, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), len(before))
        if not found or not text.endswith(after):
            raise BadRecord(f"{row[WHERE]}: message {turn + 1} cannot be found in what the chat template makes of it")
        return start, len(text) - len(after)


def _named(row: Row, name: str) -> list[str]:
    return [found] if (found := find_column(columns_of(row), name)) else []


def _optional(row: Row, name: str) -> str:
    return "".join(text_cell(row, found) for found in _named(row, name) if row[found] is not None)


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content, "learnt": role == "assistant" and bool(content.strip())}


def _messages(row: Row, column: str) -> list[Message]:
    if isinstance(value := cell(row, column), str):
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
            raise BadRecord(f"{row[WHERE]}: it has tool calls, which a run that began with release 1 does not take")
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(as_text(part["text"], row, "content") for part in content)
        role = as_text(role, row, "role").strip().lower()
        if (role := _ROLES.get(role, role)) not in ("system", "developer", "user", "assistant", "tool"):
            raise BadRecord(f"{row[WHERE]}: the role {role!r} is none of system, user, assistant and tool")
        messages.append(_message(role, as_text(content, row, "content")))
    return messages
