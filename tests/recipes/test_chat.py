"""Rows in the forms that tools write, through templates with the traits of each family."""

import json
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import samples
from conversations import ASKED, CALL, CALL_AS_TEXT, OPENAI, QWEN, SKY, TOLD, marked, tokenizer_with, turns
from hypothesis import given
from hypothesis import strategies as st

from trainer import InputError
from trainer.recipes.finetune.chat.additions import PLAIN_TEMPLATE
from trainer.recipes.finetune.chat.layout import Layout
from trainer.recipes.finetune.chat.template import ChatTemplate
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.sources.splits import open_splits

# Headers, the date, another end token after a call, and no text beside one.
LLAMA = (
    "<head>system</head>{{ strftime_now('%Y') }}{% if tools %}{{ tools | tojson }}{% endif %}<eot>"
    "{% for m in messages %}<head>{{ 'ipython' if m.role == 'tool' else m.role }}</head>{% if m.tool_calls %}"
    "{{ m.tool_calls[0].function | tojson }}<eom>{% else %}{{ m.content | trim }}<eot>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<head>assistant</head>{% endif %}"
)
# The system message goes into the last message if that is a question, and ids must have nine letters.
MISTRAL = (
    "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('a bad id') }}{% endif %}"
    "[CALLS]{{ m.tool_calls[0].function | tojson }}<eot>{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% elif m.role == 'assistant' %} {{ m.content }}<eot>{% endif %}{% endfor %}"
)
# Two roles in turn, and nothing else.
GEMMA = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('turns') }}"
    "{% endif %}<head>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<head>model\n{% endif %}"
)
# The prompt opens the thoughts, and no rendered turn has any.
DEEPSEEK = (
    "{% for m in messages %}<head>{{ m.role }}{{ m.content.split('</think>')[-1] }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}<head>assistant<think>\n{% endif %}"
)
NO_END = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
FAMILIES = {"chatml": samples.CHATML, "llama": LLAMA, "qwen": QWEN, "mistral": MISTRAL, "gemma": GEMMA}


TURNS = turns("Hi", "Hi")
ONE_TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦Hi<|im_end|>⟧"


def shared(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def learnt(*arguments, **options):
    return re.findall("⟦(.*?)⟧", "".join(marked(*arguments, **options)), re.DOTALL)


def unused(row, *arguments):
    marked(row, *arguments, counts=(counts := Counter()))
    return sorted(name.removeprefix("unused/") for name in counts if name.startswith("unused/"))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"messages": json.dumps(TURNS)},
        {"conversations": shared(("human", "Hi"), ("gpt", "Hi"))},
        {"messages": repr(TURNS)},
        {"prompt": repr(TURNS[:1]), "completion": repr(TURNS[1:])},
        {"prompt": "Hi", "completion": "Hi"},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"Question": "Hi", "Answer": "Hi"},
        {"instruction": "Hi", "input": "", "output": "Hi", "history": [], "system": None},
        {"messages": turns([{"type": "input_text", "text": "H"}, "i"], [{"type": "output_text", "text": "Hi"}])},
        {"messages": turns("Hi", None, refusal="Hi", tool_calls=None, annotations=[])},
        {"messages": turns("Hi", "Hi", weight=1), "label": True, "tools": ""},
        {"conversations": [{"from": "human", "value": "Hi", "weight": 0.0}, {"from": "gpt", "value": "Hi"}]},
    ],
)
def test_the_usual_layouts_are_one_conversation(row):
    assert marked(row) == [ONE_TURN] and unused(row) == []


def test_other_layouts():
    assert marked({"text": "Hi"}) == ["H⟦i<|im_end|>⟧"]
    assert "user\nAdd\n\n1 2<" in marked({"instruction": "Add", "input": "1 2", "output": 3})[0]
    assert "user\nWho?\n\nAnn ran.<" in marked({"context": "Ann ran.", "question": "Who?", "answer": "Ann"})[0]
    assert marked({"q": "Hi", "a": "Hi"}, prompt_column="q", response_column="a") == [ONE_TURN]
    for row in ({"system": "Be", "messages": TURNS}, {"messages": [{"role": "developer", "content": "Be"}, *TURNS]}):
        assert marked(row) == [f"<|im_start|>system\nBe<|im_end|>\n{ONE_TURN}"]
    for history in ([["Hi", "Hi"]], '[["Hi", "Hi"]]', TURNS):
        assert marked({"instruction": "Hi", "output": "Hi", "history": history}) == [f"{ONE_TURN}\n{ONE_TURN}"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"q": "Hi", "a": "Hi"}, "Its columns are: q, a"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "--objective dpo"),
        ({"messages": [{"role": "narrator", "content": "Hi"}]}, "line 1: the role 'narrator'"),
        ({"messages": turns("a", "b", weight=0.5)}, "'weight' is 0.5"),
        ({"instruction": "a", "output": {"b": 1}}, "'output' is a dict"),
        ({"messages": turns("a", None)}, "has no content"),
        ({"messages": turns([{"type": "image_url", "image_url": {"url": "a"}}], "b")}, "'image_url'"),
        ({"messages": turns("a", "", function_call={"name": "f", "arguments": "{oops"})}, "arguments of f"),
        ({"messages": TURNS, "tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"messages": TURNS, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "'history'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(row, cause):
    with pytest.raises(InputError, match=cause):
        marked(row)


@pytest.mark.parametrize("answer", [[{"role": "engineer", "name": "Ann"}], [{"from": "Paris", "to": "Rome"}], TURNS])
def test_an_answer_that_is_json_is_learnt_as_it_is(answer):
    assert learnt({"instruction": "a", "output": json.dumps(answer)}) == [json.dumps(answer) + "<|im_end|>"]


def test_what_is_not_used_is_named():
    messages = [ASKED | {"name": "Ann", "train": True}, TOLD | {"mood": "calm"}]
    row = {"messages": messages, "id": 0, "images": ["a.png"], "label": 0, "note": ""}
    assert unused(row) == ["id", "images", "label", "messages.mood", "messages.train", "user.name"]
    assert unused({"system": "a", "messages": [{"role": "system", "content": "b"}, *TURNS]}) == ["system"]
    assert unused({"messages": turns("a", "Looking.", tool_calls=[CALL])}, LLAMA) == ["assistant.content"]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"weight": "0"}, {"train": False}, {"loss": False}])
def test_a_turn_without_weight_is_context(switch):
    (example,) = marked({"messages": turns("a", "wrong", **switch) + turns("b", "right")})
    assert "wrong" in example and re.findall("⟦(.*?)⟧", example) == ["right<|im_end|>"]


@pytest.mark.parametrize("flag", [{"label": False}, {"label": "False"}, {"kto_tag": 0}])
def test_an_answer_marked_as_bad_is_left_out_and_counted(flag):
    assert marked({"prompt": "a", "completion": "b"} | flag, counts=(counts := Counter())) == []
    assert counts == {"rows_left_out_for_a_false_label": 1}


@pytest.mark.parametrize(
    "row",
    [
        {
            "functions": [SKY],
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "function_call": CALL_AS_TEXT},
                {"role": "function", "name": "sky", "content": '{"sky": "grey"}'},
                TOLD,
            ],
        },
        {
            "tools": json.dumps([SKY]),
            "conversations": shared(
                ("human", "Sky?"),
                ("function_call", json.dumps(CALL)),
                ("observation", '{"sky": "grey"}'),
                ("gpt", "Grey."),
            ),
        },
        {
            "tools": [json.dumps(OPENAI["tools"][0])],
            "messages": [
                ASKED,
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "content": {"sky": "grey"}},
                TOLD,
            ],
        },
    ],
    ids=["older OpenAI", "ShareGPT", "transformers"],
)
def test_every_form_of_a_tool_call_is_the_same(row):
    assert marked(row, QWEN) == marked(OPENAI, QWEN) and unused(row, QWEN) == []


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("chatml", ["<tool_call>\nCALL\n</tool_call><|im_end|>", "Grey.<|im_end|>"]),
        ("llama", ["CALL<eom>", "Grey.<eot>"]),
        ("qwen", ["<think></think><call>CALL</call><|im_end|>", "<think></think>Grey.<|im_end|>"]),
        ("mistral", ["[CALLS]CALL<eot>", " Grey.<eot>"]),
        ("gemma", ["<tool_call>\nCALL\n</tool_call><eot>", "Grey.<eot>"]),
    ],
)
def test_calls_are_learnt_and_tools_and_results_are_context(family, expected):
    assert learnt(OPENAI, FAMILIES[family]) == [re.sub(r"CALL\b", json.dumps(CALL), text) for text in expected]
    (example,) = marked(OPENAI, FAMILIES[family])
    assert json.dumps(SKY) in example and '{"sky": "grey"}' in example


def test_every_token_that_ends_a_turn_is_a_stop():
    tokenizer = tokenizer_with(LLAMA)
    assert set(tokenizer.convert_ids_to_tokens(list(ChatTemplate(tokenizer).stops))) == {"<eot>", "<eom>", "<|im_end|>"}


def test_the_date_in_a_template_does_not_follow_the_clock():
    template = LLAMA.replace("%Y", "%Y-%m-%d")
    assert "2026-01-01" in marked({"messages": TURNS}, template)[0]


def test_parquets_nulls_do_not_get_into_calls(tmp_path):
    calls = [{"name": "sky", "arguments": arguments} for arguments in ({"at": "Oslo"}, {"day": 2})]
    pq.write_table(
        pa.Table.from_pylist([{"messages": turns("a", "", tool_calls=[c])} for c in calls]), tmp_path / "a.parquet"
    )
    (source,) = open_splits(config := FinetuneConfig(data=str(tmp_path / "a.parquet")), "json").all
    assert learnt(source.first_row, LLAMA, layout=Layout.of_source(source, config)) == [json.dumps(CALL) + "<eom>"]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>Hm.</think>Blue."},
        {"content": "Blue.", "reasoning_content": "Hm."},
        {"content": "Blue.", "reasoning": "Hm.", "thinking": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Blue."}]},
    ],
)
def test_reasoning_is_learnt_from_its_opener(answer):
    row = {"messages": turns("Sky?", "", **answer)}
    assert learnt(row, QWEN) == ["<think>Hm.</think>Blue.<|im_end|>"]
    assert marked(row, DEEPSEEK) == ["<head>userSky?<eot><head>assistant<think>\n⟦Hm.\n</think>\n\nBlue.<eot>⟧"]
    assert "".join(learnt(row)[0].split()) == "<think>Hm.</think>Blue.<|im_end|>"


def test_what_the_prompt_already_has_is_not_learnt():
    assert learnt({"messages": TURNS, "chat_template_kwargs": {"enable_thinking": False}}, QWEN) == ["Hi<|im_end|>"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each():
    messages = [{"role": "system", "content": "Be"}, *turns("a", "b", "c", "d")]
    assert marked({"messages": messages}, MISTRAL) == [
        "[INST] Be a[/INST]⟦ b<eot>⟧",
        "[INST] a[/INST] b<eot>[INST] Be c[/INST]⟦ d<eot>⟧",
    ]
    assert learnt({"messages": turns("a", "<think>1</think>b", "c", "d")}, QWEN) == [
        "<think>1</think>b<|im_end|>",
        "<think></think>d<|im_end|>",
    ]
    assert learnt({"messages": turns("a", "b", "c", "d")}, NO_END) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("template", [*FAMILIES.values(), PLAIN_TEMPLATE], ids=[*FAMILIES, "plain"])
@given(st.lists(st.tuples(st.text("ab é", min_size=1).map("<{}>".format), st.booleans()), min_size=1, max_size=4))
def test_each_learnt_turn_follows_the_very_prompt_that_inference_gives_it(template, exchanges):
    tokenizer = tokenizer_with(template.replace("strftime_now('%Y')", "1"))
    messages = [message for text, weight in exchanges for message in turns(text, text.upper(), weight=weight)]
    found = [
        (re.sub("[⟦⟧]", "", example[: turn.start()]), turn[1])
        for example in marked({"messages": messages}, tokenizer=tokenizer)
        for turn in re.finditer("⟦(.*?)⟧", example, re.DOTALL)
    ]
    weighted = [number for number, message in enumerate(messages) if message.get("weight")]
    assert len(found) == len(weighted)
    for (prompt, answer), number in zip(found, weighted, strict=True):
        assert prompt == tokenizer.apply_chat_template(messages[:number], add_generation_prompt=True, tokenize=False)
        assert re.fullmatch(
            rf"( |<think></think>)?{re.escape(messages[number]['content'])}(<eot>|<\|im_end\|>)", answer
        )


@pytest.mark.parametrize(
    "name", ["llama3_1", "llama3_2", "qwen2_5", "qwen3", "mistral_v3", "gemma", "gemma3", "gptoss", "phi3"]
)
def test_published_templates_learn_the_answers_and_nothing_of_the_questions(name):
    path = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("this release of TRL does not ship that template")
    tokenizer = samples.tiny_tokenizer(path.read_text())
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", path.read_text()))))
    tool = {
        "type": "function",
        "function": SKY | {"description": "d", "parameters": {"type": "object", "properties": {}}},
    }
    messages = [{"role": "system", "content": "Brief"}, *OPENAI["messages"], *turns("Sea?", "Wet.", reasoning="Hm")]
    call, first, second = learnt({"messages": messages, "tools": [tool]}, tokenizer=tokenizer)
    assert "Oslo" in call and "Grey." in first and "Hm" in second and "Wet." in second
    assert not re.search(r"Brief|Sky\?|Sea\?|grey", call + first + second)


def test_a_long_conversation_is_rendered_only_as_far_as_the_context(monkeypatch):
    tokenizer, calls = tokenizer_with(samples.CHATML), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k))
    marked({"messages": TURNS * 2000}, context=100, tokenizer=tokenizer, counts=(counts := Counter()))
    assert len(calls) < 50 and counts == {"truncated_rows": 1}


PAIR = "chosen: {0}⟦yes<|im_end|>⟧\nrejected: {0}⟦no<|im_end|>⟧".format(ONE_TURN.partition("⟦")[0])
YES, NO = turns("Hi", "yes"), turns("Hi", "no")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "yes", "rejected": "no"},
        {"prompt": YES[:1], "chosen": YES[1:], "rejected": NO[1:]},
        {"chosen": YES, "rejected": NO},
        {"chosen": json.dumps(YES), "rejected": json.dumps(NO)},
        {"prompt": "Hi", "chosen": YES, "rejected": NO, "messages": YES},
        {"input": {"messages": YES[:1], "tools": []}, "preferred_output": YES[1:], "non_preferred_output": NO[1:]},
        {
            "conversations": shared(("human", "Hi")),
            "chosen": shared(("gpt", "yes"))[0],
            "rejected": shared(("gpt", "no"))[0],
        },
        {"instruction": "Hi", "input": "", "output": ["yes", "no"]},
        {"messages": YES, "rejected_response": "no"},
    ],
)
def test_every_form_of_a_preference_is_the_same(row):
    assert marked(row, objective="dpo", counts=(counts := Counter())) == [PAIR] and not counts


def test_only_what_differs_in_a_preference_is_scored():
    assert learnt({"chosen": TURNS + YES, "rejected": TURNS + NO}, objective="dpo") == ["yes<|im_end|>", "no<|im_end|>"]
    assert learnt({"chosen": "It is warm", "rejected": "It is cold"}, objective="dpo") == [
        "warm<|im_end|>",
        "cold<|im_end|>",
    ]
    assert marked({"prompt": "a", "chosen": "b", "rejected": "b"}, objective="dpo") == []
