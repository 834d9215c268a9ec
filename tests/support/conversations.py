"""Conversations, and what a template makes of them."""

from collections import Counter

import samples

from trainer.data.records import Tally
from trainer.recipes.finetune.chat.layout import Layout
from trainer.recipes.finetune.chat.template import ChatTemplate, make_room
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.examples import ChatEncoder, PairEncoder, marked_text
from trainer.sources.rows import WHERE


def turns(*texts, **last):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


SKY = {"name": "sky", "parameters": {"type": "object"}}
CALL = {"name": "sky", "arguments": {"at": "Oslo"}}
CALL_AS_TEXT = {"name": "sky", "arguments": '{"at": "Oslo"}'}
ASKED, TOLD = turns("Sky?", "Grey.")
OPENAI = {
    "tools": [{"type": "function", "function": SKY}],
    "messages": [
        ASKED,
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": CALL_AS_TEXT}]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"sky": "grey"}'},
        TOLD,
    ],
}


def tokenizer_with(template):
    tokenizer = samples.tiny_tokenizer(template)
    tokenizer.add_tokens(["<head>", "</head>", "<eot>", "<eom>"], special_tokens=True)
    return tokenizer


def marked(row, template=samples.CHATML, context=2000, counts=None, tokenizer=None, layout=None, **settings):
    tokenizer, row = tokenizer or tokenizer_with(template), row | {WHERE: "a.jsonl, line 1"}
    layout, chat = layout or Layout.of(row, FinetuneConfig(**settings)), ChatTemplate(tokenizer)
    if not layout.is_plain:
        fields = layout.fields(row)
        chat, _ = make_room(
            chat, (layout.preference(fields)[0] if layout.rejected else layout.conversation(fields)).features
        )
    encoder = (PairEncoder if layout.rejected else ChatEncoder)(chat, layout, context)
    examples = encoder([row], Tally(False, counts=Counter() if counts is None else counts))
    return [marked_text(example, tokenizer) for example in examples]


# Thoughts, empty if need be, stay only after the last question.
QWEN = (
    "{% set last = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set last.at = loop.index %}"
    "{% endif %}{% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.index > last.at %}<think>"
    "{{ m.reasoning_content or parts[:-1] | join | replace('<think>', '') }}</think>{% endif %}{{ parts[-1] }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
