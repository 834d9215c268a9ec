"""All that a run trains: it sorts what `run.restore` is given into learners, optimizers and other objects."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer import tree
from trainer.checkpoint.named_state import NamedState, saved_state
from trainer.checkpoint.reader import Checkpoint
from trainer.config import Config
from trainer.devices import hub_kernels
from trainer.errors import InputError, listing
from trainer.lazy import deferred, deferred_models
from trainer.parallel.buffers import held_still
from trainer.parallel.deepspeed_plugin import ONE_OPTIMIZER
from trainer.parallel.models import Models
from trainer.parallel.optimizer import PreparedOptimizer, follow_replacements, plain_optimizer
from trainer.parallel.ranks import Ranks
from trainer.private.accelerator import is_prepared
from trainer.private.modules import module_holding
from trainer.task import Task
from trainer.training.frozen import FrozenModels
from trainer.training.helpers import helpers_of, place_helpers, saved_modules
from trainer.training.learner import Learner
from trainer.training.optim import take_up
from trainer.training.trained_optimizer import TrainedOptimizer, refuse_unsaved


class Learners:
    """Made before `accelerator.prepare`, and filled by `attach`."""

    def __init__(self, models: Models, task: Task, config: Config) -> None:
        self.models, self._task, self._config = models, task, config
        self.frozen = FrozenModels(task, models)
        self.all: list[Learner] = []
        self.optimizers: list[TrainedOptimizer] = []
        self.extras: dict[str, Any] = {}
        """The other objects with a state_dict, which are saved as the main process has them."""

    def close(self) -> None:
        for state in self.optimizers:
            if isinstance(state.given, PreparedOptimizer):
                state.given.on_new_group = None
        for learner in self.all:
            learner.optimizers.clear()  # a cycle would keep their state on the device until Python collects it

    @property
    def first(self) -> Learner:
        return self.all[0]

    @property
    def guard_affects_one_optimizer(self) -> bool:
        """Whether the first optimizer's step is all that the guard's answer decides."""
        return len(self.optimizers) == len(self.all) == 1 and not self.extras

    def attach(self, model: nn.Module, optimizer: Any, named: dict[str, Any]) -> None:
        for name, thing in named.items():
            if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                raise InputError(f"{name}, given to run.restore, needs the methods state_dict and load_state_dict")
        helpers, modules = helpers_of(self._task), saved_modules(self._task)
        named = {name: module for name, module in modules.items() if module not in named.values()} | named
        for module in (*named.values(), *helpers):  # what was not sharded
            if isinstance(module, nn.Module):
                deferred_models.make_whole(module)
        deferred.settle()
        optimizers = {"": optimizer} | {name: thing for name, thing in named.items() if isinstance(thing, Optimizer)}
        saved = [plain_optimizer(given) for given in optimizers.values()]
        unsaved = [given for given in self.models.optimizers if plain_optimizer(given) not in saved]
        for plain in saved:
            follow_replacements(plain)
        self.models.attach_first(model)
        placed = [strategy.model for strategy in self.models.strategies]
        place_helpers(helpers, placed, self.models.accelerator.device)
        self.models.train_with_the_first(list(modules.values()))
        hub_kernels.choose_for_the_device(placed)
        self.all.append(Learner("", self.models.first, self._task.save_frozen))
        for name, thing in named.items():
            if isinstance(thing, nn.Module) and (strategy := self._strategy_for(name, thing, saved)):
                self.all.append(Learner(name, strategy))
            elif name not in optimizers:
                self.extras[name] = thing
        for name, given in optimizers.items():
            self._gather_the_rest_of(name or "optimizer", plain_optimizer(given))
        for label, given in [*optimizers.items(), *((None, given) for given in unsaved)]:
            self.optimizers.append(state := TrainedOptimizer(label, given, self.all, self._config.lr))
            if isinstance(given, PreparedOptimizer):
                given.on_new_group = state.add_group
        for given in unsaved:
            refuse_unsaved(given)
        self._refuse_copies()
        self.models.start([state.given for state in self.optimizers], shares_scale=not self.guard_affects_one_optimizer)

    def _strategy_for(self, name: str, module: nn.Module, optimizers: list[Any]) -> Any:
        """None for a module that is neither prepared nor trained, or that is part of a model which has one."""
        if strategy := self.models.strategy_for(module):
            if strategy in self.frozen.strategies.values():
                raise InputError(f"{name} is given to run.restore and is frozen, so never saved. Choose one of the two")
            return None if any(learner.strategy is strategy for learner in self.all) else strategy
        own = set(module.parameters()) - self._parameters()
        trained = any(not own.isdisjoint(group["params"]) for o in optimizers for group in o.param_groups)
        prepared = own and is_prepared(module)
        return self.models.add_unprepared(module) if trained or prepared else None

    def _parameters(self) -> set[Tensor]:
        return {parameter for learner in self.all for parameter in learner.strategy.parameters.values()}

    def _gather_the_rest_of(self, name: str, optimizer: Any) -> None:
        """What an optimizer trains is saved with it, even if no named model holds it."""
        for number, strategy in enumerate(self.models.strategies):
            if strategy.is_trained_by(optimizer) and all(learner.strategy is not strategy for learner in self.all):
                self.all.append(Learner(f"{name}.model{number}", strategy, is_exported=False))
        if any(
            not learner.strategy.keeps_gradients and learner.strategy.is_trained_by(optimizer) for learner in self.all
        ):
            if optimizer not in map(plain_optimizer, self.models.optimizers):
                raise InputError(ONE_OPTIMIZER)
            return
        known = self._parameters()
        loose = [
            parameter for group in optimizer.param_groups for parameter in group["params"] if parameter not in known
        ]
        if loose:
            holder = self.models.add_unprepared(module_holding(loose))
            self.all.append(Learner(f"{name}.parameters", holder, is_exported=False))

    def _refuse_copies(self) -> None:
        for name, extra in self.extras.items():
            tree.encode(saved_state(extra), name, tensors := dict[str, Tensor]())
            self.first.strategy.refuse_a_copy(name, [tuple(tensor.shape) for tensor in tensors.values()])
        for learner in self.all[1:]:
            if not learner.optimizers:
                self.first.strategy.refuse_a_copy(learner.name, list(learner.strategy.shapes.values()))

    def named_state(self, ranks: Ranks, parts: dict[str, Any]) -> NamedState:
        saved = [optimizer for optimizer in self.optimizers if optimizer.is_saved]
        return NamedState(ranks, self.models.accelerator.device, self.all, saved, self.extras, parts)

    def start_averages(self, checkpoint: Checkpoint | None) -> None:
        for learner in self.all if self._config.ema else ():
            if learner.optimizers:
                learner.start_average(self._config.ema, checkpoint)

    def take_up_unfrozen(self) -> None:
        """A parameter that the loop has just unfrozen joins the launch's exchange, the checkpoints and an optimizer."""
        for state in self.optimizers:
            state.check_new_groups()
        for learner in self.all:
            if names := learner.take_up_unfrozen():
                parameters = {name: p for name, p in learner.strategy.parameters.items() if name in names}
                idle = {n: p for n, p in parameters.items() if not any(o.holds(p) for o in self.optimizers)}
                if idle and not any(take_up(state.plain, idle) for state in learner.optimizers):
                    raise InputError(
                        f"{listing(list(idle), 3)} became trainable, and no optimizer holds it. Give it to your "
                        "optimizer at the start, or with optimizer.add_param_group when you unfreeze it"
                    )

    def begin_step(self) -> None:
        self.take_up_unfrozen()
        for learner in self.all:
            learner.strategy.buffers.remember()

    def begin_micro_batch(self, index: int) -> None:
        self.take_up_unfrozen()
        for learner in self.all:
            learner.strategy.buffers.begin_micro_batch(index)

    def end_step(self, step: int) -> None:
        self.models.end_step()
        self.release()
        for learner in self.all:
            if learner.average:
                learner.average.update(step)

    def release(self) -> None:
        for strategy in self.models.strategies:
            strategy.release()

    @contextmanager
    def looking(self) -> Iterator[nn.Module]:
        """For a forward pass with the weights as they are. This gives the first model."""
        with ExitStack() as stack:
            first, *_ = [stack.enter_context(strategy.looking()) for strategy in self.models.strategies]
            yield first

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        """Every model has its averaged weights. This gives the first."""
        with ExitStack() as stack:
            first, *_ = [stack.enter_context(learner.evaluating(alone)) for learner in self.all]
            for strategy in self.frozen.strategies.values():
                stack.enter_context(strategy.evaluating(alone))
            stack.enter_context(held_still([learner.strategy.model for learner in self.all]))
            yield first
