"""An Optuna study of the rate and the width, with pruning. After a kill, the same command goes on in the same trial.

python examples/tuning/study.py
tensorboard --logdir runs/study    # HParams has a row for each trial
"""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path

import optuna
import torch
import torch.nn.functional as F
from optuna.trial import TrialState

import trainer


@dataclass
class Settings(trainer.Config):
    width: int = 32


def build(config):
    inputs = torch.randn(2000, 8)
    return trainer.Task(
        model=torch.nn.Sequential(torch.nn.Linear(8, config.width), torch.nn.GELU(), torch.nn.Linear(config.width, 2)),
        train_data=torch.utils.data.TensorDataset(inputs, (inputs[:, 0] * inputs[:, 1] > 0).long()),
        val_data="holdout",
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )


def train(trial, config):
    """The trainer's loop, with an evaluation that reports to the trial."""
    accelerator = trainer.make_accelerator(config)
    with trainer.Run(accelerator, build, config) as run:
        task, config = run.task, run.config
        model, optimizer = accelerator.prepare(task.model, trainer.make_optimizer(task, config))
        step = run.restore(model, optimizer)
        for line in map(json.loads, (config.out / "metrics.jsonl").read_text().splitlines()):
            if line.get("val/loss") is not None:  # from before a kill
                trial.report(line["val/loss"], line["step"])

        def evaluate(step):
            trial.report(run.evaluate(step)["val/loss"], step)
            if trial.should_prune() and step < config.steps:
                raise optuna.TrialPruned

        while run.continues(step, evaluate):
            for group in optimizer.param_groups:
                group["lr"] = trainer.learning_rate(step, config) * group["lr_scale"]
            micro_batches, count = next(run.batches)
            for index, batch in micro_batches:
                run.seed(step, index)
                with accelerator.accumulate(model):
                    sums = task.loss(model, batch)
                    accelerator.backward(sums["loss"] * (accelerator.gradient_accumulation_steps / count))
                run.add(sums)
            if run.guard(accelerator.clip_grad_norm_(model.parameters(), config.clip or math.inf)):
                optimizer.step()
            optimizer.zero_grad()
            step = run.advance(count)
            if run.due(step, config.log_every):
                run.log(step)
        return run.finish(step).metrics["val/loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        storage=f"sqlite:///{options.out / 'study.db'}",
        study_name="study",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        load_if_exists=True,
    )
    for killed in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(killed.number, state=TrialState.FAIL)

    def objective(trial):
        settings = {"lr": trial.suggest_float("lr", 1e-4, 1, log=True), "width": trial.suggest_int("width", 4, 64)}
        out, every = options.out / f"trial-{done}", options.steps // 4
        return train(trial, Settings(out=out, steps=options.steps, eval_every=every, **settings))

    while (done := len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]))) < options.trials:
        # The seed and the folder follow the trials that have ended. So one that was killed comes again, and resumes.
        study.sampler = optuna.samplers.TPESampler(seed=done, constant_liar=False)
        study.optimize(objective, n_trials=1)
    print(f"the best loss is {study.best_value:.4f}, with {study.best_params}")


if __name__ == "__main__":
    main()
