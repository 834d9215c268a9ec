"""What a chat template gives the model before each turn, and what the model must then generate.

Few templates mark the assistant's turns, and many write a turn differently once another follows it. So each turn is
rendered as the last one, and its prompt as it would be at inference.
"""

import datetime
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from trainer import InputError
from trainer.recipes.finetune.chat.additions import ADDITIONS
from trainer.recipes.finetune.chat.messages import Call, Conversation, Message, shared_length
from trainer.recipes.finetune.chat.rendering import MARK, QUESTION, TOOL, Refused, Renderer, tool_named
from trainer.recipes.kit import listing

_THINK, _THOUGHT = "<think>", "</think>"
# Some templates write today's date into the prompt, which would make a run depend on the day.
_DAY_OF_TRAINING = datetime.date(2026, 1, 1)
_ANSWER, _CALL = Message("assistant", "b"), Message("assistant", "", calls=[Call("f", {"x": "c"})])
_TRIALS = {
    "system messages": [Conversation([Message("system", MARK), QUESTION, _ANSWER])],
    "reasoning": [Conversation([QUESTION, replace(turn, reasoning=MARK)]) for turn in (_ANSWER, _CALL)],
    "tools": [Conversation([QUESTION, _ANSWER], [tool_named(MARK)])],
    "tool calls": [Conversation([QUESTION, replace(_CALL, calls=[Call("f", {"x": MARK})])], [TOOL])],
    "tool results": [Conversation([QUESTION, _CALL, Message("tool", MARK), _ANSWER], [TOOL])],
}
"""Conversations in which that feature alone has the mark."""


class Turn(NamedTuple):
    number: int
    prompt: str
    answer: str
    """It ends with a stop token."""


@dataclass
class ChatTemplate:
    tokenizer: Any
    configured_stops: Collection[int] = ()
    """Those of the model's generation config."""

    @cached_property
    def _render(self) -> Renderer:
        return Renderer(self.tokenizer, _DAY_OF_TRAINING)

    @cached_property
    def _render_today(self) -> Renderer:
        return Renderer(self.tokenizer)

    def prompt(self, conversation: Conversation, for_training: bool = False) -> str:
        self._refuse_what_it_lacks(conversation)
        render = self._render if for_training else self._render_today
        return self._rendered_already(conversation.messages) or render(conversation, prompt=True)

    def whole(self, conversation: Conversation) -> str:
        """As `apply_chat_template` gives it."""
        self._refuse_what_it_lacks(conversation)
        return self._render(conversation)

    def turns(self, conversation: Conversation, adds_once: bool = True) -> Iterator[Turn]:
        """Those that are learnt. One that opens the conversation has no prompt, and is context."""
        self._refuse_what_it_lacks(conversation)
        if not adds_once:
            return self._turns(conversation)
        *before, last = messages = list(map(self._without_marks, conversation.messages)) or [QUESTION]
        if last.is_learnt and not last.calls and (prompt := self._rendered_already(conversation.messages[:-1])):
            return iter([Turn(len(before), prompt, last.content + self.stop_texts[0])])
        return self._turns(replace(conversation, messages=messages))

    def _rendered_already(self, messages: list[Message]) -> str | None:
        """A lone prompt that has been through this template, as files for other trainers often have it."""
        if (
            len(messages) != 1
            or not self._opening
            or not (text := messages[0].content).rstrip().endswith(self._opening)
        ):
            return None
        prompt, bos = self._render(Conversation([QUESTION]), prompt=True), self.tokenizer.bos_token or ""
        return bos * prompt.startswith(bos) + text.removeprefix(bos).rstrip() + prompt[len(prompt.rstrip()) :]

    @cached_property
    def _opening(self) -> str:
        """What stands between a question and its answer, if that has a special token, and so is in no plain text."""
        try:
            between = self._render(Conversation([replace(QUESTION, content=MARK)]), prompt=True).partition(MARK)[2]
        except Refused:
            return ""
        return between.strip() if self._added_tokens(between) else ""

    def _without_marks(self, message: Message) -> Message:
        """The start and end tokens that some files write into the texts, and that the template adds itself."""
        text = message.content.removeprefix(self.tokenizer.bos_token or "")
        if message.role == "assistant" and text.rstrip().endswith(self.stop_texts):
            text = min((text.rstrip().removesuffix(stop) for stop in self.stop_texts), key=len)
        return replace(message, content=text) if text else message

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        """The one that ends a plain answer comes first."""
        own = self.tokenizer.eos_token_id if self._ending.token is None else self._ending.token
        return tuple(self.tokenizer.convert_ids_to_tokens([own, *sorted(self.stops - {own})]))

    def _refuse_what_it_lacks(self, conversation: Conversation) -> None:
        if lacking := sorted(filter(self.lacks, conversation.features)):
            raise Refused(f"it has {listing(lacking)}, for which this model's chat template has no place")

    def _turns(self, conversation: Conversation) -> Iterator[Turn]:
        messages = conversation.messages
        thinks = {"enable_thinking": True} if any(map(_reasoning_of, messages)) else {}
        conversation = replace(conversation, options=thinks | conversation.options)
        for number, message in enumerate(messages):
            if number and message.is_learnt:
                prompt, answer = self._split(replace(conversation, messages=messages[:number]), message)
                yield Turn(number, prompt, self._closed(answer))

    def _split(self, before: Conversation, message: Message) -> tuple[str, str]:
        prompt, whole = self._render(before, prompt=True), self._render(_with(before, message))
        if whole.startswith(prompt):
            opening, answer = "", whole[len(prompt) :]
        else:
            opening, answer = self._parting(before, message, prompt, whole)
        if _THOUGHT in opening and _THOUGHT in answer:  # the prompt has thinking turned off, and the turn thinks
            return prompt.removesuffix(opening), answer
        if prompt.rstrip().endswith(_THINK) and _THOUGHT not in answer:  # the template drops thoughts even here
            thoughts = _reasoning_of(message)
            answer = (f"{thoughts}\n" if thoughts else "") + f"{_THOUGHT}\n\n{answer}"
        return prompt, answer

    def _parting(self, before: Conversation, message: Message, prompt: str, whole: str) -> tuple[str, str]:
        """What each text has past the last that they share. They may also differ further back, which is passed over."""
        *earlier, last = before.messages
        marked = replace(before, messages=[*earlier, replace(last, content=last.content.rstrip() + MARK)])
        texts = [self._render(marked, prompt=True), self._render(_with(marked, message))]
        ends = [text.partition(MARK)[2] for text in texts] if all(MARK in text for text in texts) else [prompt, whole]
        shared = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", _common_start(*ends))  # not half a tag
        return ends[0][len(shared) :], ends[1][len(shared) :]

    def _closed(self, answer: str) -> str:
        """Without what the template writes after the turn's end token; with an end token where it writes none."""
        answer = answer.removesuffix(self._ending.trailer)
        return answer.rstrip() if answer.rstrip().endswith(self.stop_texts) else answer + self.tokenizer.eos_token

    @cached_property
    def stops(self) -> frozenset[int]:
        """Every token that ends a turn. Some templates have another for a turn that calls a tool."""
        found = {self.tokenizer.eos_token_id, *self.configured_stops}
        if self._ending.token is not None:
            found.add(self._ending.token)
            calling = self._after_the_mark(Message("assistant", "", calls=[Call("f", {"x": MARK})]), tools=[TOOL])
            calling = calling.removesuffix(self._ending.trailer).rstrip()
            found |= {token for token, end in self._added_tokens(calling) if end == len(calling)}
        return frozenset(token for token in found if token is not None and token < len(self.tokenizer))

    @cached_property
    def _ending(self) -> "_Ending":
        answer = Message("assistant", MARK)
        closing = self._after_the_mark(answer)
        lasting = _common_start(closing, self._after_the_mark(answer, QUESTION))
        candidates = self._added_tokens(lasting) or self._added_tokens(closing)
        known = [pair for pair in candidates if pair[0] in (self.tokenizer.eos_token_id, *self.configured_stops)]
        if not candidates:
            return _Ending(None, closing)
        token, end = (known or candidates)[0]
        return _Ending(token, closing[end:])

    def _after_the_mark(self, *messages: Message, tools: Any = ()) -> str:
        try:
            return self._render(Conversation([QUESTION, *messages], list(tools))).partition(MARK)[2]
        except Refused:
            return ""

    def _added_tokens(self, text: str) -> list[tuple[int, int]]:
        """Each with where it ends in the text."""
        added, found, end = self.tokenizer.added_tokens_decoder, [], 0
        for token in self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]:
            if token in added and (spelling := str(added[token])).strip() and spelling in text[end:]:
                found.append((token, end := text.index(spelling, end) + len(spelling)))
        return found

    @cached_property
    def _lacking(self) -> dict[str, bool]:
        return {}

    def lacks(self, feature: str) -> bool:
        if feature not in self._lacking:
            self._lacking[feature] = not any(map(self._shows_the_mark, _TRIALS[feature]))
        return self._lacking[feature]

    def _shows_the_mark(self, trial: Conversation) -> bool:
        try:
            return any(MARK in turn.prompt + turn.answer for turn in self._turns(trial))
        except Refused:
            return False

    def require_a_turn(self, model: str) -> None:
        if not self._after_the_mark(Message("assistant", MARK + ".")):
            raise InputError(
                f"the chat template of {model} does not write a user's and an assistant's turn of plain text. "
                "Mend its chat_template.jinja, or choose another model"
            )


class _Ending(NamedTuple):
    token: int | None
    trailer: str
    """What follows that token, or the turn's text if there is none."""


def make_room(template: ChatTemplate, features: set[str]) -> tuple[ChatTemplate, list[str]]:
    """Add to the tokenizer's template what it lacks of these, and say what that was."""
    tokenizer, added = template.tokenizer, []
    if features & {"tools", "tool calls", "tool results"}:  # a model that has learnt one will meet the others
        features = features | {"tools", "tool calls", "tool results"}
        features |= {"system messages"} if template.lacks("tools") else set()
    for feature, addition in ADDITIONS.items():
        if feature in features and template.lacks(feature):
            own = tokenizer.chat_template
            named = isinstance(own, dict)
            tokenizer.chat_template = {name: addition + text for name, text in own.items()} if named else addition + own
            template = replace(template)
            added.append(feature)
    return template, added


def _common_start(first: str, second: str) -> str:
    return first[: shared_length(first, second)]


def _with(conversation: Conversation, message: Message) -> Conversation:
    return replace(conversation, messages=[*conversation.messages, message])


def _reasoning_of(message: Message) -> str:
    thoughts, closed, _ = message.content.partition(_THOUGHT) if message.role == "assistant" else ("", "", "")
    return message.reasoning or (thoughts.replace(_THINK, "", 1).strip() if closed else "")
