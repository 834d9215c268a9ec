"""All that a run trains: it sorts what `run.restore` is given into learners, optimizers and other objects."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint import tree
from trainer.checkpoint.reader import Checkpoint
from trainer.config import Config
from trainer.devices import hub_kernels
from trainer.errors import InputError
from trainer.lazy import deferred, deferred_models
from trainer.messages import listing
from trainer.parallel.buffers import held_still
from trainer.parallel.deepspeed import ONE_OPTIMIZER
from trainer.parallel.models import Models, plain_optimizer
from trainer.parallel.ranks import Ranks
from trainer.parallel.strategy import follow_replacements
from trainer.private.tensors import replaced
from trainer.task import Task
from trainer.training.frozen import FrozenModels
from trainer.training.helpers import helpers_of, place_helpers
from trainer.training.learner import Learner
from trainer.training.optim import take_up
from trainer.training.optimizer_state import OptimizerState, warn_of_unsaved
from trainer.training.schedulers import saved_state


class Learners:
    """Made before `accelerator.prepare`, and filled by `attach`."""

    def __init__(self, accelerator: Accelerator, task: Task, config: Config, ranks: Ranks) -> None:
        self._task, self._config = task, config
        self.all: list[Learner] = []
        self.optimizers: list[OptimizerState] = []
        self.extras: dict[str, Any] = {}
        """The other objects with a state_dict, which are saved as the main process has them."""
        self.models_by_name: set[str] = set()
        with ExitStack() as stack:
            self.models = stack.enter_context(closing(Models(accelerator, task.model, config, ranks)))
            self.frozen = FrozenModels(task, self.models)
            self._patches = stack.pop_all()

    def close(self) -> None:
        self._patches.close()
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
        helpers = helpers_of(self._task)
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
        placed = [backend.model for backend in self.models.backends]
        place_helpers(helpers, placed, self.models.accelerator.device)
        hub_kernels.choose_for_the_device(placed)
        self.all.append(Learner("", self.models.first, self._task.save_frozen))
        for name, thing in named.items():
            if isinstance(thing, nn.Module) and (backend := self._backend_for(name, thing, saved)):
                self.all.append(Learner(name, backend))
                self.models_by_name.add(name)
            elif name not in optimizers:
                self.extras[name] = thing
        for name, given in optimizers.items():
            self._gather_the_rest_of(name or "optimizer", plain_optimizer(given))
        for label, given in [*optimizers.items(), *((None, given) for given in unsaved)]:
            self.optimizers.append(state := OptimizerState(label, given, self.all, self._config))
            self._patches.enter_context(replaced(given, "add_param_group", state.add_param_group))
            self._patches.enter_context(replaced(state.plain, "add_param_group", state.add_param_group))
        for given in unsaved:
            warn_of_unsaved(given)
        self._refuse_copies()
        self.models.start([state.given for state in self.optimizers], shares_scale=not self.guard_affects_one_optimizer)

    def _backend_for(self, name: str, module: nn.Module, optimizers: list[Any]) -> Any:
        """None for a module that is neither prepared nor trained, or that is part of a model which has one."""
        if backend := self.models.backend_of(module):
            if backend in self.frozen.backends.values():
                raise InputError(f"{name} is given to run.restore and is frozen, so never saved. Choose one of the two")
            return None if any(learner.backend is backend for learner in self.all) else backend
        own = set(module.parameters()) - self._parameters()
        trained = any(not own.isdisjoint(group["params"]) for o in optimizers for group in o.param_groups)
        prepared = own and getattr(module, "_is_accelerate_prepared", False)
        return self.models.take_as_it_is(module) if trained or prepared else None

    def _parameters(self) -> set[Tensor]:
        return {parameter for learner in self.all for parameter in learner.backend.parameters.values()}

    def _gather_the_rest_of(self, name: str, optimizer: Any) -> None:
        """What an optimizer trains is saved with it, even if no named model holds it."""
        for number, backend in enumerate(self.models.backends):
            if backend.is_trained_by(optimizer) and all(learner.backend is not backend for learner in self.all):
                self.all.append(Learner(f"{name}.model{number}", backend))
        if any(
            not learner.backend.keeps_gradients and learner.backend.is_trained_by(optimizer) for learner in self.all
        ):
            if optimizer not in map(plain_optimizer, self.models.optimizers):
                raise InputError(ONE_OPTIMIZER)
            return
        known, holder = self._parameters(), nn.Module()
        loose = [
            parameter for group in optimizer.param_groups for parameter in group["params"] if parameter not in known
        ]
        if loose:
            holder._parameters.update({str(number): parameter for number, parameter in enumerate(loose)})
            self.all.append(Learner(f"{name}.parameters", self.models.take_as_it_is(holder)))

    def _refuse_copies(self) -> None:
        for name, extra in self.extras.items():
            tree.encode(saved_state(extra), name, tensors := dict[str, Tensor]())
            self.first.backend.refuse_a_copy(name, [tuple(tensor.shape) for tensor in tensors.values()])
        for learner in self.all[1:]:
            if not learner.optimizers:
                self.first.backend.refuse_a_copy(learner.name, list(learner.backend.shapes.values()))

    def start_averages(self, checkpoint: Checkpoint | None) -> None:
        for learner in self.all if self._config.ema else ():
            if learner.optimizers:
                learner.start_average(self._config.ema, checkpoint)

    def take_up_unfrozen(self) -> None:
        """A parameter that the loop has just unfrozen joins the launch's exchange, the checkpoints and an optimizer."""
        for learner in self.all:
            if names := learner.take_up_unfrozen():
                parameters = {name: p for name, p in learner.backend.parameters.items() if name in names}
                idle = {n: p for n, p in parameters.items() if not any(o.holds(p) for o in self.optimizers)}
                if idle and not any(take_up(state.plain, idle) for state in learner.optimizers):
                    raise InputError(
                        f"{listing(list(idle), 3)} became trainable, and no optimizer holds it. Give it to your "
                        "optimizer at the start, or with optimizer.add_param_group when you unfreeze it"
                    )

    def begin_step(self) -> None:
        self.take_up_unfrozen()
        for learner in self.all:
            learner.backend.buffers.remember()

    def begin_micro_batch(self, index: int) -> None:
        self.take_up_unfrozen()
        for learner in self.all:
            learner.backend.buffers.begin_micro_batch(index)

    def end_step(self, step: int) -> None:
        self.models.end_step()
        self.release()
        for learner in self.all:
            if learner.average:
                learner.average.update(step)

    def release(self) -> None:
        for backend in self.models.backends:
            backend.release()

    @contextmanager
    def evaluating(self, alone: bool) -> Iterator[nn.Module]:
        """Every model has its averaged weights. This gives the first."""
        with ExitStack() as stack:
            first, *_ = [stack.enter_context(learner.evaluating(alone)) for learner in self.all]
            for backend in self.frozen.backends.values():
                stack.enter_context(backend.evaluating(alone))
            stack.enter_context(held_still([learner.backend.model for learner in self.all]))
            yield first
