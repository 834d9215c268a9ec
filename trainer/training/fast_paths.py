"""Chooses a run's fast paths. Each is tried against the plain way, and one that fails or differs is left out."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from trainer.messages import say
from trainer.parallel.ranks import Ranks
from trainer.report.flops import counting_flops
from trainer.scoped import replaced, setting
from trainer.speed.compiling import Compiler
from trainer.speed.estimates import is_bound_by_launches
from trainer.speed.graphs import GraphedLoss, has_graphs
from trainer.training.learners import Learners
from trainer.training.setup import Setup
from trainer.training.trial import Outcome, Trial

COMPILING, GRAPHS = "compiling", "CUDA graphs"
Path = Callable[[], AbstractContextManager[Any]]
# A second shape makes the compiler generalise, and it should do so from the same batches at every start.
_WARM_UP_BATCHES = 3
_FEW_ROWS = 2


class FastPaths:
    def __init__(self, setup: Setup, learners: Learners, compiler: Compiler, ranks: Ranks) -> None:
        self._setup, self._learners, self.compiler, self._ranks = setup, learners, compiler, ranks
        self._accelerator, self._hints = learners.models.accelerator, setup.hints
        self._taken = ExitStack()
        self.chosen: dict[str, bool] = {}
        """For each path that was considered, whether the run takes it."""
        self.flops: float | None = None
        """For each counted example or token, from the plain pass. Hooks cannot count in a compiled one."""

    def close(self) -> None:
        self._taken.close()

    def choose(self, trial: Trial | None, earlier: Mapping[str, bool], takes_new_ones: bool) -> None:
        """A path that the run has chosen `earlier` is not compared again. Without a trial, only compiling is taken."""
        offered = self._offered()
        self.chosen = {name: False for name in offered if not earlier.get(name, takes_new_ones or name == COMPILING)}
        if not (paths := {name: path for name, path in offered.items() if name not in self.chosen}):
            return
        batches = self._batches_of(trial) if trial else []
        plain = _attempt(lambda: self._plain_pass(trial, *batches[0])) if trial and batches else None
        has_twin = self._ranks.everywhere(isinstance(plain, Outcome))
        # A pure loss may have lacked memory for the plain pass. Any other may be meant to be called otherwise.
        can_run = has_twin or self._ranks.everywhere(self._hints.has_pure_loss and bool(batches))
        for name, path in paths.items():
            needs_a_twin = name != COMPILING and name not in earlier
            if trial and can_run and (has_twin or not needs_a_twin):
                twin = plain if has_twin and name not in earlier else None
                self.chosen[name] = self._tried(name, path, trial, batches, twin)
                continue
            self.chosen[name] = name == COMPILING
            if name == COMPILING:
                self._taken.enter_context(path())
            elif can_run:
                say(f"this run goes without {name}: the plain pass to compare it with has failed")

    def _batches_of(self, trial: Trial) -> list[tuple[Any, int]]:
        """Empty if they cannot be loaded, which the first step then explains."""
        config, hints = self._setup.config, self._hints
        size = min(config.micro_batch_size or 1, _FEW_ROWS) if self._takes_few_rows else config.micro_batch_size or 1
        found = _attempt(
            lambda: trial.batches(size, _WARM_UP_BATCHES if config.compile and not hints.has_pure_loss else 1)
        )
        return found if isinstance(found, list) else []

    @property
    def _takes_few_rows(self) -> bool:
        """Where no graph needs the real size, that keeps the plain way's memory low."""
        return self._hints.shapes_vary and not self._setup.config.compile

    def _plain_pass(self, trial: Trial, batch: Any, count: int) -> Outcome:
        with counting_flops(self._setup.task.model) as counts:
            outcome = trial.run(batch, count)
        self.flops = None if self._takes_few_rows else sum(counts) / max(count, 1) or None
        return outcome

    def _tried(self, name: str, path: Path, trial: Trial, batches: list[Any], plain: Outcome | None) -> bool:
        with ExitStack() as stack:

            def fault() -> str | None:
                stack.enter_context(path())
                outcome, *_ = [trial.run(*batch) for batch in batches]
                return outcome.difference_from(plain, self._tolerance) if plain else None

            if not (faults := list(filter(None, self._ranks.gather(_attempt(fault))))):
                self._taken.push(stack.pop_all())
                return True
        trial.free_memory()
        say(f"this run goes without {name}: {faults[0]}")
        return False

    @property
    def _tolerance(self) -> float:
        """A GPU's fp32 is TF32, with 10 bits."""
        weights = {parameter.dtype for parameter in self._setup.task.model.parameters()}
        is_full = self._accelerator.mixed_precision == "no" and weights.isdisjoint({torch.bfloat16, torch.float16})
        return 2e-2 if not is_full else 1e-3 if self._accelerator.device.type == "cpu" else 1e-2

    def _offered(self) -> dict[str, Path]:
        task, config, accelerator = self._setup.task, self._setup.config, self._accelerator
        paths = dict(self._hints.fast_paths) | ({COMPILING: self._compiled} if config.compile else {})
        # A graph would leave out the hooks of a wrapper, and the generator's state that recomputing reads.
        is_plain = self._learners.models.strategy_name == "single" and not config.activation_checkpointing
        can_replay = has_graphs(accelerator.device) and not self._hints.shapes_vary and not config.same_bits
        if self._hints.has_pure_loss and is_plain and can_replay and is_bound_by_launches(task, config):
            paths[GRAPHS] = self._graphed
        return paths

    @contextmanager
    def _compiled(self) -> Iterator[None]:
        task, models, shapes_vary = self._setup.task, self._learners.models, self._hints.shapes_vary
        # A graph of a whole sharded model would trace the hooks that gather its weights.
        by_blocks = (
            models.first.sharded
            or shapes_vary
            or self.compiler.is_better_by_blocks(task.model, self._hints.suits_compiling)
        )
        with ExitStack() as stack:
            stack.enter_context(self.compiler.compiled([b.model for b in models.strategies], by_blocks, shapes_vary))
            if not by_blocks:
                stack.enter_context(setting(loss := self._setup.loss, "function", self.compiler.loss(loss.given)))
            yield

    def _graphed(self) -> AbstractContextManager[None]:
        task = self._setup.task
        return replaced(task, "loss", GraphedLoss(task.loss, self._learners.models.first.prepared))


def _attempt(work: Callable[[], Any]) -> Any:
    """Its result, or its error in a line."""
    try:
        return work()
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # the compiler wraps what it meets
        return textwrap.shorten(f"{type(cause).__name__}: {cause}", 160)
