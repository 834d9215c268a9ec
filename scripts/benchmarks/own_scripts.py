"""What `trainer.Checkpoints` costs a plain loop, and what batches by length save beside `transformers.Trainer`."""

import random
import re
import statistics
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainer
from benchmarks.measuring import Figures, interleaved, isolated, print_table, ratio, spread

_STEPS_A_TURN, _TURNS = 25, 20
_MODEL, _SENTENCES, _BATCH, _LONGEST = "distilbert/distilbert-base-uncased", 1024, 16, 48


def _steps_in_turn(width: int) -> Figures:
    """Both loops train one model and take turns, for 500 steps each. That is one checkpoint."""
    accelerator, rows = Accelerator(), 32 * _STEPS_A_TURN * (_TURNS + 1)
    data = TensorDataset(torch.randn(rows, 64), torch.randint(10, (rows,)))
    model = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10))
    loaders = (DataLoader(data, 32, shuffle=True) for _ in range(2))
    model, optimizer, plain, ours = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), *loaders)
    saved = trainer.Checkpoints(accelerator, "run", model=model, optimizer=optimizer, loader=ours)
    sources, seconds = {"ours": saved.batches(), "plain": iter(plain)}, {"ours": list[float](), "plain": list[float]()}
    for _ in range(_TURNS + 1):
        for name, batches in sources.items():
            began = time.perf_counter()
            for _, (inputs, labels) in zip(range(_STEPS_A_TURN), batches, strict=False):
                accelerator.backward(F.cross_entropy(model(inputs), labels))
                optimizer.step()
                optimizer.zero_grad()
            seconds[name].append(time.perf_counter() - began)
    list(sources["ours"])
    return {name: 1000 * statistics.mean(own[1:]) / _STEPS_A_TURN for name, own in seconds.items()}


def checkpoints_cost(_data: Path, rounds: int) -> None:
    rows = []
    for width in (32, 2048):
        results = [isolated(partial(_steps_in_turn, width)) for _ in range(rounds)]
        shares = [{"share": own["ours"] / own["plain"]} for own in results]
        rows.append([str(width), *(spread(results, name, 2) for name in ("plain", "ours")), spread(shares, "share", 3)])
    print_table(["the MLP's width", "ms a step, plain", "with Checkpoints", "ratio"], rows)


class _Counting:
    """A collator that counts the tokens of its batches."""

    def __init__(self, collate: Any) -> None:
        self._collate, self.real, self.padded = collate, 0, 0

    def __call__(self, rows: Iterable[Any]) -> Any:
        mask = (batch := self._collate(rows))["attention_mask"]
        self.real, self.padded = self.real + int(mask.sum()), self.padded + mask.numel()
        return batch


def _an_epoch(text: Path, way: str) -> Figures:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    sentences = random.Random(0).sample(re.split(r"(?<=[.?!])\s+", text.read_text()), _SENTENCES)
    rows = [dict(tokenizer(sentence, truncation=True, max_length=_LONGEST)) for sentence in sentences]
    rows = [row | {"labels": [token % 3 for token in row["input_ids"]]} for row in rows]
    model = transformers.AutoModelForTokenClassification.from_pretrained(_MODEL, num_labels=3)
    collate = _Counting(transformers.DataCollatorForTokenClassification(tokenizer))
    began = time.perf_counter()
    if way == "Trainer":
        settings = {"train_sampling_strategy": "group_by_length", "save_strategy": "epoch", "report_to": []}
        arguments = transformers.TrainingArguments("run", _BATCH, num_train_epochs=1, **settings)
        transformers.Trainer(model, arguments, collate, rows).train()
    else:
        budget = _BATCH * sum(len(row["input_ids"]) for row in rows) // len(rows)
        ways: Any = {"--group-by-length": {"group_by_length": True}, "--batch-tokens": {"batch_tokens": budget}}
        config = trainer.Config(epochs=1, batch_size=_BATCH, lr=5e-5, **ways.get(way, {}))
        trainer.train(trainer.Task(model=model, train_data=rows, collate=collate), config)
    return {"seconds": time.perf_counter() - began, "padding": collate.padded / collate.real}


def lengths(data: Path, rounds: int) -> None:
    ways = ("Trainer", "shuffled", "--group-by-length", "--batch-tokens")
    epochs = {way: partial(isolated, partial(_an_epoch, data / "tinyshakespeare.txt", way)) for way in ways}
    results = interleaved(epochs, rounds)
    rows = [
        [way, spread(own, "padding", 2), spread(own, "seconds"), f"{ratio(own, results['Trainer'], 'seconds'):.2f}"]
        for way, own in results.items()
    ]
    print_table(["", "padded ÷ real tokens", "seconds", "÷ Trainer's"], rows)
