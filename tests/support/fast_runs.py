"""Recipe runs that take fast paths."""

import json

import pytest
import samples
from recipe_runs import COMMANDS, home  # noqa: F401

WIDE = "finetune --data sums.jsonl --model wide --lr 1e-2"
COMMANDS = COMMANDS | {
    "lines": "lm --layers 2 --width 32 --context 24 --data text.txt --lines",
    "large-vocabulary": "lm --layers 2 --width 32 --context 24 --data text.txt --tokenizer wide",
    "wide": WIDE,
    "wide-full": f"{WIDE} --method full --lr 1e-3 --activation-checkpointing",
    "dpo": f"{WIDE} --objective dpo --data pairs.jsonl",
    "dpo-full": f"{WIDE} --objective dpo --data pairs.jsonl --method full --lr 1e-4",
    "classify": "finetune --objective classify --data texts.jsonl --model bert",
}


def add_wide_model(folder):
    """Its vocabulary is large enough for the head to run in chunks."""
    samples.tiny_language_model(folder / "wide", vocabulary=1031)
    tokenizer = samples.tiny_tokenizer(samples.CHATML)
    tokenizer.add_tokens([f"<{number}>" for number in range(1031 - len(tokenizer))])
    tokenizer.save_pretrained(folder / "wide")
    samples.preferences_file(folder / "pairs.jsonl")
    samples.labelled_file(folder / "texts.jsonl")
    samples.tiny_encoder(folder / "bert")


@pytest.fixture
def at_home(home, monkeypatch):  # noqa: F811
    monkeypatch.chdir(home)
    if not (home / "wide").exists():
        add_wide_model(home)


def words(name, out, *flags):
    common = "--steps 6 --batch-size 8 --log-every 1 --eval-every 3 --save-every 3 --val-rows 8"
    return [*COMMANDS[name].split(), *common.split(), "--out", out, *flags]


def record(out):
    return json.loads((out / "config.json").read_text())
