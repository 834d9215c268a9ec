"""What `processes` starts: python -m benchmarks.whole_runs WHAT DATA. Each imports only what its user would."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers, workloads


def leave_at_the_second_step(loss: Any) -> Any:
    calls = iter([False, True])
    return lambda model, batch: os._exit(0) if next(calls) else loss(model, batch)


def main(what: str, data: Path) -> None:
    if what == "ours":
        import trainer
        from trainer.recipes.lm import task as lm
        from trainer.recipes.lm.config import LMConfig

        config = LMConfig(data=str(data / "tinyshakespeare.txt"), context=64, batch_size=12)
        sys.argv[1:] = []
        trainer.main(lambda *given: replace(lm.build(*given), loss=leave_at_the_second_step(lm.loss)), config)
    elif what in peers.PEERS:
        work = workloads.gpt(data)
        peers.PEERS[what](replace(work, loss=leave_at_the_second_step(work.loss)), 0)
    else:
        (train, val), model = workloads.characters(data), workloads.GPT2Style()
        peers.plain(peers.Work(model, train, 12, workloads.mean_loss, steps=2000), 0)
        with torch.no_grad():
            parts = zip(*(tensor.to(peers.DEVICE).split(128) for tensor in val.tensors), strict=True)
            print(sum(workloads.mean_loss(model, part).item() * len(part[0]) for part in parts) / len(val))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
