"""`lm` on tokens that are already made, with a stock architecture, and with attention kept within documents."""

import math
from dataclasses import replace

import numpy as np
import pytest
import samples
import torch
import transformers
from harness import ROOT, assert_follows, assert_identical, cli, curve, launcher, lines, python, rewound, run, weights
from hypothesis import given
from hypothesis import strategies as st

import trainer
from trainer.cli.arguments import parse
from trainer.data.indexed import ComputedOrder
from trainer.recipes.lm import task as lm
from trainer.recipes.lm.config import LMConfig
from trainer.recipes.lm.tokenizers import Pretrained

TOKENS = np.random.RandomState(0).randint(1, 257, 1000)
SMALL = ["--context", 8, "--batch-size", 4, "--log-every", 1, "--save-every", 2]
GPT = [*SMALL, "--layers", 1, "--width", 16, "--heads", 2, "--tokenizer", "byte"]


def llm_c(path, tokens, dtype="<u2", count=None):
    header = np.zeros(256, "<i4")
    header[:3] = [*((20240520, 1) if dtype == "<u2" else (20240801, 7)), count or len(tokens)]
    path.write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


WRITERS = {
    "bare.bin": lambda path, tokens: tokens.astype("<u2").tofile(path),
    "header.bin": llm_c,
    "wide.bin": lambda path, tokens: llm_c(path, tokens, "<u4"),
    "flat.npy": lambda path, tokens: np.save(path, tokens.astype(np.int32)),
    "rows.npy": lambda path, tokens: np.save(path, tokens.reshape(10, -1).astype(">u2")),
}


def task_of(data, **settings):
    return lm.build(
        LMConfig(data=str(data), **{"tokenizer": "byte", "context": 8, "layers": 1, "width": 16} | settings)
    )


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_its_tokens_with_the_last_tenth_held_out(name, tmp_path):
    WRITERS[name](tmp_path / name, TOKENS)
    task = task_of(tmp_path / name)
    rows = [task.transform(task.train_data.row(index)) for index in range(len(task.train_data))]
    assert np.array_equal(rows, [TOKENS[start : start + 9] for start in range(0, 892, 8)])
    held = [task.val_data.row(index)[1:] for index in range(len(task.val_data))]
    assert np.array_equal(np.concatenate(held), TOKENS[901:])


def test_a_folder_is_split_by_its_names_resumes_exactly_and_is_never_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(cache := tmp_path / "cache"))
    (data := tmp_path / "fineweb").mkdir()
    for name, part in zip(("val_000000", "train_000001", "train_000002"), np.split(TOKENS, [100, 500]), strict=True):
        llm_c(data / f"fineweb_{name}.bin", part)
    (data / "input.txt").write_text("what they were made from")
    command = ["train", "lm", *GPT, "--data", data, "--tokens", "0.128k", "--out"]
    cli(*command, tmp_path / "whole")
    cli(*command, rewound(tmp_path / "whole", tmp_path / "resumed", 2))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    assert curve(tmp_path / "whole", "train/tokens") == [32, 64, 96, 128]
    last = lines(tmp_path / "whole")[-1]
    assert last["val/count"] == 99 and last["val/bits_per_byte"] == pytest.approx(last["val/loss"] / math.log(2))
    assert trainer.load(tmp_path / "whole").evaluate()["loss"] == pytest.approx(last["val/loss"])
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 500


@pytest.mark.parametrize(
    ("names", "data", "val_data"),
    [
        (["shard_0.bin", "eval.bin", "README.md"], ".", None),
        (["train/0.bin", "val/0.bin"], "*/*.bin", None),
        (["a.bin", "b.bin"], ".", "b.bin"),
    ],
)
def test_a_validation_shard_is_not_trained_on(names, data, val_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, tokens in zip(names, (TOKENS[:801], TOKENS[:81], TOKENS[:9]), strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        llm_c(tmp_path / name, tokens)
    task = task_of(data, val_data=val_data)
    assert (len(task.train_data), len(task.val_data)) == (100, 10)


def test_without_a_tokenizer_a_text_beside_its_tokens_is_read(tmp_path):
    samples.text_file(tmp_path / "input.txt"), llm_c(tmp_path / "train.bin", TOKENS)
    assert task_of(tmp_path, tokenizer=None).config.tokenizer == "char"


def test_padding_in_a_column_of_ids_is_left_out_and_bits_per_byte_can_be_monitored(tmp_path):
    rows = [{"input_ids": [*own.tolist(), 0], "attention_mask": [1] * 10 + [0]} for own in TOKENS.reshape(100, 10)]
    data = samples.jsonl_file(tmp_path / "ids.jsonl", rows)
    cli("train", "lm", *GPT, "--steps=2", "--monitor=min:bits_per_byte", "--data", data, "--out", tmp_path / "run")
    assert lines(tmp_path / "run")[-1]["val/count"] == 99


@pytest.mark.parametrize(
    ("write", "settings", "words"),
    [
        (lambda path: TOKENS.astype("<u4").tofile(path), {}, "does not hold ids of 16 bits. Add --token-bits 32"),
        (lambda path: TOKENS.astype("<u2").tofile(path), {"token_bits": 32}, "Add --token-bits 16"),
        (lambda path: TOKENS.astype("<i8").tofile(path), {"token_bits": 32}, "ids of 64 bits"),
        (
            lambda path: (TOKENS + 9).astype("<u2").tofile(path),
            {},
            r"a.bin has the id 2\d\d, and --tokenizer byte has 257",
        ),
        (lambda path: llm_c(path, TOKENS, count=2000), {}, "promises 2,000 tokens"),
        (lambda path: llm_c(path, TOKENS), {"tokenizer": None}, "Name the tokenizer that made them"),
        (lambda path: llm_c(path, TOKENS[:5]), {}, "too few for --context 8"),
        (lambda path: path.touch(), {}, "is empty"),
    ],
)
def test_what_is_wrong_with_a_shard_is_refused_by_name(write, settings, words, tmp_path):
    write(tmp_path / "a.bin")
    with pytest.raises(trainer.InputError, match=words):
        task_of(tmp_path / "a.bin", **settings)


def test_a_late_unknown_id_and_a_file_that_is_cut_are_named_when_they_are_read(tmp_path):
    tokens = np.resize(TOKENS, 10_000)
    tokens[5004] = 300
    tokens.astype("<u4").tofile(path := tmp_path / "a.bin")
    rows = task_of(path, token_bits=32).train_data
    with pytest.raises(trainer.InputError, match="has the id 300"):
        rows.row(625)
    path.write_bytes(b"")
    with pytest.raises(trainer.InputError, match="changed its size"):
        rows.row(0)


def test_a_column_of_ids_is_streamed_as_it_is(tmp_path, capsys):
    rows = [{"input_ids": part.tolist()} for part in TOKENS.reshape(100, 10)]
    command = ["train", "lm", *GPT, "--steps", 4, "--data", samples.jsonl_file(tmp_path / "ids.jsonl", rows), "--out"]
    cli(*command, tmp_path / "whole")
    assert "train streamed" in capsys.readouterr().out and lines(tmp_path / "whole")[-1]["val/count"] == 99
    cli(*command, rewound(tmp_path / "whole", tmp_path / "resumed", 2))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    samples.jsonl_file(tmp_path / "ids.jsonl", [*rows, {"input_ids": [999]}])
    cli(*command, tmp_path / "other", code=2)
    assert "line 101 has the id 999" in capsys.readouterr().err


@given(st.integers(1, 3000), st.integers(0, 9), st.integers(0, 5000))
def test_the_computed_order_has_each_row_once_an_epoch_and_goes_on_from_any_place(size, seed, done):
    whole = ComputedOrder(size, seed).draw(max(2 * size, done + 9))
    assert all(sorted(whole[start : start + size]) == list(range(size)) for start in (0, size))
    assert np.array_equal(ComputedOrder(size, seed, done).draw(9), whole[done : done + 9])
    if size > 500:
        pairs = (
            (whole[:size], whole[size : 2 * size]),
            (whole[:size], range(size)),
            (whole[1:size], whole[: size - 1]),
        )
        assert all(abs(np.corrcoef(*pair)[0, 1]) < 0.2 for pair in pairs)


@pytest.mark.parametrize("make", [samples.tiny_tokenizer, lambda: transformers.ByT5Tokenizer()])
def test_a_tokenizers_byte_counts_add_up_to_the_texts_bytes(make, tmp_path):
    make().save_pretrained(tmp_path)
    tokenizer, text = Pretrained(tmp_path), "naïve café, 東京\n"
    assert sum(np.array(tokenizer.byte_counts())[tokenizer.encode([text])[0]]) == len(text.encode())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return samples.tiny_language_model(tmp_path_factory.mktemp("arch") / "llama")


@pytest.mark.parametrize("arch", ["gpt", "stock"])
def test_within_documents_a_sequence_has_the_loss_of_its_documents_alone(arch, llama, tmp_path):
    llm_c(tmp_path / "a.bin", TOKENS)
    shape = {"arch": str(llama), "layers": 4, "width": 128} if arch == "stock" else {}
    tasks = [task_of(tmp_path / "a.bin", within_documents=within, **shape) for within in (True, False)]
    with torch.no_grad():
        for parameter in tasks[0].model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    tasks[1].model.load_state_dict(tasks[0].model.state_dict())

    def loss(task, tokens):
        return task.loss(task.model, task.collate([tokens]))["loss"].item()

    tokens = np.array([5, 6, 7, 256, 8, 9, 10, 256, 11])
    alone = sum(loss(tasks[1], tokens[part]) for part in (slice(4), slice(3, 8), slice(7, 9)))
    assert loss(tasks[0], tokens) == pytest.approx(alone, rel=1e-5) != loss(tasks[1], tokens)


@pytest.mark.parametrize("tokenizer", [[], ["--tokenizer", "byte"]])
def test_a_stock_architecture_gets_new_weights_resumes_and_is_a_model_that_finetune_takes(tokenizer, llama, tmp_path):
    text, whole = samples.text_file(tmp_path / "a.txt"), tmp_path / "whole"
    command = ["train", "lm", *SMALL, *tokenizer, "--arch", llama, "--data", text, "--steps=4", "--val-rows=4", "--out"]
    cli(*command, whole)
    cli(*command, rewound(whole, tmp_path / "resumed", 2))
    assert_identical(tmp_path / "resumed", whole)
    stock, first = (transformers.AutoModelForCausalLM.from_pretrained(own) for own in (whole / "model", llama))
    assert (stock.model.layers[0].mlp.up_proj.weight - first.model.layers[0].mlp.up_proj.weight).abs().max() > 0.1
    longest = transformers.AutoTokenizer.from_pretrained(whole / "model").model_max_length
    assert longest == stock.config.max_position_embeddings > 8
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(stock(tokens).logits, trainer.load(whole).model(tokens).logits)
    cli("export", whole, tmp_path / "exported")
    assert str(llama) not in "".join(path.read_text() for path in (tmp_path / "exported").glob("*.[jm]*"))
    assert trainer.load(tmp_path / "exported").predict("the", max_tokens=12)[0]["input"] == "the"
    sums = samples.sums_file(tmp_path / "sums.jsonl")
    cli("train", "finetune", "--model", whole / "model", "--data", sums, "--steps", 1, "--out", tmp_path / "chat")
    assert weights(tmp_path / "chat")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_a_stock_architecture_on_shards_follows_one_process(strategy, llama, tmp_path):
    llm_c(tmp_path / "a.bin", np.where(TOKENS % 7, TOKENS, 257))
    command = [ROOT / "scripts" / "train.py", "lm", *SMALL, "--arch", llama, "--data", tmp_path / "a.bin", "--steps", 3]
    python(*command, "--within-documents", "--out", tmp_path / "one")
    run(*launcher(strategy), *command, "--within-documents", "--out", tmp_path / "launched")
    assert_follows(tmp_path / "launched", tmp_path / "one")


def test_the_gpt2_config_is_gpt2s_size_and_llm_cs_length(monkeypatch):
    monkeypatch.chdir(ROOT)
    config, _ = parse(LMConfig, ["--config", "scripts/configs/gpt2-124m.toml"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config.arch))
    assert model.num_parameters() // 10**6 == 124 and config.steps_for_the_tokens() == 19_074
    with pytest.raises(trainer.InputError, match="not a number of tokens"):
        replace(config, tokens="many").validate()
