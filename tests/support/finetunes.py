"""A command for each kind of fine-tuning, with its model and data."""

import pytest
import samples

DPO, CLASSIFY = "--objective dpo --data pairs.jsonl --model llama", "--objective classify --data texts.jsonl"
COMMANDS = {
    "sft": "--data sums.jsonl --model llama",
    "sft-full": "--data sums.jsonl --model llama --method full",
    "dpo": f"{DPO} --lora-dropout 0.1",
    "dpo-from-sft": f"{DPO} --init-from runs/sft",
    "dpo-full": f"{DPO} --init-from runs/sft-full --lr 1e-3",
    "dpo-gpt2-stream": f"{DPO} --model gpt2 --streaming",
    "bert": f"{CLASSIFY} --model bert --data two-texts.jsonl",
    "roberta-full": f"{CLASSIFY} --model roberta --method full --streaming --lr 3e-3",
    "causal": f"{CLASSIFY} --model llama --data two-texts.jsonl --balance",
    "causal-bf16": f"{CLASSIFY} --model gpt2 --base-dtype bf16",
    "qlora": "--data sums.jsonl --model llama --quantize nf4",
    "qlora-gpt2": f"{CLASSIFY} --model gpt2 --quantize nf4",
}


def fill(folder):
    samples.tiny_language_model(folder / "llama")
    samples.tiny_language_model(folder / "gpt2", "GPT2", None)
    samples.tiny_encoder(folder / "bert")
    samples.tiny_encoder(folder / "roberta", "Roberta")
    samples.sums_file(folder / "sums.jsonl")
    samples.preferences_file(folder / "pairs.jsonl")
    samples.labelled_file(folder / "texts.jsonl")
    samples.labelled_file(folder / "two-texts.jsonl", pairs=True)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("objectives"))


def command(name, out):
    common = "--steps 6 --batch-size 8 --micro-batch-size 2 --lr 1e-2 --log-every 1 --eval-every 3 --save-every 3"
    return ["finetune", *common.split(), *COMMANDS[name].split(), "--out", out]
