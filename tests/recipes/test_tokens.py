"""The ids that are trained on are those that the tokenizer and the template give at inference."""

import itertools
import random

import numpy as np
import pytest
import samples
import transformers
from conversations import turns
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from trainer.data.records import Tally
from trainer.recipes.finetune.chat.layout import Layout
from trainer.recipes.finetune.chat.template import ChatTemplate
from trainer.recipes.finetune.classify.data import TextEncoder
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.examples import ChatEncoder, PairEncoder
from trainer.recipes.lm.data import Documents, Encoder
from trainer.recipes.lm.tokenizers import Pretrained
from trainer.sources import tokens
from trainer.sources.options import DataConfig
from trainer.sources.rows import WHERE
from trainer.sources.splits import open_sources

TURNS = "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
TURNS += "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
TEXT = "".join(
    line + random.Random(n).choice(["\n", "\n\n", "\n  ", " é😀 "]) for n, line in enumerate(samples.sentences(400))
)


def tokenizer_like(kind):
    """Llama 3's adds a BOS, Qwen's has none, and Llama 2's also begins every text with a space."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if kind == "llama2":
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    special = ["<bos>", "<eot>", "<go>", "<end>"]
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    inner.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=330, special_tokens=special, initial_alphabet=alphabet)
    )
    if has_bos := kind != "qwen":
        single = "<bos> $A <eot>" if kind == "adds both" else "<bos> $A"
        inner.post_processor = processors.TemplateProcessing(single, special_tokens=[("<bos>", 0), ("<eot>", 1)])
    options = {"bos_token": "<bos>" if has_bos else None, "chat_template": "{{ bos_token }}" * has_bos + TURNS}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eot>", **options)


@pytest.fixture(scope="module", params=["llama3", "qwen", "llama2", "adds both"])
def tokenizer(request):
    return tokenizer_like(request.param)


def encoded(tokenizer, rows, context=64, objective="sft", tally=None):
    rows = [{WHERE: "a row"} | row for row in rows]
    layout = Layout.of(rows[0], FinetuneConfig(objective=objective))
    kind = PairEncoder if objective == "dpo" else ChatEncoder
    return kind(ChatTemplate(tokenizer), layout, context)(rows, tally or Tally(False))


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def test_every_layout_of_one_exchange_gives_the_templates_ids(tokenizer):
    messages = turns("the loop", "in order")
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    prompt = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    layouts = [
        {"messages": messages},
        {"messages": turns((tokenizer.bos_token or "") + "the loop", "in order<end>\n")},
        {"prompt": "the loop", "completion": "in order"},
        {"prompt": "the loop", "completion": "in order<eot>"},
        {"prompt": messages[:1], "completion": messages[1:]},
        {"prompt": prompt, "completion": "in order"},
        {"prompt": prompt.removeprefix("<bos>").rstrip(), "completion": "in order<end>\n"},
    ]
    expected, asked = ids(tokenizer, whole.rstrip()), len(ids(tokenizer, prompt))
    for row in layouts:
        (example,) = encoded(tokenizer, [row])
        assert example.tokens.tolist() == expected and example.learnt.tolist().index(True) in (asked, asked - 1), row
    for text in (whole, whole.rstrip()):
        assert encoded(tokenizer, [{"text": text}])[0].tokens.tolist() == expected
    for row in ({"prompt": "the loop"}, {"prompt": prompt}):
        (pair,) = encoded(tokenizer, [row | {"chosen": "in order<end>", "rejected": "no"}], objective="dpo")
        assert pair.chosen.tokens.tolist() == expected


@pytest.mark.parametrize("text", ["{}the loop", "the loop<eot>", "{}the loop<eot>\n"])
def test_plain_text_has_one_start_and_one_end(text, tokenizer):
    (example,) = encoded(tokenizer, [{"text": (text := text.format(tokenizer.bos_token or ""))}])
    assert [example.tokens.tolist().count(token) for token in (0, 1)] == [bool(tokenizer.bos_token), 1]
    assert example.tokens[-1] == 1 and (example.tokens[0] == 0 or not tokenizer.bos_token)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(tokens, "_WINDOW", 700)
    monkeypatch.setattr(tokens, "_REACH", 64)


def rows_of(folder):
    return list(open_sources(DataConfig(data=str(folder)), "text")[0].rows())


def test_text_files_give_the_ids_of_their_whole_texts(tokenizer, small_windows, tmp_path):
    for name, text in (("a.txt", TEXT), ("b.txt", "<bos>" * bool(tokenizer.bos_token) + TEXT[:900])):
        (tmp_path / name).write_text(text)
    start, examples = [0] * bool(tokenizer.bos_token), encoded(tokenizer, rows_of(tmp_path))
    assert all(example.tokens[: len(start)].tolist() == start and len(example.tokens) <= 64 for example in examples)
    joined = examples[0].tokens.tolist() + [t for example in examples[1:] for t in example.tokens[len(start) + 1 :]]
    second = ids(tokenizer, (tmp_path / "b.txt").read_text())
    assert joined == [*start, *ids(tokenizer, TEXT), 1, *second]

    tokenizer.save_pretrained(tmp_path / "tokenizer")
    encoder = Encoder(Documents("text"), Pretrained(tmp_path / "tokenizer"), 64, lines=False)
    found = np.concatenate(list(encoder.tokens(rows_of(tmp_path / "a.txt"), Tally(False))))
    assert found.tolist() == [1, *ids(tokenizer, TEXT)]


@given(cuts=st.lists(st.integers(1, len(TEXT) - 1), max_size=12, unique=True))
def test_however_a_text_comes_in_pieces_its_ids_are_the_same(cuts, tokenizer, small_windows):
    bounds = [0, *sorted(cuts), len(TEXT)]
    pieces = [(TEXT[start:stop], start > 0) for start, stop in itertools.pairwise(bounds)]
    found = list(tokens.ids_in_pieces(tokenizer, [*pieces, ("the end", False)]))
    assert np.concatenate([own for own, _ in found[:-1]]).tolist() == ids(tokenizer, TEXT)
    assert [continues for _, continues in found] == [False, *[True] * (len(found) - 2), False]


def test_of_a_long_row_only_what_can_be_kept_is_tokenised(tokenizer, monkeypatch):
    long, lengths, usual = TEXT * 100, [], type(tokenizer).__call__
    expected = ids(tokenizer, tokenizer.apply_chat_template(turns("a", TEXT), tokenize=False))[:64]
    monkeypatch.setattr(type(tokenizer), "__call__", lambda s, t, **o: (lengths.append(len(t)), usual(s, t, **o))[1])
    (example,) = encoded(tokenizer, [{"prompt": "a", "completion": long}], tally=(tally := Tally(False)))
    assert example.tokens.tolist() == expected and tally.counts == {"truncated_rows": 1}
    assert len(encoded(tokenizer, [{"text": long}])[0].tokens) == 64
    assert TextEncoder(tokenizer, 64, 1000).encode([long], "a row")["is_cut"]
    assert max(lengths) < 10_000


def test_a_pair_that_differs_only_beyond_the_context_is_dropped_and_counted(tokenizer):
    rows = [{"prompt": "a", "chosen": start + "yes", "rejected": start + "no"} for start in ("", TEXT[:400])]
    assert len(encoded(tokenizer, rows, objective="dpo", tally=(tally := Tally(False)))) == 1
    assert tally.counts == {"rows_with_equal_answers_within_the_context": 1}
