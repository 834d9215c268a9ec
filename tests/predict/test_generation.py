"""Batched generation with a key-value cache, and exact match."""

import json

import pytest
import samples
import torch
from harness import cli
from hypothesis import given
from hypothesis import strategies as st

import trainer
from trainer.causal.generation import CachedLogits
from trainer.predict.sampling import Answer, Sampling, generate
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.predictor import LMPredictor
from trainer.recipes.lm.tokenizers import Characters

PROMPTS = st.lists(
    st.tuples(st.lists(st.integers(0, 7), min_size=1, max_size=14), st.integers(1, 9)), min_size=1, max_size=4
)


def assert_as_one_by_one(next_logits, plain, prompts):
    def compared(sequences):
        logits = next_logits(sequences)
        torch.testing.assert_close(logits, torch.stack([plain(s) for s in sequences.values()]), rtol=0, atol=1e-4)
        return logits

    answers = [Answer(prompt, [], room) for prompt, room in prompts]
    assert len(list(generate(compared, answers, [], Sampling()))) == max(room for _, room in prompts)


@pytest.mark.parametrize("arch", ["gpt", "lstm"])
@given(PROMPTS)
def test_our_models_give_the_logits_of_a_whole_pass(arch, prompts):
    torch.manual_seed(0)
    predictor = LMPredictor(LMConfig(arch=arch, layers=2, heads=2, width=16, context=12), Characters("abcdefgh"))
    for parameter in predictor.model.eval().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    next_logits = predictor.next_logits(predictor.model, predictor.device)
    assert_as_one_by_one(next_logits, lambda tokens: predictor.model(torch.tensor([tokens[-12:]]))[0, -1], prompts)


@pytest.fixture(scope="module", params=["Llama", "GPT2", "Bloom"])
def pretrained(request, tmp_path_factory):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        samples.tiny_language_model(tmp_path_factory.mktemp("model"), request.param)
    )


@pytest.mark.slow
@given(PROMPTS)
def test_pretrained_models_give_the_logits_of_a_whole_pass(pretrained, prompts):
    next_logits = CachedLogits(pretrained, pretrained, torch.device("cpu"))
    assert_as_one_by_one(next_logits, lambda tokens: pretrained(torch.tensor([tokens])).logits[0, -1], prompts)


def test_each_token_passes_through_the_model_once(pretrained):
    ours = LMPredictor(LMConfig(), Characters("abc"))
    cached = CachedLogits(pretrained, pretrained, ours.device), ours.next_logits(ours.model, ours.device)
    for next_logits, embedding in zip(cached, (pretrained.get_input_embeddings(), ours.model.embedding), strict=True):
        fed = []
        with embedding.register_forward_pre_hook(lambda _, inputs, fed=fed: fed.append(inputs[0].numel())):
            list(generate(next_logits, [Answer([1, 2, 1], [], 5), Answer([2, 2, 1], [], 2)], [], Sampling()))
        assert sum(fed) == (3 + 4) + (3 + 1)


def test_top_p_keeps_the_likeliest_tokens():
    logits, answer = torch.tensor([[0.5, 0.3, 0.2]]).log(), Answer([0], [], 100)
    list(generate(lambda _: logits, [answer], [], Sampling(temperature=1, top_p=0.7)))
    assert set(answer.tokens) == {0, 1}


def evaluated(capsys, *words):
    capsys.readouterr()
    cli("evaluate", *words, "--json")
    return json.loads(capsys.readouterr().out)


def test_exact_match_compares_what_the_pattern_finds(tmp_path, capsys):
    def rows(*answers):
        return [{"question": question, "answer": answer} for question, answer in zip("abc", answers, strict=False)]

    model = samples.tiny_language_model(tmp_path / "llama")
    data = samples.jsonl_file(tmp_path / "a.jsonl", rows("so\n#### 1000", "#### 7", "none") * 4)
    flags = ["--method", "full", "--steps", 100, "--lr", 5e-3, "--out", tmp_path / "run"]
    cli("train", "finetune", "--model", model, "--data", data, *flags)
    assert evaluated(capsys, tmp_path / "run", "--exact-match")["exact_match"] == 1
    other = samples.jsonl_file(tmp_path / "b.jsonl", rows("#### 2\nno, #### 1,000", "#### 8", "#### 3"))
    words = [tmp_path / "run", "--data", other, "--answer-pattern", "#### (.+)"]
    scores = evaluated(capsys, *words)
    assert (scores["exact_match"], scores["unanswered"], scores["questions"]) == (1 / 3, 1 / 3, 3)
    assert evaluated(capsys, *words, "--batch-size", 1) == scores
    assert evaluated(capsys, *words, "--max-tokens", 2, "--val-rows", 2)["cut_at_max_tokens"] == 1
    for pattern, cause in (("= (.+)", "finds nothing"), ("(", "not a regular expression")):
        cli("evaluate", *words[:-1], pattern, code=2)
        assert cause in capsys.readouterr().err


def test_exact_match_of_a_model_from_scratch(tmp_path):
    (data := tmp_path / "a.txt").write_text("1+1=2\n1+2=3\n2+2=4\n" * 8)
    cli(
        "train",
        "lm",
        "--data",
        data,
        "--lines",
        "--layers",
        1,
        "--width",
        32,
        "--steps",
        120,
        "--out",
        tmp_path / "run",
    )
    trained = trainer.load(tmp_path / "run")
    assert trained.evaluate(answer_pattern="=(.*)")["exact_match"] == 1
    data.write_text("1+1=2\n1+2=4\n")
    assert trained.evaluate(data, answer_pattern="=(.*)")["exact_match"] == 0.5
    rows = samples.jsonl_file(tmp_path / "b.jsonl", [{"prompt": "2+2=", "completion": "4"}])
    assert trained.evaluate(rows, exact_match=True)["exact_match"] == 1
