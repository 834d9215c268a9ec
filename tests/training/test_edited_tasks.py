"""A script is edited between two starts, or has a mistake that shows late."""

from dataclasses import replace

import pytest
import torch
from harness import checkpoints, curve
from torch import nn

import trainer
from trainer import Config, InputError

INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


def mlp(width=8, *more):
    return nn.Sequential(nn.Linear(4, width), *more, nn.Linear(width, 1))


def task(model=mlp, **changes):
    def loss(model, batch):
        error = (model(batch[0]) - batch[1]).square().sum()
        return {"loss": error, "aux_loss": error}

    data = torch.utils.data.TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))
    return lambda _: trainer.Task(model=model(), train_data=data, val_data="holdout", loss=loss, **changes)


EDITS = {
    "wider": lambda: mlp(16),
    "narrower": lambda: mlp(4),
    "deeper": lambda: nn.Sequential(*mlp(), nn.Linear(1, 1)),
    "renumbered": lambda: mlp(8, nn.Dropout()),
    "flat": lambda: nn.Linear(4, 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_finished_run_refuses_another_model(edit, tmp_path):
    trainer.train(task(), config := Config(out=tmp_path / "run", steps=2))
    with pytest.raises(InputError, match=r"is of another model.*another --out"):
        trainer.train(task(EDITS[edit]), config)
    assert trainer.train(task(EDITS[edit]), replace(config, out=tmp_path / "other")).step == 2


def test_a_resume_refuses_another_optimizer_of_the_tasks_own(tmp_path):
    trainer.train(task(), config := Config(out=tmp_path / "run", steps=2))
    with_sgd = task(optimizer=lambda model, config: torch.optim.SGD(model.parameters(), config.lr))
    with pytest.raises(InputError, match=r"state of AdamW, and the optimizer is now SGD.*--init-from"):
        trainer.train(with_sgd, replace(config, steps=4, allow_change=True))
    assert trainer.train(with_sgd, replace(config, init_from=config.out, out=tmp_path / "other")).step == 2


@pytest.mark.parametrize("mistake", [lambda _: {"loss": 1.0}, lambda outputs: outputs["other"]], ids=["name", "key"])
def test_a_mistake_in_the_metrics_costs_no_step(mistake, tmp_path):
    def scored(metrics):
        return task(outputs=lambda model, batch: {"guess": model(batch[0])}, metrics=metrics)

    config, sound = Config(out=tmp_path / "run", steps=6, eval_every=3), scored(lambda _: {"one": 1.0})
    with pytest.raises((InputError, KeyError)):
        trainer.train(scored(mistake), config)
    assert checkpoints(config.out) == [3]
    mended, reference = (trainer.train(sound, own) for own in (config, replace(config, out=tmp_path / "other")))
    assert mended.metrics["val/loss"] == reference.metrics["val/loss"]


@pytest.mark.parametrize("monitor, best", [("aux_loss", min), ("min:aux_loss", min), ("max:aux_loss", max)])
def test_a_further_loss_is_minimised_unless_told_otherwise(monitor, best, tmp_path):
    trainer.train(task(), Config(out=tmp_path, steps=4, eval_every=1, monitor=monitor))
    values = curve(tmp_path, "val/aux_loss")
    assert trainer.load(tmp_path, "best").step == 1 + values.index(best(values)) and len(set(values)) == 4


def test_blocks_may_be_bare_sequences(tmp_path):
    def stack():
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in range(2)), nn.Linear(4, 1))

    config = Config(out=tmp_path / "plain", steps=3, optimizer="fast-muon")
    recomputing = replace(config, out=tmp_path / "recomputed", activation_checkpointing=True)
    plain, recomputed = (trainer.train(task(stack), own).model.state_dict() for own in (config, recomputing))
    torch.testing.assert_close(plain, recomputed, rtol=0, atol=0)


def test_a_loop_without_restore_is_named(tmp_path):
    config = Config(out=tmp_path, steps=1)
    with (
        pytest.raises(InputError, match=r"run.restore"),
        trainer.Run(trainer.make_accelerator(config), task(), config) as run,
    ):
        run.add({"loss": torch.ones(())})
        run.guard(torch.ones(()))
