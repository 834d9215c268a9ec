"""checkpoint/ saves and restores named state for a loop that uses nothing else of ours."""

import random
import sys

import pytest
import torch
from accelerate import Accelerator
from harness import checkpoints, run
from torch import nn

from trainer import InputError
from trainer.checkpoint.checkpointer import Checkpointer
from trainer.checkpoint.model_state import ModelState
from trainer.checkpoint.named_state import NamedState
from trainer.checkpoint.optimizer_state import OptimizerState
from trainer.checkpoint.store import Store
from trainer.parallel.ranks import Ranks
from trainer.parallel.single import Single
from trainer.private.accelerator import AccelerateState


def plain_loop(folder, steps, save=lambda checkpointer, step: checkpointer.save(step, {}), name="scheduler"):
    with AccelerateState().installed():
        accelerator, ranks = Accelerator(cpu=True), Ranks()
        torch.manual_seed(0)
        random.seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        (strategy := Single(accelerator, model, ranks)).attach(model)
        models = [ModelState("", strategy)]
        state = NamedState(
            ranks, accelerator.device, models, [OptimizerState("", optimizer, models)], {name: scheduler}
        )
        with Checkpointer(state, Store(folder / "checkpoints"), keep=2) as checkpointer:
            if checkpoint := checkpointer.newest():
                checkpointer.load(checkpoint)
                state.restore_switches_and_generators()
            for step in range(checkpointer.saved_step + 1, steps + 1):
                accelerator.backward((model(torch.randn(8, 3)) - random.random()).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                save(checkpointer, step)
        return model.state_dict()


def test_a_plain_accelerate_loop_resumes_bit_for_bit(tmp_path_factory):
    whole, halves = tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b")
    plain_loop(halves, 3)
    torch.testing.assert_close(plain_loop(halves, 7), plain_loop(whole, 7), rtol=0, atol=0)
    assert checkpoints(halves) == [6, 7]
    with pytest.raises(InputError, match="lacks rates and has no place here for scheduler"):
        plain_loop(halves, 8, name="rates")


def test_an_interim_checkpoint_goes_with_the_next_one_unless_it_is_the_best_also_after_a_resume(tmp_path):
    def save(checkpointer, step):
        checkpointer.save(step, {}, is_interim=step % 4 != 0, best=2 if step > 2 else None)

    plain_loop(tmp_path, 10, save)
    assert checkpoints(tmp_path) == [2, 4, 8, 10]
    plain_loop(tmp_path, 13, save)
    assert checkpoints(tmp_path) == [2, 8, 12, 13]


@pytest.mark.slow
def test_it_loads_nothing_of_a_run():
    program = (
        "import sys, trainer.checkpoint.checkpointer\nprint(*(name for name in sys.modules if 'trainer.' in name))"
    )
    loaded = {name.split(".")[1] for name in run(sys.executable, "-c", program).split() if name.startswith("trainer.")}
    assert "checkpoint" in loaded and not loaded & {"run", "training", "report", "loop", "data"}
