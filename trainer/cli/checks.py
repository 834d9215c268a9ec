"""--check: looks for the bugs that let a model train without an error and without learning."""

import copy
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.checkpoint.export import read_model, read_others
from trainer.checkpoint.manifest import folder_name
from trainer.cli.probes import Coupled, Failed, Probes, Skipped
from trainer.config import Config
from trainer.data.fingerprint import digest
from trainer.devices.device import cublas_workspace, default_device
from trainer.errors import NotDeterministic, Stopped, TrainerError
from trainer.lazy.stored import whole
from trainer.loop import train
from trainer.messages import quiet, say
from trainer.process.host import in_turn, restoring
from trainer.run.folder import RunFolder
from trainer.seeding import borrowed_globals
from trainer.task import Build, Loop, Task
from trainer.training.setup import set_up


def check(build: Build | Task, config: Config | None = None, loop: Loop | None = None) -> None:
    """Print a line for each check, and raise TrainerError if any fails. The run folder is left alone."""
    config, loop = config or Config(), loop or train
    config.validate()
    config, fresh = replace(config, compile=False), _fresh_tasks(build)
    with (
        tempfile.TemporaryDirectory() as scratch,
        in_turn(),
        restoring(),
        cublas_workspace(),
        borrowed_globals(default_device()),
    ):
        earlier = RunFolder(scratch).earlier(config.init_from)
        probes = Probes(setup := set_up(fresh, replace(config, out=Path(scratch) / "probes", patience=None), earlier))
        runs = _ShortRuns(
            fresh, config, loop, Path(scratch), whole_validation=setup.task.metrics is not None or not setup.val
        )
        checks: dict[str, Callable[[], str]] = {
            "shapes": probes.shapes,
            "labels in range": probes.labels_in_range,
            "no NaN inputs": probes.finite_inputs,
            "no example in both splits": probes.separate_splits,
            "all layers registered": probes.layers_registered,
            "starting loss": probes.starting_loss,
            "loss adds up": probes.loss_adds_up,
            "evaluation is repeatable": probes.repeatable_evaluation,
            "finite gradients": probes.finite_gradients,
            "one batch overfits": probes.overfits,
            "two seeded runs agree": runs.agree,
            "checkpoint round trip": runs.resume,
        }
        failures: list[str] = []
        for name, look in checks.items():
            try:
                with quiet():
                    outcome, detail = "ok", look()
            except Stopped:
                raise
            except Skipped as reason:
                outcome, detail = "skip", str(reason)
            except NotDeterministic as reason:
                outcome, detail = "warn", str(reason)
            except Coupled as reason:
                outcome, detail = "warn", str(reason)
            except (Failed, TrainerError) as failure:
                outcome, detail = "FAIL", str(failure)
            except Exception as error:
                # After a failure, the same fault breaks the later checks too.
                outcome, detail = "skip" if failures else "FAIL", f"it could not run: {type(error).__name__}: {error}"
            say(f"{outcome:5} {name}: {detail}")
            if outcome == "FAIL":
                failures.append(f"{name}: {detail}")
    if failures:
        raise TrainerError(f"{len(failures)} of {len(checks)} checks failed:\n  " + "\n  ".join(failures))


def _fresh_tasks(build: Build | Task) -> Build:
    """Checks train the model, so a ready-made task lends them copies of it."""
    return (lambda _: replace(build, model=copy.deepcopy(build.model))) if isinstance(build, Task) else build


class _ShortRuns:
    """Four steps of the real loop."""

    def __init__(self, build: Build, config: Config, loop: Loop, scratch: Path, whole_validation: bool) -> None:
        """`whole_validation`: a metric such as AUC may be undefined on a few rows."""
        self._build, self._loop, self._scratch = build, loop, scratch
        size = min(config.micro_batch_size or config.batch_size, 8)
        self._config = replace(
            config, steps=4, epochs=None, cooldown=None, warmup=1, batch_size=size, micro_batch_size=None
        )
        self._config = replace(self._config, grad_accum=None, save_every=2, eval_every=0, patience=None)
        self._config = replace(self._config, val_rows=config.val_rows if whole_validation else size)
        self._config = replace(self._config, keep=9, deterministic=True, trackers=(), time_limit=None)

    def _run(self, name: str) -> dict[str, Any]:
        config = self._config._kept_in(self._scratch / name)
        self._loop(lambda *given: replace(self._build(*given), preview=None), config)
        folder = RunFolder(config.out).model
        further = {f"{key} of {name}": value for name, state in read_others(folder) for key, value in state.items()}
        return {key: digest([whole(value)]) for key, value in (read_model(folder) | further).items()}

    @cached_property
    def _reference(self) -> dict[str, Any]:
        return self._run("first")

    def _differing(self, weights: dict[str, Any]) -> str | None:
        return next((name for name, value in weights.items() if value != self._reference[name]), None)

    def agree(self) -> str:
        self._agreed = False
        if self._reference and (name := self._differing(self._run("second"))):
            raise Failed(
                f"{name} differs after 4 steps. Something draws from an unseeded generator, the clock or a set's "
                "order: use the global generators of torch, NumPy or `random`, and make the model inside `build`"
            )
        self._agreed = True
        return "bit for bit, after 4 steps"

    def resume(self) -> str:
        if not self._agreed:
            raise Skipped("two runs must agree first")
        folder = RunFolder(self._scratch / "second")
        for later in (folder.model, folder.checkpoints / folder_name(4)):
            shutil.rmtree(later)
        if name := self._differing(self._run("second")):
            raise Failed(
                f"{name} differs when the run is resumed from step 2. Some state is not saved: keep it in a "
                "registered buffer, or hand an object with a state_dict to run.restore"
            )
        return "a run resumed from step 2 ends the same"
