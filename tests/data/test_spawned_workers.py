"""Workers that are spawned and not forked, as on macOS, on Windows and from Python 3.14 on."""

import multiprocessing
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import toy
from harness import assert_identical, run

from trainer import Config, InputError
from trainer.data import shipping, workers
from trainer.data.examples import make_examples
from trainer.data.opening import open_data

SCRIPT = """
import multiprocessing, sys
from dataclasses import dataclass
from pathlib import Path
import datasets, torch, trainer

@dataclass
class Batch:
    x: torch.Tensor

def build(config):
    scale = torch.tensor(0.1)
    rows = datasets.Dataset.from_dict({"n": list(range(40))})
    return trainer.Task(
        model=torch.nn.Linear(1, 1),
        train_data=rows.to_iterable_dataset(4).map(lambda row: {"n": row["n"] + 1}),
        transform=lambda row: row["n"] * scale + torch.rand(1),
        collate=lambda rows: Batch(torch.stack(rows)),
        count=lambda batch: len(batch.x),
        loss=lambda model, batch: {"loss": model(batch.x).square().sum()},
    )

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    for count in (0, 1):
        trainer.train(build, trainer.Config(out=Path(str(count)), steps=8, batch_size=8, log_every=1, workers=count))
"""


@pytest.mark.slow
def test_lambdas_closures_and_the_scripts_own_classes_reach_them(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run(sys.executable, "train.py", cwd=tmp_path)
    assert_identical(tmp_path / "1", tmp_path / "0")


@pytest.mark.parametrize(
    ("transform", "script", "reason"),
    [
        (lambda row: row, "if __name__ == '__main__': train()", None),
        (lambda row, lock=threading.Lock(): row, "if __name__ == '__main__': train()", "cannot pickle '_thread.lock'"),  # noqa: B008
        (None, "train()", "each would run train.py again"),
    ],
)
def test_a_gpus_default_workers_are_left_out_where_they_could_not_start(
    transform, script, reason, tmp_path, monkeypatch, capsys
):
    (tmp_path / "train.py").write_text(script)
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(tmp_path / "train.py")))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "spawn")
    monkeypatch.setattr(workers, "usable_cores", lambda: 8)
    data = open_data(task := toy.regression(transform=transform))[0]
    count = workers.worker_count(
        make_examples(task, data, Config(), training=True), data, Config(), torch.device("cuda")
    )
    assert (count == 0 and reason in capsys.readouterr().out) if reason else count == 4


def test_workers_that_were_asked_for_and_cannot_start_name_the_cause():
    with pytest.raises(InputError, match=r"_thread.lock.*--workers 0"):
        multiprocessing.get_context("spawn").Process(target=print, args=(shipping.Shipped(threading.Lock()),)).start()
