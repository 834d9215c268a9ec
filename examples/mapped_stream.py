"""A byte-level GRU on your own `datasets` pipeline: streamed, filtered, shuffled and mapped.

accelerate launch examples/mapped_stream.py --files 'corpus/*.txt' --workers 2

Processes and workers share the files and the mapping, and a resume reopens only the files that were open. By default
the text is Python's standard library.
"""

import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import torch.nn.functional as F
from datasets import load_dataset
from torch import nn

import trainer

CONTEXT = 64


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/mapped-stream")
    lr: float = 5e-3
    val_rows: int | None = 256
    files: str = field(default=f"{sysconfig.get_path('stdlib')}/[a-r]*.py", metadata={"resume": "free"})
    """Text files. They may move between a stop and a resume."""


class ByteModel(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens):
        return self.head(self.gru(self.embedding(tokens))[0])


def into_sequences(batch):
    """One paragraph gives any number of sequences."""
    paragraphs = [list(text.encode()) for text in batch["text"]]
    return {
        "tokens": [own[at : at + CONTEXT + 1] for own in paragraphs for at in range(0, len(own) - CONTEXT, CONTEXT)]
    }


def loss(model, batch):
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    return {"loss": F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")}


def count(batch):
    return len(batch["tokens"]) * CONTEXT


def build(config):
    stream = (
        load_dataset("text", data_files=config.files, sample_by="paragraph", split="train", streaming=True)
        .filter(lambda row: not row["text"].lstrip().startswith("#"))
        .shuffle(seed=0)
        .map(into_sequences, batched=True, batch_size=100, remove_columns="text")
    )
    return trainer.Task(model=ByteModel(), train_data=stream, val_data="holdout", loss=loss, count=count)


if __name__ == "__main__":
    trainer.main(build, Settings)
