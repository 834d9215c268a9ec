"""One model on a mixture: a stream of code, and a small indexed set of sums that repeats.

accelerate launch examples/mixture.py --steps 500
accelerate launch examples/mixture.py --steps 1000 --sums 3 --allow-change

The second command goes on with more of the sums. TensorBoard has each source's rows and epochs under data/, and its
validation loss under val/.
"""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset
from mapped_stream import ByteModel, count, into_sequences, loss

import trainer


@dataclass
class Settings(trainer.Config):
    out: Path = Path("runs/mixture")
    lr: float = 5e-3
    val_rows: int | None = 256
    sums: float = 1.0
    """The weight of the sums, beside the code's 3."""


def build(config):
    code = trainer.source(f"{sysconfig.get_path('stdlib')}/[a-c]*.py")
    sums = Dataset.from_dict({"text": ["".join(f"{a}+{b}={a + b} " for b in range(40)) for a in range(100)]})
    sources = {
        name: rows.map(into_sequences, batched=True, batch_size=20, remove_columns="text")
        for name, rows in {"code": code, "sums": sums}.items()
    }
    return trainer.Task(
        model=ByteModel(),
        train_data=trainer.mix(sources, weights={"code": 3, "sums": config.sums}),
        val_data="holdout",
        loss=loss,
        count=count,
    )


if __name__ == "__main__":
    trainer.main(build, Settings)
