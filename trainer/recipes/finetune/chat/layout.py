"""Which columns of a row hold what, and the conversation or the pair of conversations that they make."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trainer import InputError
from trainer.recipes.finetune.chat.fields import Fields, nested, truth
from trainer.recipes.finetune.chat.messages import (
    REASONING,
    Conversation,
    Message,
    read_messages,
    read_tools,
    role_of,
    shared_length,
)
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.kit import (
    MESSAGE_COLUMNS,
    WHERE,
    Row,
    Source,
    choose_column,
    columns_of,
    first_column,
    first_pair,
    listing,
    usual_columns,
)

_PROMPTS = ("prompt", "question", "instruction", "query", "input")
_PREFERENCES = [("chosen", "rejected"), ("preferred_output", "non_preferred_output")]
_PREFERENCES += [("chosen_response", "rejected_response"), ("response", "rejected_response")]
# Arguments of `apply_chat_template` itself, which would not reach the template as variables.
_NO_VARIABLES = {"chat_template", "conversation", "messages", "tools", "tokenize", "add_generation_prompt"}


@dataclass(frozen=True)
class Layout:
    """At most one of `messages`, `prompt` and `text` is set. For preferences, `response` is the chosen one."""

    messages: str | None = None
    prompt: str | None = None
    response: str | None = None
    text: str | None = None
    rejected: str | None = None
    is_plain: bool = False
    """The rows are text, which goes through no chat template."""
    has_schema: bool = False
    """Parquet and Arrow give every object each key that any other has, as null."""

    @staticmethod
    def of_source(source: Source, config: FinetuneConfig) -> "Layout":
        return replace(Layout.of(source.first_row, config), has_schema=source.schema is not None)

    @staticmethod
    def of(row: Row, config: FinetuneConfig) -> "Layout":
        flags = {name: getattr(config, f"{name}_column", None) for name in ("messages", "prompt", "response", "text")}
        named = {name: choose_column(row, given, (), f"--{name}-column") for name, given in flags.items() if given}
        if config.objective in ("dpo", "reward"):
            return _of_preferences(row, named, config.objective)
        if config.objective == "grpo":
            return _of_prompts(row, named, config.reward is None)
        if named:
            return Layout(**named, is_plain="text" in named)  # type: ignore[arg-type]
        if usual := usual_columns(row):
            return Layout(**usual, is_plain="text" in usual)  # type: ignore[arg-type]
        remedy = "Name them with --prompt-column and --response-column, or --messages-column, or --text-column"
        if first_pair(row, _PREFERENCES):
            remedy = f"For preferences, give --objective dpo. Otherwise: {remedy}"
        raise InputError(f"{row[WHERE]} is in no known layout. Its columns are: {_columns(row)}. {remedy}")

    def fields(self, row: Row) -> Fields:
        return Fields(_without_nulls(row) if self.has_schema else row)

    def conversation(self, fields: Fields) -> Conversation:
        if self.messages:
            return with_context(read_messages(fields.required(self.messages), fields, self.messages), fields)
        assert self.prompt
        answer = _answer(fields.required(self.response), fields, self.response) if self.response else []
        if answer and not answer[-1].reasoning:
            answer[-1].reasoning = fields.optional_text(*REASONING)
        return with_context(self._question(fields) + answer, fields)

    def preference(self, fields: Fields) -> tuple[Conversation, Conversation]:
        """The chosen and the rejected conversation. What they share is context."""
        assert self.rejected
        answers = [_answer(value, fields, name, may_hold_the_prompt=True) for name, value in self._answers(fields)]
        if self.response is None:  # the conversation ends with the chosen answer
            *question, chosen = self._question(fields) or [Message("assistant", "")]
            sides = [[*question, chosen], question + answers[0]]
        elif any(answer and answer[0].role != "assistant" for answer in answers):
            sides = answers
            _take_repetitions(fields, answers[0], self.messages)
        else:
            question = self._question(fields)
            sides = [question + answer for answer in answers]
        shared = shared_length(*sides)
        context = with_context(sides[0][:shared], fields)
        before = [replace(message, weighted=False) for message in context.messages]
        chosen_side, rejected_side = (replace(context, messages=before + side[shared:]) for side in sides)
        return chosen_side, rejected_side

    def _answers(self, fields: Fields) -> list[tuple[str, Any]]:
        if self.response != self.rejected:
            return [(name, fields.required(name)) for name in (self.response, self.rejected) if name]
        both = fields.required(name := self.rejected or "")
        if not isinstance(both, list) or len(both) != 2:
            raise fields.bad(f"{name!r} is not a list of the chosen and the rejected answer")
        return [(name, answer) for answer in both]

    def _question(self, fields: Fields) -> list[Message]:
        column = self.messages or self.prompt
        if column is None:
            raise fields.bad("there are answers and no prompt. Add a `prompt` column")
        value = fields.required(column)
        if isinstance(value, dict) and "messages" in value:  # OpenAI's preference files
            value = fields.unpack(value).required("messages")
        if self.messages or _holds_messages(value):
            return [replace(m, weighted=self.response is None) for m in read_messages(value, fields, column)]
        parts = [fields.text(value, column), fields.optional_text("input"), fields.optional_text("context")]
        return [*_history(fields), Message("user", "\n\n".join(filter(None, parts)))]


def with_context(messages: list[Message], fields: Fields) -> Conversation:
    """With what stands beside the messages: a system message, tools, and variables for the template."""
    own = next((message.content for message in messages if message.role in ("system", "developer")), None)
    if system := fields.optional_text("system", "system_prompt"):
        if own is None:
            messages = [Message("system", system), *messages]
        elif own != system:
            fields.pass_over("system")
    options = fields.parsed(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict) or options.keys() & _NO_VARIABLES:
        raise fields.bad("'chat_template_kwargs' must be an object of the template's own variables")
    return Conversation(messages, read_tools(fields.take("tools", "functions"), fields), options)


def conversation_of(given: Any) -> Conversation:
    """Of a text, a list of messages, or an object with `messages` and perhaps `tools`."""
    if not isinstance(given, list | dict):
        return Conversation([Message("user", str(given))])
    if isinstance(given, list) and given and all(isinstance(part, str) for part in given):
        raise InputError(
            "a list is one conversation, of messages with a role and a content. "
            "Give several prompts one by one, as in predict(*prompts)"
        )
    row = Fields((given if isinstance(given, dict) else {"messages": given}) | {WHERE: "the prompt"})
    return with_context(read_messages(row.required("messages"), row, "messages"), row)


def is_undesirable(fields: Fields) -> bool:
    """Files for KTO mark each answer as good or bad. A `label` of 0 or 1 may be anything, so it is only named."""
    is_flag = str(fields.look("label")).strip().lower() in ("true", "false")
    names = ("kto_tag", "label") if is_flag else ("kto_tag",)
    return False in [truth(fields.take(name)) for name in names]


def _first_role(value: Any) -> str | None:
    """If the value is messages, perhaps as a cell's text. An answer may well be a JSON list of something else."""
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["']""", value):
        with suppress(ValueError):
            value = nested(value)
    roles = list(map(role_of, value if isinstance(value, list) else [value]))
    return roles[0] if roles and all(roles) else None


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or _first_role(value) is not None


def _answer(value: Any, fields: Fields, column: str, may_hold_the_prompt: bool = False) -> list[Message]:
    # A text that spells out a whole dialogue is what the model is to write.
    is_text = isinstance(value, str) and not may_hold_the_prompt and _first_role(value) not in ("assistant", "call")
    if _holds_messages(value) and not is_text:
        return read_messages(value, fields, column)
    return [Message("assistant", fields.text(value, column))]


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier turns. Their answers are learnt too, as that format's own tools do."""
    earlier = fields.parsed(fields.take("history") or [], "history")
    if isinstance(earlier, list) and all(isinstance(item, dict) for item in earlier):
        return read_messages(earlier, fields, "history")
    if not isinstance(earlier, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise fields.bad("'history' is not a list of [prompt, answer] pairs")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in earlier)
    return [Message(role, fields.text(text, "history")) for turn in turns for role, text in turn]


def _take_repetitions(fields: Fields, chosen: list[Message], column: str | None) -> None:
    """Files with whole conversations often repeat the prompt, or the chosen one, in another column."""
    for name in _PROMPTS:
        if fields.look(name) in [message.content for message in chosen]:
            fields.take(name)
    if column and read_messages(fields.take(column) or [], fields, column) not in ([], chosen):
        fields.pass_over(column)


def has_preferences(source: Source) -> bool:
    try:
        return bool(_of_preferences(source.first_row, {}))
    except InputError:
        return False


def _of_preferences(row: Row, named: dict[str, str], objective: str = "dpo") -> Layout:
    messages = named.get("messages") or (None if named else first_column(row, MESSAGE_COLUMNS))
    prompt = None if messages else named.get("prompt") or first_column(row, _PROMPTS)
    if pair := first_pair(row, _PREFERENCES):
        is_plain = not (messages or prompt) and not _holds_messages(row[pair[0]])
        return Layout(messages, prompt, pair[0], rejected=pair[1], is_plain=is_plain)
    if messages and (rejected := first_column(row, ("rejected_response",))):
        return Layout(messages, rejected=rejected)
    if (both := first_column(row, ("output",))) and isinstance(row[both], list):
        return Layout(messages, prompt, both, rejected=both)
    raise InputError(
        f"--objective {objective} needs the columns chosen and rejected, and {row[WHERE]} has: {_columns(row)}. "
        "Rename them"
    )


def _of_prompts(row: Row, named: dict[str, str], reads_the_answer: bool) -> Layout:
    """An answer may be missing. Beside a reward of the user's, it may hold anything."""
    usual = usual_columns(row) or {}
    messages = named.get("messages") or (None if "prompt" in named else usual.get("messages"))
    prompt = (
        None if messages else named.get("prompt") or usual.get("prompt") or first_column(row, (*_PROMPTS, "problem"))
    )
    if not (messages or prompt):
        raise InputError(f"--objective grpo needs prompts, and {row[WHERE]} has: {_columns(row)}. Give --prompt-column")
    response = (
        named.get("response") or usual.get("response") or first_column(row, ("answer", "solution", "ground_truth"))
    )
    return Layout(messages, prompt, response if reads_the_answer else None)


def _columns(row: Row) -> str:
    return listing(columns_of(row), 40)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
