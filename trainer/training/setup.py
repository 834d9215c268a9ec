"""From a config and a `build` to a task that is ready to train."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from trainer.checkpoint.adapter import with_adapter_files
from trainer.checkpoint.library_files import with_library_files
from trainer.config import Config, flag
from trainer.data.examples import make_examples
from trainer.data.indexed import Rows
from trainer.data.loaders import without_loaders
from trainer.data.opening import Data, Single, StreamReader, fingerprints, open_data
from trainer.data.orders import steps_of_epochs, training_jobs
from trainer.data.placement import to_device
from trainer.devices import hub_kernels
from trainer.devices.device import default_device
from trainer.errors import InputError, listing, suggestion
from trainer.lazy.deferred_models import refuse_meta
from trainer.parallel.buffers import held_still
from trainer.report.directions import direction_of
from trainer.rules import current_rules
from trainer.seeding import derive, seed_globals, watching_for_draws
from trainer.speed.estimates import compiles_by_default
from trainer.task import Build, Earlier, Hints, Task
from trainer.training.frozen import check_frozen, freeze
from trainer.training.helpers import check_modules, helpers_of, trained_modules
from trainer.training.loss import Loss
from trainer.training.own_loss import with_the_models_loss
from trainer.training.readiness import keep_in_fp32, set_train_mode


@dataclass
class Setup:
    task: Task
    config: Config
    train: Data
    val: dict[str, Single]
    """By name. A task's only set has the empty name."""
    loss: Loss
    """The task's, whatever has been put in its place since."""
    is_seeded: bool
    """Whether `build` has drawn from the generators that were seeded for it."""

    @property
    def hints(self) -> Hints:
        return self.task._hints

    def fingerprints(self) -> dict[str, Any]:
        by_length = bool(self.config.group_by_length or self.config.batch_tokens)
        return fingerprints(self.train, self.val, by_length) | dict(self.hints.fingerprints)


def set_up(
    build: Build | Task,
    config: Config,
    earlier: Earlier | None,
    accumulation: int = 1,
    processes: int = 1,
    as_stream: StreamReader = None,
    once_opened: Callable[[Config, Data, dict[str, Single]], None] | None = None,
) -> Setup:
    seed_globals(derive(config.seed, "build"), default_device())  # a `build` may make its weights on the device
    config = replace(config)  # a user's `build` may fill in settings
    with hub_kernels.unless_asked_for(), watching_for_draws(default_device()) as draws:
        task = build if isinstance(build, Task) else config._build_with(build, earlier)
    if not isinstance(task, Task):
        raise InputError(f"build returned a {type(task).__name__}. Let it return a trainer.Task")
    config = task._hints.config or config
    if not isinstance(task.model, nn.Module):
        raise InputError(f"the task's model is a {type(task.model).__name__}. Give it an nn.Module")
    task, config = without_loaders(task, config)
    if not task._hints.is_tested:
        task = replace(task, assets=with_library_files(task.model, task.collate, task.assets))
    task = with_the_models_loss(task)
    check_frozen(task)
    check_modules(task)
    for model in (task.model, *task.frozen.values()):
        refuse_meta(model)
    hub_kernels.drop_unless_asked_for([task.model, *task.frozen.values(), *helpers_of(task)])
    _make_ready(task, config)
    train, val = open_data(task, as_stream, config)
    if once_opened:
        once_opened(config, train, val)
    if config.batch_tokens and config.epochs and isinstance(train, Rows):
        config = replace(config, steps=steps_of_epochs(task, train, config), epochs=None)
    _refuse_unusable_evaluation(task, config, list(val))
    resolved = config._resolved(accumulation, processes, len(train) if isinstance(train, Rows) else None)
    if resolved.compile is None:
        resolved.compile = compiles_by_default(task, resolved)
    if resolved.compile:
        task = replace(task, collate=task._hints.collate_of_one_shape or task.collate)
    freeze(task)
    _materialise(task, train, resolved)
    assets = with_adapter_files(task.model, task.assets)
    loss = Loss(task, resolved)
    return Setup(replace(task, loss=loss, assets=assets), resolved, train, val, loss, bool(draws))


def _make_ready(task: Task, config: Config) -> None:
    if current_rules().readies_weights and not task._hints.is_tested:
        has_autocast = config.precision in ("bf16", "fp16") and default_device().type != "cpu"
        for model in (task.model, *trained_modules(task).values()):
            set_train_mode(model)
            keep_in_fp32(model, has_autocast and model is task.model)
    elif not task.model.training:
        task.model.train()


def _refuse_unusable_evaluation(task: Task, config: Config, sets: list[str]) -> None:
    if (task.outputs is None) != (task.metrics is None):
        raise InputError("the task's outputs and metrics go together: one collects what the other scores. Give both")
    if not sets and (config.patience is not None or task.metrics is not None):
        needs = "the task's metrics need" if task.metrics else "--patience needs"
        raise InputError(f'{needs} validation data. Give the task val_data, which may be "holdout"')
    name = config.monitor.rpartition(":")[2].removeprefix("val/")
    for setting in ("monitor", "val_rows"):
        if not sets and config._is_given(setting):
            current_rules().refuse(
                f'{flag(setting)} needs validation data. Give the task val_data, which may be "holdout", or drop the '
                "flag"
            )
    if direction_of(config.monitor) is None:
        current_rules().refuse(
            f"--monitor {name} does not tell whether lower or higher is better."
            f"{suggestion(name, ('loss', 'accuracy'))} Give min:{name} or max:{name}"
        )
    if len(sets) > 1 and name != "loss" and name.partition("/")[0] not in sets:
        choices = " or ".join(f"{set_name}/{name.rpartition('/')[2]}" for set_name in sets)
        raise InputError(f"--monitor {name} does not name one of the validation sets. Give {choices}")


def _materialise(task: Task, train: Data, config: Config) -> None:
    """Lazy layers learn their shapes from two examples, so the first weights do not depend on the launch."""

    def lazy() -> list[str]:
        tensors = (*task.model.named_parameters(), *task.model.named_buffers())
        return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]

    if not lazy():
        return
    norms = [m for m in task.model.modules() if isinstance(m, LazyModuleMixin) and hasattr(m, "reset_running_stats")]
    config = config._in_plain_batches(2, 2)
    job, _ = next(training_jobs(task, train, config, None))
    loaded = make_examples(task, train, config, training=True)[job]
    if loaded.error:
        raise loaded.error
    device = next(itertools.chain(task.model.parameters(), task.model.buffers())).device
    seed_globals(derive(config.seed, "lazy"), device)
    with held_still([task.model]):
        task.loss(task.model, to_device(loaded.batches[0], device))
    for norm in norms:
        norm.reset_running_stats()  # type: ignore[operator]
    if names := lazy():
        raise InputError(f"{listing(names, 3)} is lazy, and the loss did not reach it. Give that layer its sizes")
