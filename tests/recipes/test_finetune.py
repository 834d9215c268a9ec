import json
import shutil
from collections import Counter
from importlib import metadata

import numpy as np
import pytest
import samples
import torch
from conversations import marked
from harness import TRAIN, assert_follows, cli, curve, launcher, run, weights
from safetensors.torch import load_file

import trainer
from trainer.formats.conversations import Release1Reader
from trainer.recipes.finetune import causal
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.config import FinetuneConfig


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
        tokens, labels = (
            torch.tensor(a).long()[None] for a in (example.tokens, np.where(example.learnt, example.tokens, -100))
        )
        (plain(tokens, labels=labels).loss * example.learnt.sum()).backward()
    for ours, theirs in zip(task.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)
    assert task.count(batch) == sum(example.learnt.sum() for example in examples)
    # In early releases of transformers 5, GPT-2 fails the trial of packing, and gets padded batches.
    assert task.loss.packed == packed or (model == "GPT2" and metadata.version("transformers").startswith("5.0."))
    assert not task.loss.packed or batch["inputs"].numel() == sum(len(example.tokens) - 1 for example in examples)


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


@pytest.mark.slow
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


def test_a_text_file_is_cut_into_full_sequences_with_no_end_token_inside(home, tmp_path):
    path = str(samples.text_file(tmp_path / "a.txt", 100))
    task = finetune.build(FinetuneConfig(model=str(home / "Llama"), data=path, val_data=path, context=500))
    examples = [task.train_data.row(n) for n in range(len(task.train_data))]
    assert {len(example.tokens) for example in examples[:-1]} == {500}
    assert (
        "".join(task.show(example).partition("⟦")[2][:-1] for example in examples)
        == (tmp_path / "a.txt").read_text()[1:]
    )


def with_more_tokens(home, folder, template=samples.CHATML, eos="<|im_end|>", tokens=()):
    """The Llama, whose embedding has no rows for them."""
    tokenizer = samples.tiny_tokenizer(template)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.eos_token = eos
    tokenizer.save_pretrained(shutil.copytree(home / "Llama", folder))
    return folder


def test_tokens_without_an_embedding_get_one_or_are_named(home, tmp_path, capsys):
    used = with_more_tokens(home, tmp_path / "used", samples.CHATML.replace("<|im_start|>", "<go>"), tokens=["<go>"])
    cli("train", *words(home, tmp_path / "lora", "--model", used), code=2)
    assert "needs the token '<go>'" in capsys.readouterr().err
    cli("train", *words(home, tmp_path / "full", "--model", used, "--method", "full"))
    assert stock_logits(tmp_path / "full" / "model", torch.tensor([[258]])).shape[-1] == 259
    unused = with_more_tokens(home, tmp_path / "unused", tokens=["<image>"])
    cli("train", *words(home, tmp_path / "fine", "--model", unused))
    cli("predict", tmp_path / "fine", "an <image>", code=2)


def test_a_stock_model_stops_at_the_end_of_its_turn_which_is_not_its_eos(home, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = with_more_tokens(home, tmp_path / "base", eos="~")
    for name in ("config.json", "generation_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"eos_token_id": 93}))
    data = samples.jsonl_file(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "yes"}] * 6)
    flags = ["--model", base, "--data", data, "--method", "full", "--steps", 40]
    cli("train", *words(home, tmp_path / "run", *flags))
    model, tokenizer = (kind.from_pretrained(tmp_path / "run/model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer("<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", return_tensors="pt")["input_ids"]
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :]) == "yes<|im_end|>"


@pytest.mark.parametrize("flags", [[], ["--streaming"]])
def test_a_run_names_the_fields_that_it_does_not_use_and_saves_a_template_for_tools(flags, home, tmp_path, capsys):
    from conversations import OPENAI
    from transformers import AutoTokenizer

    rows = [{"messages": OPENAI["messages"][:1] + OPENAI["messages"][-1:], "label": n > 1} for n in range(12)]
    data = samples.jsonl_file(tmp_path / "a.jsonl", [*rows, OPENAI | {"source_id": 4}])
    cli("train", *words(home, tmp_path / "run", "--data", data, *flags))
    said = capsys.readouterr().out
    assert "1 rows with the unused field source_id" in said and "2 rows left out for a false label" in said
    assert "no place for tools, tool calls" in said
    stock = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert '{"name": "sky", "arguments": {"at": "Oslo"}}' in stock.apply_chat_template(
        OPENAI["messages"], tokenize=False
    )


def test_the_turns_of_a_split_conversation_stay_on_one_side_of_the_hold_out(home, tmp_path):
    from conversations import QWEN

    rows = [{"instruction": "b", "output": "c", "history": [[f"row {n}", "a"]]} for n in range(20)]
    model, data = with_more_tokens(home, tmp_path / "qwen", QWEN), samples.jsonl_file(tmp_path / "a.jsonl", rows)
    task = finetune.build(FinetuneConfig(model=str(model), data=str(data)))
    train, val = (
        [task.show(d.row(n)).split("<|im_end|>")[0] for n in range(len(d))] for d in (task.train_data, task.val_data)
    )
    assert (len(train), len(val)) == (36, 4) and not set(train) & set(val)


def test_a_run_of_release_1_goes_on_reading_its_rows_as_it_did(home, tmp_path, monkeypatch, capsys):
    rows = [{"instruction": str(n), "output": "b", "history": [["c", "d"]], "label": n % 2 == 0} for n in range(10)]
    command = words(home, tmp_path / "run", "--data", samples.jsonl_file(tmp_path / "a.jsonl", rows))
    with monkeypatch.context() as patch:
        facts = causal.Facts
        patch.setattr(causal, "Facts", lambda converses, **_: facts(converses, Release1Reader))
        cli("train", *command)
    cli("train", *command, "--steps", 5, "--allow-change")
    said = capsys.readouterr().out.partition("resumed from")[0].rpartition("as release 1 did")[2]
    assert "⟦b<|im_end|>⟧" in said and "⟦d" not in said and curve(tmp_path / "run", "val/count")[-1] == 2
