"""What `processes` starts: python -m benchmarks.whole_runs WHAT DATA [STEPS]. Each imports only what its user would."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers, tuned, workloads


def leave_at_the_second_step(loss: Any) -> Any:
    calls = iter([False, True])
    return lambda model, batch: os._exit(0) if next(calls) else loss(model, batch)


def main(what: str, data: Path, *steps: str) -> None:
    if what == "ours":
        import trainer
        from trainer.recipes.lm import task as lm
        from trainer.recipes.lm.config import LMConfig

        config = LMConfig(data=str(data / "tinyshakespeare.txt"), context=64, batch_size=12, optimizer="adamw")
        sys.argv[1:] = []
        trainer.main(lambda *given: replace(task := lm.build(*given), loss=leave_at_the_second_step(task.loss)), config)
    elif what in peers.PEERS:
        work = workloads.gpt(data)
        peers.PEERS[what](replace(work, loss=leave_at_the_second_step(work.loss)), 0)
    else:
        torch.manual_seed(0)
        print({"tuned image": tuned.cifar_accuracy, "tuned lm": tuned.shakespeare_loss}[what](data, int(*steps)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
