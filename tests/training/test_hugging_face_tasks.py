"""A model of `transformers` or `peft` as a task, with no loss; and a DataLoader as its data."""

import copy
import itertools
import random
from dataclasses import replace

import datasets
import peft
import pytest
import samples
import torch
import transformers
from harness import assert_identical, cli, curve, rewound, weights
from safetensors.torch import load_file
from torch.utils import data as loaders

import trainer
from trainer.data.indexed import IndexedOrder
from trainer.private.accelerator import AccelerateState

KINDS = ["causal", "flattened", "masked", "seq2seq", "sequence", "token", "lora"]
SGD = {"optimizer": lambda model, config: torch.optim.SGD(model.parameters(), config.lr)}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    samples.tiny_language_model(folder / "llama"), samples.tiny_encoder(folder / "bert"), samples.tiny_t5(folder / "t5")
    return folder


def parts(kind, home):
    """The model, its class, rows with a column that it does not take, and the collator."""
    name, auto = {
        "masked": ("bert", "MaskedLM"),
        "seq2seq": ("t5", "Seq2SeqLM"),
        "sequence": ("bert", "SequenceClassification"),
        "token": ("bert", "TokenClassification"),
    }.get(kind, ("llama", "CausalLM"))
    auto, draw = getattr(transformers, f"AutoModelFor{auto}"), random.Random(0)
    torch.manual_seed(0)
    model, tokenizer = auto.from_pretrained(home / name), transformers.AutoTokenizer.from_pretrained(home / name)
    for module in model.modules():  # the two trainers draw otherwise
        for attribute in ("p", "dropout"):
            if isinstance(getattr(module, attribute, None), float):
                setattr(module, attribute, 0.0)
    rows = [{"input_ids": draw.choices(range(5, 12), k=draw.randint(2, 20)), "text": "a"} for _ in range(32)]
    for row in rows:
        ids = row["input_ids"]
        row |= {
            "masked": {"labels": [token if at % 3 == 0 else -100 for at, token in enumerate(ids)]},
            "seq2seq": {"labels": ids[::2]},
            "sequence": {"label": ids[0] % 2},
            "token": {"labels": [token % 2 for token in ids]},
        }.get(kind, {})
    collate = {
        "flattened": transformers.DataCollatorWithFlattening(),
        "masked": transformers.DataCollatorForTokenClassification(tokenizer),
        "seq2seq": transformers.DataCollatorForSeq2Seq(tokenizer),
        "sequence": transformers.DataCollatorWithPadding(tokenizer),
        "token": transformers.DataCollatorForTokenClassification(tokenizer),
    }.get(kind) or transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    if kind == "lora":
        model, auto = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")), peft.AutoPeftModelForCausalLM
    return model, auto, datasets.Dataset.from_list(rows), collate


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_under_accumulation_its_losses_are_trainers_and_the_library_opens_its_model(kind, home, tmp_path):
    model, auto, rows, collate = parts(kind, home)
    theirs = copy.deepcopy(model)
    config = trainer.Config(out=tmp_path / "run", steps=4, batch_size=8, grad_accum=4, log_every=1, lr=0.1)
    task = trainer.Task(model=model, train_data=rows, collate=collate, **SGD)
    trainer.train(task, replace(config, warmup=0, schedule="constant"))

    settings = {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, 8, max_steps=4, logging_steps=1, report_to=[], **settings)
    in_our_order, optimizer = rows.select(IndexedOrder(32, 0).draw(32)), torch.optim.SGD(theirs.parameters(), 0.1)
    with AccelerateState().installed():
        peer = transformers.Trainer(theirs, arguments, collate, in_our_order, optimizers=(optimizer, None))
        peer.train()
    assert curve(config.out) == pytest.approx([line["loss"] for line in peer.state.log_history[:4]], abs=1e-4)

    opened = auto.from_pretrained(config.out / "model")
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
    if kind != "flattened":  # that collator has none
        assert transformers.AutoTokenizer.from_pretrained(config.out / "model").vocab == collate.tokenizer.vocab


def test_masks_that_the_collator_draws_resume_exactly_and_missing_labels_are_named(home, tmp_path):
    def build(config, **options):
        model, _, rows, collate = parts("masked", home)
        masking = transformers.DataCollatorForLanguageModeling(collate.tokenizer, mlm_probability=0.3)
        rows = rows.remove_columns("labels")
        return trainer.Task(**{"model": model, "train_data": rows, "val_data": "holdout", "collate": masking} | options)

    config = trainer.Config(out=tmp_path / "whole", steps=4, batch_size=8, grad_accum=2, save_every=2)
    trainer.train(build, config)
    trainer.train(build, replace(config, out=rewound(config.out, tmp_path / "resumed", 2)))
    assert_identical(tmp_path / "resumed", config.out)
    padding, named = parts("sequence", home)[3], [{"input_ids": [5], "label": "good"}] * 9
    with pytest.raises(trainer.InputError, match="class_encode_column"):
        trainer.train(lambda config: build(config, train_data=named), replace(config, out=tmp_path / "named"))
    with pytest.raises(trainer.InputError, match="gives none for a batch of input_ids"):
        trainer.train(lambda config: build(config, collate=padding), replace(config, out=tmp_path / "other"))


def seen_through(make_loader, out, **settings):
    seen = []

    def loss(model, batch):
        return model(batch).square().mean()

    def collate(rows):
        seen.append(rows)
        return torch.tensor(rows, dtype=torch.float32)[:, None]

    task = trainer.Task(model=torch.nn.Linear(1, 1), train_data=make_loader(list(range(20)), collate), loss=loss)
    trainer.train(task, trainer.Config(out=out, steps=5, batch_size=20, **settings))
    return list(itertools.chain.from_iterable(rows for rows in seen if len(rows) == 20))


def with_sampler(sampler):
    return lambda rows, collate: loaders.DataLoader(rows, 4, sampler=sampler, collate_fn=collate)


def test_a_dataloader_lends_its_rows_its_collate_and_a_sampler_that_can_be_expressed(tmp_path, capsys):
    assert sorted(seen_through(with_sampler(loaders.RandomSampler(range(20))), tmp_path / "a")) == sorted(
        [*range(20)] * 5
    )
    assert "--batch-size 20 takes the place of its 4" in capsys.readouterr().out
    weighted = seen_through(with_sampler(loaders.WeightedRandomSampler([3, 1] + [0] * 18, 20)), tmp_path / "b")
    assert (weighted.count(0), weighted.count(1)) == (75, 25)
    assert set(seen_through(with_sampler(loaders.SubsetRandomSampler([3, 4])), tmp_path / "c")) == {3, 4}

    class Curriculum(loaders.SequentialSampler):
        pass

    once = loaders.WeightedRandomSampler([1] * 20, 20, replacement=False)
    for sampler, name in (
        (Curriculum(range(20)), "Curriculum"),
        (once, "WeightedRandomSampler with replacement=False"),
    ):
        with pytest.raises(trainer.InputError, match=f"whose {name} the trainer cannot express"):
            seen_through(with_sampler(sampler), tmp_path / "d")


@pytest.mark.slow
def test_an_adapter_from_elsewhere_trains_on_with_its_own_settings(home, tmp_path):
    def adapted(alpha):
        settings = peft.LoraConfig(
            r=3, lora_alpha=alpha, use_rslora=True, init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(home / "llama"), settings)

    (first := adapted(5)).save_pretrained(adapter := tmp_path / "adapter")
    stored, tokens = load_file(adapter / "adapter_model.safetensors"), torch.arange(9)[None]
    common = [
        "train",
        "finetune",
        "--data",
        samples.sums_file(tmp_path / "sums.jsonl"),
        "--lr",
        1e-7,
        "--save-every",
        1,
    ]
    for out, flags in (("a", ["--model", adapter]), ("b", ["--model", home / "llama", "--init-from", adapter])):
        cli(*common, "--steps", 2, *flags, "--out", tmp_path / out)
        torch.testing.assert_close(weights(tmp_path / out), stored, rtol=0, atol=1e-5)
        assert not all(value.equal(stored[name]) for name, value in weights(tmp_path / out).items())
        torch.testing.assert_close(
            trainer.load(tmp_path / out).model(tokens).logits, first(tokens).logits, atol=1e-3, rtol=0
        )
    cli(*common, "--steps", 2, "--model", adapter, "--out", rewound(tmp_path / "a", tmp_path / "resumed", 1))
    assert_identical(tmp_path / "resumed", tmp_path / "a")

    _, _, rows, collate = parts("causal", home)
    config = trainer.Config(out=tmp_path / "own", steps=1, lr=1e-7, init_from=adapter)
    with pytest.raises(trainer.InputError, match="has lora_alpha=5, and the task's adapter 6"):
        trainer.train(trainer.Task(model=adapted(6), train_data=rows, collate=collate), config)
    trainer.train(trainer.Task(model=adapted(5), train_data=rows, collate=collate), config)
    torch.testing.assert_close(load_file(config.out / "model/adapter_model.safetensors"), stored, rtol=0, atol=1e-5)
