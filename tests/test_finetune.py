import json
import shutil
from collections import Counter
from importlib import metadata

import numpy as np
import pytest
import samples
import torch
from harness import TRAIN, assert_follows, cli, curve, launcher, run, weights
from safetensors.torch import load_file

import trainer
from trainer import InputError
from trainer.data.records import Tally
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.chat import PLAIN_TEMPLATE, ChatEncoder, Layout, marked_text, token_ids
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.sources.rows import WHERE

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]
ONE_TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦Hi<|im_end|>⟧"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    samples.sums_file(folder / "sums.jsonl")
    for kind in ("Llama", "GPT2", "Bloom"):
        samples.tiny_language_model(folder / kind, kind, None if kind == "GPT2" else samples.CHATML)
    return folder


def words(home, out, *flags, model="Llama"):
    common = ["--steps", 3, "--batch-size", 4, "--micro-batch-size", 2, "--lr", 1e-2, "--log-every", 1]
    return ["finetune", "--model", home / model, "--data", home / "sums.jsonl", "--out", out, *common, *flags]


def marked(row, template=samples.CHATML, context=200, counts=None, **columns):
    tokenizer, row = samples.tiny_tokenizer(template), row | {WHERE: "a.jsonl, line 1"}
    encoder = ChatEncoder(tokenizer, Layout.of(row, FinetuneConfig(**columns)), context)
    return [
        marked_text(example, tokenizer)
        for example in encoder([row], Tally(False, counts=Counter() if counts is None else counts))
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS},
        {"messages": json.dumps(TURNS)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hi"}]},
        {"prompt": "Hi", "completion": "Hi"},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"Question": "Hi", "Answer": "Hi", "id": 4},
        {"instruction": "Hi", "input": "", "output": "Hi"},
    ],
)
def test_the_usual_layouts_are_one_conversation(row):
    assert marked(row) == [ONE_TURN]


def test_other_layouts():
    assert marked({"text": "Hi"}) == ["H⟦i<|im_end|>⟧"]
    assert "user\nAdd\n\n1 2<" in marked({"instruction": "Add", "input": "1 2", "output": 3})[0]
    assert marked({"q": "Hi", "a": "Hi"}, prompt_column="q", response_column="a") == [ONE_TURN]
    with pytest.raises(InputError, match="Its columns are: q, a"):
        marked({"q": "Hi", "a": "Hi"})
    with pytest.raises(InputError, match="line 1: the role 'narrator'"):
        marked({"messages": [{"role": "narrator", "content": "Hi"}]})


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (samples.CHATML, f"{ONE_TURN}\n{ONE_TURN}"),
        (PLAIN_TEMPLATE, "User:\nHi\n\nAssistant:\n⟦Hi<|im_end|>⟧\n\nUser:\nHi\n\nAssistant:\n⟦Hi<|im_end|>⟧"),
        (
            "{% for m in messages %}[{{ m.role[0] }}] {{ m.content }} {% endfor %}",
            "[u] Hi [a] ⟦Hi⟧ [u] Hi [a] ⟦Hi<|im_end|>⟧",
        ),
        ("{% for m in messages %}{{ m.content | upper }} <|im_end|>{% endfor %}".replace(" | upper", " | trim"), None),
    ],
)
def test_only_the_assistants_turns_and_their_ends_are_learnt(template, expected):
    expected = expected or "Hi <|im_end|>⟦Hi <|im_end|>⟧" * 2
    assert marked({"messages": TURNS * 2}, template) == [expected]


def test_rows_past_the_limit_are_cut_or_dropped_and_counted(home, tmp_path, capsys):
    counts = Counter()
    assert marked({"prompt": "x" * 40, "completion": "y"}, context=16, counts=counts) == []
    assert marked({"prompt": "x", "completion": "y" * 40}, context=24, counts=counts)[0].endswith("⟦yyyy⟧")
    assert counts == {"dropped_rows": 1, "truncated_rows": 1}
    for flags in ([], ["--streaming"]):
        cli("train", *words(home, tmp_path / "none", "--context", 16, *flags), code=2)
        assert "dropped rows" in capsys.readouterr().err
    cli("train", *words(home, tmp_path / "some", "--context", 29))
    printed = capsys.readouterr().out
    assert "30 dropped rows" in printed and "⟦0⟧" in printed and curve(tmp_path / "some", "data/dropped_rows")[-1] == 30


@pytest.mark.parametrize(("model", "packed"), [("Llama", True), ("GPT2", True), ("Bloom", False)])
def test_the_gradient_is_that_of_the_plain_way(model, packed, home):
    from transformers import AutoModelForCausalLM

    task = finetune.build(FinetuneConfig(model=str(home / model), data=str(home / "sums.jsonl"), method="full"))
    plain, examples = AutoModelForCausalLM.from_pretrained(home / model), [task.train_data.row(n) for n in (0, 13, 7)]
    batch = task.collate(examples)
    task.loss(task.model.eval(), batch)["loss"].backward()
    for example in examples:
        labels = torch.tensor(np.where(example < 0, -100, example).astype(np.int64))[None]
        (plain(torch.tensor(token_ids(example))[None], labels=labels).loss * (example >= 0).sum()).backward()
    for ours, theirs in zip(task.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)
    assert task.count(batch) == sum((example >= 0).sum() for example in examples)
    # In early releases of transformers 5, GPT-2 fails the trial of packing, and gets padded batches.
    assert task.loss.packed == packed or (model == "GPT2" and metadata.version("transformers").startswith("5.0."))
    assert not task.loss.packed or batch["inputs"].numel() == sum(len(example) - 1 for example in examples)


def test_an_overfitted_model_answers_and_stops(home, tmp_path):
    data = samples.jsonl_file(
        tmp_path / "a.jsonl", [{"prompt": "a", "completion": "yes"}, {"prompt": "b", "completion": "no way"}] * 5
    )
    cli("train", *words(home, tmp_path / "run", "--data", data, "--method", "full", "--steps", 80, "--lr", 5e-3))
    assert [row["output"] for row in trainer.load(tmp_path / "run").predict("a", "b", temperature=0)] == [
        "yes",
        "no way",
    ]


def stock_logits(folder, tokens):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    return loader.from_pretrained(folder).eval()(input_ids=tokens).logits


@pytest.mark.parametrize("model", ["Llama", "GPT2"])
def test_the_adapter_is_all_that_is_saved_and_stock_libraries_load_it(model, home, tmp_path):
    cli("train", *words(home, tmp_path / "run", model=model))
    checkpoint, tokens = tmp_path / "run" / "checkpoints" / "step-00000003", torch.arange(20)[None]
    assert all(
        "lora_" in name for name in load_file(checkpoint / "rank-00000.safetensors") if name.startswith("model/")
    )
    named = json.loads((checkpoint / "state.json").read_text())["settings"]
    assert named["model"] == str(home / model) and named["revision"]
    expected = trainer.load(tmp_path / "run", "last").model(input_ids=tokens).logits
    assert not torch.allclose(expected, stock_logits(home / model, tokens), atol=1e-2)
    cli("export", tmp_path / "run", tmp_path / "merged", "--merge")
    for folder in (tmp_path / "run" / "model", tmp_path / "merged"):
        torch.testing.assert_close(stock_logits(folder, tokens), expected, rtol=1e-4, atol=1e-4)
    answers = [
        trainer.load(tmp_path / name).predict("1 plus 1?", temperature=0, max_tokens=5) for name in ("run", "merged")
    ]
    assert answers[0] == answers[1]


def test_another_base_model_is_refused(home, tmp_path, capsys):
    shutil.copytree(home, tmp_path / "home")
    cli("train", *words(tmp_path / "home", tmp_path / "run"))
    (path := tmp_path / "home" / "Llama" / "model.safetensors").write_bytes(path.read_bytes()[:-4] + bytes(4))
    cli("train", *words(tmp_path / "home", tmp_path / "run", "--steps", 5, "--allow-change"), code=2)
    cli("predict", tmp_path / "run", "Hi", code=2)
    assert capsys.readouterr().err.count("Put that one back") == 2


def test_pickled_weights_and_remote_code_are_refused(home, tmp_path, capsys):
    folder = shutil.copytree(home, tmp_path / "home") / "Llama"
    torch.save(load_file(folder / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    shutil.move(tmp_path / "pytorch_model.bin", folder)
    cli("train", *words(folder.parent, tmp_path / "run"), code=2)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    cli("train", *words(folder.parent, tmp_path / "run"), code=2)
    assert capsys.readouterr().err.count("cannot load") == 2 and not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "flags"),
    [
        ("ddp", []),
        ("fsdp", ["--activation-checkpointing"]),
        ("deepspeed_zero3", []),
        ("deepspeed_zero3", ["--method", "full", "--lr", 1e-3]),
        ("cpu", ["--compile"]),
        ("fsdp", ["--compile"]),
    ],
    ids=str,
)
def test_any_launch_gives_the_same_adapter(strategy, flags, home, tmp_path):
    cli("train", *words(home, tmp_path / "reference", *(flag for flag in flags if flag != "--compile")))
    run(
        *launcher(strategy, *["--dynamo_backend", "aot_eager"] * ("--compile" in flags)),
        TRAIN,
        *words(home, tmp_path / "run", *flags),
    )
    assert all(value.abs().sum() > 0 for value in weights(tmp_path / "run").values())
    assert_follows(tmp_path / "run", tmp_path / "reference")
    logits = [stock_logits(tmp_path / name / "model", torch.arange(20)[None]) for name in ("run", "reference")]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-3)


def test_system_and_context_columns_are_not_lost():
    assert marked({"system": "Be kind", "messages": TURNS}) == [f"<|im_start|>system\nBe kind<|im_end|>\n{ONE_TURN}"]
    assert "user\nWho?\n\nAnn ran.<" in marked({"context": "Ann ran.", "question": "Who?", "answer": "Ann"})[0]


def test_a_text_file_is_cut_into_full_sequences_with_no_end_token_inside(home, tmp_path):
    path = str(samples.text_file(tmp_path / "a.txt", 100))
    task = finetune.build(FinetuneConfig(model=str(home / "Llama"), data=path, val_data=path, context=500))
    examples = [task.train_data.row(n) for n in range(len(task.train_data))]
    assert {len(example) for example in examples[:-1]} == {500}
    assert "".join(task.show(example[1:])[1:-1] for example in examples) == (tmp_path / "a.txt").read_text()[1:]
