"""LoRA's variants, AdamW in 8 bits, and classes in lists."""

import datasets
import peft
import pytest
import samples
import torch
from harness import assert_identical, cli, curve, rewound, weights

import trainer
from trainer.checkpoint.reader import Checkpoint
from trainer.recipes.finetune import task as finetune
from trainer.recipes.finetune.config import FinetuneConfig


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    samples.tiny_language_model(folder / "llama"), samples.tiny_encoder(folder / "bert")
    samples.sums_file(folder / "sums.jsonl"), samples.preferences_file(folder / "pairs.jsonl")
    return folder


def trained_and_resumed(tmp_path, *flags):
    command = ["train", "finetune", "--steps", 4, "--save-every", 2, "--log-every", 1, "--lr", 0.01, *flags, "--out"]
    cli(*command, tmp_path / "whole")
    cli(*command, rewound(tmp_path / "whole", tmp_path / "resumed", 2))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    return tmp_path / "whole"


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (["--lora-alpha", 5, "--rslora"], {"lora_alpha": 5, "use_rslora": True}),
        (["--dora"], {"use_dora": True}),
        (["--train-whole", "norm"], {"modules_to_save": ["model.norm"]}),
        (["--train-whole", "lm_head"], {"modules_to_save": ["lm_head"]}),
    ],
)
def test_a_variant_resumes_and_is_what_peft_loads_and_merges(flags, settings, home, tmp_path):
    run = trained_and_resumed(tmp_path, "--model", home / "llama", "--data", home / "sums.jsonl", *flags)
    stock, tokens = peft.AutoPeftModelForCausalLM.from_pretrained(run / "model").eval(), torch.arange(9)[None]
    assert {name: getattr(stock.active_peft_config, name) for name in settings} == settings
    first, last = (trainer.load(run, step).weights for step in (2, 4))
    assert not any(value.equal(first[name]) for name, value in last.items())
    torch.testing.assert_close(trainer.load(run).model(tokens).logits, stock(tokens).logits)
    cli("export", run, tmp_path / "merged", "--merge")
    torch.testing.assert_close(
        trainer.load(tmp_path / "merged").model(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("whole", [["norm", "embed_tokens"], ["lm_head"]])
def test_whole_modules_train_on_a_base_in_bf16(whole, home, tmp_path):
    flags = ["--model", home / "llama", "--data", home / "sums.jsonl", "--base-dtype", "bf16", "--train-whole", *whole]
    run = trained_and_resumed(tmp_path, *flags)
    assert trainer.load(run).evaluate()["loss"] == pytest.approx(curve(run, "val/loss")[-1], rel=0.01)


@pytest.mark.parametrize("flags", [[[1, 0], [0, 1]], [[1, 0, 0], [0, 1, 1]]])
def test_a_flag_for_each_class_is_not_taken_for_a_list_of_classes(flags, home, tmp_path):
    rows = [{"text": text, "labels": flags[number % 2]} for number, text in enumerate(samples.sentences(20))]
    data = str(samples.jsonl_file(tmp_path / "a.jsonl", rows))
    with pytest.raises(trainer.InputError, match="a flag for each class"):
        finetune.build(FinetuneConfig(model=str(home / "bert"), data=data, objective="classify"))


def test_a_reference_that_switching_the_adapter_off_would_not_give_is_refused(home):
    config = FinetuneConfig(model=str(home / "llama"), data=str(home / "pairs.jsonl"), objective="dpo", dora=True)
    with pytest.raises(trainer.InputError, match="Use plain LoRA"):
        finetune.build(config)


def test_adamw_in_8_bits_resumes_exactly_follows_adamw_and_is_not_sharded(home, tmp_path, monkeypatch):
    flags = ["--model", home / "llama", "--data", home / "sums.jsonl", "--method", "full"]
    small = trained_and_resumed(tmp_path / "small", *flags, "--optimizer", "adamw-8bit")
    checkpoint = Checkpoint(small / "checkpoints" / "step-00000004")
    assert checkpoint.dtype("optimizer/model.embed_tokens.weight/state1") == torch.uint8
    assert curve(small) == pytest.approx(curve(trained_and_resumed(tmp_path / "usual", *flags)), rel=0.05)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(trainer.InputError, match="FSDP cannot shard"):
        trainer.make_optimizer(
            trainer.Task(model=torch.nn.Linear(1, 1), train_data=[]), trainer.Config(optimizer="adamw-8bit")
        )


def test_lists_of_labels_give_one_model_from_json_a_table_and_numbered_classes(home, tmp_path):
    names = ["loop", "seed", "step"]

    def labelled(count):
        return [{"text": text, "labels": [own for own in names if own in text]} for text in samples.sentences(count)]

    rows = labelled(120)
    numbered = datasets.Dataset.from_list([row | {"labels": list(map(names.index, row["labels"]))} for row in rows])
    numbered.cast_column("labels", datasets.List(datasets.ClassLabel(names=names))).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("text,labels\n" + "".join(f'"{row["text"]}","{row["labels"]}"\n' for row in rows))
    samples.jsonl_file(tmp_path / "a.jsonl", rows)
    flags = ["--model", home / "bert", "--objective", "classify", "--method", "full"]
    runs = [
        trained_and_resumed(tmp_path / kind, *flags, "--balance", "--data", tmp_path / f"a.{kind}")
        for kind in ("jsonl", "csv", "parquet")
    ]
    for run in runs[1:]:
        torch.testing.assert_close(weights(run), weights(runs[0]), rtol=0, atol=0)

    many = samples.jsonl_file(tmp_path / "many.jsonl", labelled(1500))
    long = ["--data", many, "--batch-size", 32, "--steps", 200, "--lr", 0.01, "--out", tmp_path / "long"]
    cli("train", "finetune", *flags, *long)
    model, logged = trainer.load(tmp_path / "long"), curve(tmp_path / "long", "val/macro_f1")[-1]
    assert model.evaluate()["macro_f1"] == pytest.approx(logged) and logged > 0.9
    several = next(row for row in rows if len(row["labels"]) > 1)
    assert model.predict(several["text"])[0]["labels"] == several["labels"]
    cli("export", tmp_path / "long", tmp_path / "exported")
