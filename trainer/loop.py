"""The training loop. It uses public names only, so that you can copy it and make it yours."""

import math
from collections.abc import Callable
from typing import Any

from trainer import Config, Result, Run, Task, learning_rate, make_accelerator, make_optimizer


def train(build: Callable[[Any], Task] | Task, config: Config) -> Result:
    """Train the task that `build(config)` returns, or resume it from `config.out`."""
    accelerator = make_accelerator(config)
    with Run(accelerator, build, config, low_memory=True) as run:  # not for a loop that keeps old gradients
        task, config = run.task, run.config
        model, optimizer = accelerator.prepare(task.model, make_optimizer(task, config))
        step = run.restore(model, optimizer)  # name here anything else that has a state_dict
        parameters = list(model.parameters())
        # Accelerate averages over micro-batches and processes. Undo that, and divide by the true count.
        shares = accelerator.gradient_accumulation_steps * accelerator.num_processes

        # Between steps: the checkpoint, then the evaluation. On a signal it saves and raises Stopped.
        while run.continues(step, run.evaluate):
            lr = learning_rate(step, config)
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]

            micro_batches, count = next(run.batches)  # count: examples or tokens in the global batch
            for index, batch in micro_batches:
                run.seed(step, index)  # dropout follows the micro-batch, whichever process runs it
                with accelerator.accumulate(model):
                    sums = task.loss(model, batch)
                    accelerator.backward(sums["loss"] * (shares / max(count, 1)))
                run.add(sums)

            grad_norm = accelerator.clip_grad_norm_(parameters, config.clip or math.inf)
            if run.guard(grad_norm):  # a non-finite step changes nothing, on any process
                optimizer.step()
            optimizer.zero_grad()
            step = run.advance(count)

            if run.due(step, config.log_every):
                run.log(step, {"train/lr": lr})
            if run.due(step, config.save_every) or run.wants_save:  # after --save-minutes
                run.save(step)

        return run.finish(step)
