"""DPO, text classification and QLoRA."""

import json
import math
import shutil
import sys

import pytest
import samples
import torch
import torch.nn.functional as F
from conversations import turns
from finetunes import (
    CLASSIFY,
    COMMANDS,
    command,
    home,  # noqa: F401
)
from harness import TRAIN, assert_follows, assert_identical, cli, curve, in_turn, launcher, rewound, run, weights

import trainer
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.config import FinetuneConfig

QUIET = ["--eval-every", 0, "--save-every", 0, "--log-every", 50]


@pytest.fixture
def trained(home, monkeypatch):
    monkeypatch.chdir(home)

    def once(name):
        if "--init-from" in (words := COMMANDS[name].split()):
            once(words[words.index("--init-from") + 1].removeprefix("runs/"))
        if not (home / "runs" / name).exists():
            cli("train", *command(name, f"runs/{name}"))
        return home / "runs" / name

    return once


@pytest.mark.slow
@pytest.mark.parametrize("name", list(COMMANDS)[2:])
def test_it_resumes_bit_for_bit_and_evaluates_to_its_own_figures(name, trained, tmp_path):
    cli("train", *command(name, rewound(trained(name), tmp_path / "run", 3)))
    assert_identical(tmp_path / "run", trained(name))
    scores = trainer.load(tmp_path / "run").evaluate()
    for metric in ("loss", *(("reward_accuracy", "reward_margin") if "dpo" in name else ())):
        assert scores[metric] == pytest.approx(curve(trained(name), f"val/{metric}")[-1], abs=1e-4)
    if "classify" in COMMANDS[name]:
        assert scores["macro_f1"] == pytest.approx(curve(trained(name), "val/macro_f1")[-1])


@pytest.mark.parametrize("name", ["dpo", "dpo-from-sft", "dpo-full", "dpo-gpt2-stream"])
def test_dpo_starts_at_its_reference_and_learns_the_preference(name, trained):
    assert curve(trained(name))[0] == pytest.approx(math.log(2), abs=1e-5)
    assert curve(trained(name), "val/reward_accuracy")[-1] == 1 and curve(trained(name), "val/reward_margin")[-1] > 0


def test_dpo_with_lora_needs_neither_a_second_model_nor_the_run_that_it_came_from(trained, home, tmp_path):
    assert not finetune.build(FinetuneConfig(model="llama", data="pairs.jsonl", objective="dpo")).frozen
    copy = rewound(trained("dpo-from-sft"), tmp_path / "run", 3)
    record = json.loads((copy / "config.json").read_text())
    record["settings"]["init_from"] = str(tmp_path / "gone")
    (copy / "config.json").write_text(json.dumps(record))
    cli("train", *command("dpo-from-sft", copy), "--init-from", tmp_path / "gone")
    assert_identical(copy, trained("dpo-from-sft"))


def test_a_dpo_model_is_scored_on_answers_and_merged_and_trained_further(trained, tmp_path):
    run = trainer.load(trained("dpo-from-sft"))
    scores = run.evaluate("sums.jsonl", exact_match=True, max_tokens=2, val_rows=4)
    merged = run.export(tmp_path / "merged", merge=True)
    assert scores["questions"] == 4 and trainer.load(merged).evaluate("sums.jsonl", val_rows=4)[
        "loss"
    ] == pytest.approx(scores["loss"], abs=1e-4)
    texts = samples.jsonl_file(tmp_path / "a.jsonl", [{"chosen": f"{n} yes", "rejected": f"{n} no"} for n in range(9)])
    cli("train", *command("dpo-from-sft", tmp_path / "run"), "--data", texts, "--steps", 1)
    assert trainer.load(tmp_path / "run")._predictor.converses


def test_evaluation_says_when_the_reference_has_changed(trained, tmp_path, capsys):
    start = shutil.copytree(trained("sft-full"), tmp_path / "start")
    cli("train", *command("dpo-full", tmp_path / "run"), "--init-from", start, "--steps", 1)
    cli("train", *command("sft-full", start), "--steps", 7, "--allow-change")
    cli("evaluate", tmp_path / "run")
    assert "the reference model has changed" in capsys.readouterr().err


def test_dpo_goes_on_from_the_adapter_of_a_mixture_of_experts(trained, tmp_path):
    model = samples.tiny_language_model(tmp_path / "experts", "Qwen3Moe")
    cli("train", *command("sft", tmp_path / "sft"), "--model", model, "--steps", 2)
    cli(
        "train",
        *command("dpo", tmp_path / "dpo"),
        "--model",
        model,
        "--steps",
        1,
        "--lora-dropout",
        0,
        "--init-from",
        tmp_path / "sft",
    )
    assert curve(tmp_path / "dpo")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_labels_as_pandas_writes_them(trained, tmp_path, capsys):
    def train(out, labels, code=0):
        data = samples.table_file(tmp_path / f"{out}.csv", [["text", "label"], *(["loop", label] for label in labels)])
        cli("train", *command("bert", tmp_path / out), "--data", data, "--steps", 1, code=code)
        return "".join(capsys.readouterr())

    said = train("gaps", ["0", "1", "0.0", "1.0", "NaN", ""] * 3)
    assert "2 classes (0, 1)" in said and "6 rows without a label" in said
    assert "holds scores" in train("scores", [f"0.{n}1" for n in range(20)], code=2)
    said = train("doubtful", ["-1", "0", "2", "pos", "Pos"] * 3)
    assert "kept apart as two classes" in said and "-1 is taken as a class" in said


@pytest.mark.parametrize("method", ["lora", "full"])
def test_dpos_loss_is_that_of_trl(method, home, tmp_path):
    import datasets
    import transformers
    import trl

    # TRL also scores what a template writes after the end token, so this one writes nothing there.
    base = samples.tiny_language_model(
        tmp_path / "base", template=samples.CHATML.replace("|>\n{% endfor", "|>{% endfor")
    )
    rows = [json.loads(line) for line in (home / "pairs.jsonl").read_text().splitlines()[8:13]]
    rows = [{side: turns(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in rows]
    data = str(samples.jsonl_file(tmp_path / "a.jsonl", rows))
    task = finetune.build(
        FinetuneConfig(model=str(base), data=data, val_data=data, objective="dpo", method=method, beta=0.3)
    )
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, task.model.parameters()):
            parameter += 0.03 * torch.randn_like(parameter)
    ours = task.loss(task.model, task.collate([task.train_data.row(n) for n in range(5)]))

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    changed = task.model.merge_and_unload() if method == "lora" else task.model
    policy.load_state_dict(changed.state_dict())
    settings = trl.DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, report_to=[])
    dataset, tokenizer = datasets.Dataset.from_list(rows), transformers.AutoTokenizer.from_pretrained(base)
    theirs = trl.DPOTrainer(policy, reference, settings, train_dataset=dataset, processing_class=tokenizer)
    expected = theirs.compute_loss(policy, theirs.data_collator(list(theirs.train_dataset))).item()
    assert abs(expected - math.log(2)) > 0.01 and ours["loss"].item() / 5 == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["bert", "causal"])
def test_stock_peft_gives_a_classifiers_logits(name, trained):
    from peft import AutoPeftModelForSequenceClassification
    from transformers import AutoTokenizer

    folder, pairs = trained(name) / "model", [["loop its own", "in order"], ["seed", "every step with rows"]]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stock = AutoPeftModelForSequenceClassification.from_pretrained(
        folder, num_labels=3, pad_token_id=tokenizer.pad_token_id
    )
    expected = stock.eval()(**tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")).logits
    for checkpoint in (None, "last"):
        found = [list(row["probabilities"].values()) for row in trainer.load(trained(name), checkpoint).predict(*pairs)]
        torch.testing.assert_close(torch.tensor(found), expected.softmax(1), rtol=0, atol=1e-5)
    assert tokenizer("a", "b")["input_ids"] != tokenizer("ab")["input_ids"]


def test_a_classifier_learns_and_reads_texts_rows_and_files(trained, tmp_path, capsys):
    from sklearn.metrics import f1_score

    cli("train", *command("roberta-full", tmp_path / "run"), "--steps", 250, "--micro-batch-size", 8, *QUIET)
    model = trainer.load(tmp_path / "run")
    assert model.evaluate()["accuracy"] == 1
    (tmp_path / "new.txt").write_text("seed in order\n" + "step " * 100 + "\n")
    found = model.predict("loop the rows", {"text": "step"}, str(tmp_path / "new.txt"))
    assert [row["label"] for row in found] == ["loop", "step", "seed", "step"]
    labels = ["loop", "loop", "step", "step", "loop"]
    rows = [
        {"text": text, "label": label}
        for text, label in zip(["loop", "seed", "step", "step", "loop"], labels, strict=True)
    ]
    guesses = [row["label"] for row in model.predict(*rows)]
    scores = model.evaluate(samples.jsonl_file(tmp_path / "a.jsonl", rows))
    assert scores["macro_f1"] == pytest.approx(f1_score(labels, guesses, average="macro")) and scores["macro_f1"] < 1


def test_other_classes_get_a_new_head(trained, tmp_path, capsys):
    rows = [{"premise": "loop", "hypothesis": "seed", "label": n % 2} for n in range(12)]
    data = samples.jsonl_file(tmp_path / "a.jsonl", rows)
    cli("train", *command("bert", tmp_path / "run"), "--init-from", trained("bert"), "--data", data)
    assert "starts anew" in capsys.readouterr().out
    assert list(trainer.load(tmp_path / "run").predict(["a", "b"])[0]["probabilities"]) == ["0", "1"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--objective dpo", "needs the columns chosen and rejected"),
        ("--beta 0.5", "--objective dpo only"),
        ("--method full --quantize nf4", "Drop one"),
        ("--model bert", "--objective classify"),
        ("--model runs/sft", "--init-from runs/sft"),
        (f"{CLASSIFY} --init-from runs/sft", "another kind of head"),
    ],
)
def test_what_does_not_fit_is_refused(flags, cause, trained, tmp_path, capsys):
    trained("sft")
    cli("train", *command("sft", tmp_path), *flags.split(), code=2)
    assert cause in capsys.readouterr().err


def test_qlora_holds_the_blocks_in_4_bits_and_has_the_gradient_of_its_rounded_weights(trained):
    from trainer.recipes.finetune.quantized import dequantize

    task = finetune.build(FinetuneConfig(model="llama", data="sums.jsonl", quantize="nf4"))
    assert not [name for name, p in task.model.named_parameters() if "base_layer" in name]
    batch, adapter = task.collate([task.train_data.row(0)]), [p for p in task.model.parameters() if p.requires_grad]
    packed = torch.autograd.grad(task.loss(task.model, batch)["loss"], adapter)
    dequantize(task.model)
    torch.testing.assert_close(packed, torch.autograd.grad(task.loss(task.model, batch)["loss"], adapter))
    assert weights(trained("qlora")).keys() == weights(trained("sft")).keys()
    assert 0 < abs(curve(trained("qlora"))[0] - curve(trained("sft"))[0]) < 0.1


@pytest.mark.slow
def test_importing_peft_and_bitsandbytes_fetches_no_kernel():
    script = "import kernels, sys; kernels.get_kernel = lambda *_, **__: sys.exit(3)\n"
    script += "from trainer.sources.pretrained import peft; peft(); assert 'bitsandbytes' in sys.modules"
    assert "kernel" not in run(sys.executable, "-c", script)


@pytest.mark.parametrize("own_config", [False, True])
@pytest.mark.parametrize("save_frozen", [False, True])
def test_a_peft_model_in_a_users_task_is_exported_with_its_head(save_frozen, own_config, home, tmp_path):
    import peft
    import transformers

    def base():
        return transformers.AutoModelForSequenceClassification.from_pretrained(home / "roberta", num_labels=3)

    model = peft.get_peft_model(base(), peft.LoraConfig(task_type="SEQ_CLS", use_dora=True, target_modules=["query"]))
    model.get_base_model().roberta.embeddings.LayerNorm.requires_grad_()
    tokens, labels = torch.randint(5, 15, (16, 6)), torch.randint(3, (16,))
    task = trainer.Task(
        model=model,
        train_data=torch.utils.data.TensorDataset(tokens, labels),
        loss=lambda model, batch: {"loss": F.cross_entropy(model(batch[0]).logits, batch[1], reduction="sum")},
        assets=model.peft_config["default"].save_pretrained if own_config else None,
        save_frozen=save_frozen,
    )
    trainer.train(task, trainer.Config(out=tmp_path / "run", steps=3, batch_size=8, lr=0.05))
    expected = model.eval()(tokens).logits
    for folder in (tmp_path / "run" / "model", trainer.load(tmp_path / "run", "last").export(tmp_path / "export")):
        torch.testing.assert_close(peft.PeftModel.from_pretrained(base(), folder).eval()(tokens).logits, expected)
        stored = trainer.load(folder).weights
        torch.testing.assert_close(stored, {name: model.state_dict()[name] for name in stored})
        assert all(name in stored for name, p in model.named_parameters() if p.requires_grad)
        assert (folder / "model.safetensors").exists() == save_frozen


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_any_launch_follows_the_same_losses(strategy, trained, home, tmp_path):
    names = ["dpo", "dpo-from-sft", "dpo-full", "bert", "causal", "qlora"]
    references = [trained(name) for name in names]
    commands = [list(map(str, command(name, tmp_path / name))) for name in names]
    run(*launcher(strategy), *in_turn([TRAIN, *words] for words in commands), cwd=home)
    for name, reference in zip(names, references, strict=True):
        assert_follows(tmp_path / name, reference)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_bf16_base_on_a_cpu_that_lacks_it_gets_a_warning(has_bf16, home, monkeypatch, capsys):
    monkeypatch.setattr("trainer.devices.cpu.cpu_features", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    finetune.build(FinetuneConfig(model=str(home / "llama"), data=str(home / "sums.jsonl"), base_dtype="bf16"))
    assert ("no bf16 instructions" in capsys.readouterr().err) != has_bf16


def test_a_list_of_prompts_is_not_taken_for_a_conversation(trained):
    with pytest.raises(trainer.InputError, match=r"predict\(\*prompts\)"):
        trainer.load(trained("sft")).predict(["1 plus 1?", "2 plus 2?"])
