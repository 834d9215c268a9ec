"""The settings of a run. Plain data: this module does not import torch."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from trainer.credentials import hide_credentials
from trainer.errors import InputError, suggestion

WARMUP_SHARE, KEPT_CHECKPOINTS = 0.05, 2
OptimizerName = Literal["adamw", "adamw-8bit", "muon", "fast-muon"]
Schedule = Literal["cosine", "linear", "constant", "wsd", "trapezoid"]

# What a resume does when a setting differs. One without a mark needs --allow-change.
FREE = {"resume": "free"}
"""It does not alter the result, so it may differ."""
FIXED = {"resume": "fixed"}
"""A checkpoint's contents depend on it, so not even --allow-change can honour a change."""
SHAPE = {"shapes_model": True}
"""--init-from takes its default from the run that it names."""


@dataclass(kw_only=True)
class Config:
    """Settings of a training run. Every field is a flag, and a key of a --config file."""

    out: Path = field(default=Path("runs/train"), metadata=FREE)
    """The run folder. The same command on the same folder resumes."""
    checkpoints: str | None = field(default=None, metadata=FREE)
    """Keep the checkpoints, and a copy of the run folder, at this URL, such as s3://bucket/run."""
    steps: int | None = None
    """Optimizer steps; 1000 if neither this nor --epochs is given."""
    epochs: float | None = field(default=None, metadata=FREE)
    """Passes over indexed data, in place of --steps."""
    seed: int = field(default=0, metadata=FIXED)
    """Decides the first weights, the order of examples, augmentation and dropout."""

    batch_size: int = 32
    """Examples in a step, over all processes and micro-batches."""
    micro_batch_size: int | None = field(default=None, metadata=FREE)
    """Examples in one forward pass; lower it to save memory."""
    grad_accum: int | None = field(default=None, metadata=FREE)
    """Micro-batches that each process runs in a step, in place of --micro-batch-size."""

    optimizer: OptimizerName = field(default="adamw", metadata=FIXED)
    """fast-muon (ours) and muon (torch's) train the hidden weight matrices with Muon and the rest with AdamW.
    adamw-8bit keeps the moments in 8 bits."""
    lr: float = 1e-3
    """The peak learning rate."""
    warmup: int | None = None
    """Steps of linear warm-up; by default 5% of the run."""
    schedule: Schedule = "cosine"
    """After warm-up: cosine to 10%, linear to 0, constant, or linear over the last 20% (wsd) or 60% (trapezoid)."""
    cooldown: int | None = None
    """Steps of the final fall to 0, for the schedules constant, wsd and trapezoid."""
    weight_decay: float = 0.1
    """The weight decay of parameters of two or more dimensions."""
    clip: float = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    ema: float = 0.0
    """Decay of a weight average, such as 0.999, used for evaluation and the final model; 0 is off."""
    init_from: Path | None = field(default=None, metadata=FREE)
    """Start from the weights of this run or exported model, a folder or a URL."""

    branch_from: Path | None = field(default=None, metadata=FREE)
    """Begin a new run that goes on from this checkpoint, with its optimizer and its place in the data."""
    balance: bool = field(default=False, metadata=FIXED)
    """Draw each class equally often (indexed data)."""
    group_by_length: bool = field(default=False, metadata=FIXED)
    """Make each batch of examples of similar lengths, so that less of it is padding (indexed data)."""
    batch_tokens: int | None = field(default=None, metadata=FIXED)
    """Likewise, with as many examples as fit in this many padded tokens. --batch-size is then evaluation's alone."""
    lanes: int = field(default=16, metadata=FIXED)
    """Independent readers of a stream, which processes and workers share out. At most one for each shard."""
    shuffle_window: int = field(default=10_000, metadata=FIXED)
    """Rows of a stream that are shuffled at a time, over all lanes."""
    shuffle_units: int = field(default=16, metadata=FIXED)
    """Shards of a stream that are read at a time, over all lanes. Each lane reads at least one."""
    skip_bad_rows: bool = field(default=False, metadata=FREE)
    """Skip and count corrupt records instead of stopping."""
    val_rows: int | None = None
    """Evaluate on this many validation examples only: a fixed sample of indexed data, or the first of a stream."""

    precision: Literal["fp32", "bf16", "fp16"] | None = field(default=None, metadata=FREE)
    """The precision of the forward pass; by default the launcher's, and else bf16 for a recipe on a GPU."""
    compile: bool | None = field(default=None, metadata=FREE)
    """Compile the model with its loss. By default a recipe on a GPU does if the run is long enough to repay it."""
    activation_checkpointing: bool = field(default=False, metadata=FREE)
    """Recompute each repeated block in the backward pass, to save memory."""
    deterministic: bool | None = field(default=None, metadata=FREE)
    """Deterministic kernels are the default. On, an operator that has none is refused; off gives up exact resume."""
    same_bits: bool = False
    """End with bit-identical weights on any number of processes, given the same --micro-batch-size."""
    workers: int | None = field(default=None, metadata=FREE)
    """Loader processes for each training process; by default 0 on a CPU and up to 4 on a GPU."""

    log_every: int = field(default=50, metadata=FREE)
    """Steps between log points. The last step always logs, evaluates and saves."""
    histogram_every: int = field(default=0, metadata=FREE)
    """Steps between histograms of every trained weight and its gradient; 0 is off."""
    eval_every: int = field(default=500, metadata=FREE)
    """Steps between evaluations; 0 is the last step only."""
    save_every: int = field(default=500, metadata=FREE)
    """Steps between checkpoints; 0 leaves it to --save-minutes."""
    save_minutes: float = field(default=10.0, metadata=FREE)
    """Also save when this long has passed since the last checkpoint; 0 is off."""
    keep: int | None = field(default=None, metadata=FREE)
    """Newest checkpoints to keep, beside the best one; by default as many as the run kept so far, or 2."""
    background_save: bool = field(default=True, metadata=FREE)
    """Write checkpoints while training goes on."""
    monitor: str = "loss"
    """The metric, or SET/METRIC, that decides the best checkpoint. An unusual one needs min: or max: before it."""
    patience: int | None = None
    """Finish, with the best weights, after this many evaluations without a new best."""
    max_bad_steps: int = field(default=5, metadata=FREE)
    """Fail after this many steps in a row with a non-finite loss or gradient."""
    time_limit: str | None = field(default=None, metadata=FREE)
    """Save and exit 75 after this long: seconds, 90m, 1h30m or 01:30:00."""
    stall_timeout: str = field(default="30m", metadata=FREE)
    """End with the stacks of what has stalled after this long without progress; 0 waits for ever."""
    trackers: tuple[Literal["wandb", "mlflow"], ...] = field(default=(), metadata=FREE)
    """Also log to these, beside TensorBoard."""
    allow_change: bool = field(default=False, metadata=FREE)
    """Resume although settings such as --steps or --lr or the task's code differ, and record the change."""
    fresh: bool = field(default=False, metadata=FREE)
    """Begin again in this --out. The run that is there is moved aside, whole."""

    _recipe: ClassVar[str | None] = None

    def validate(self) -> None:
        """Refuse values out of range. Subclasses may extend it."""
        self._at_least(1, "steps", "batch_size", "micro_batch_size", "grad_accum", "log_every", "keep", "patience")
        self._at_least(1, "lanes", "shuffle_window", "shuffle_units", "val_rows", "max_bad_steps", "batch_tokens")
        self._at_least(1, "cooldown")
        self._at_least(0, "seed", "warmup", "weight_decay", "clip", "workers", "eval_every", "save_every")
        self._at_least(0, "save_minutes", "histogram_every")
        self._fraction("ema")
        for name in ("lr", "epochs"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{flag(name)} must be a number above 0, not {value}")
        for setting in dataclasses.fields(self):
            _check_choice(setting.name, setting.type, getattr(self, setting.name))
        if self.steps is not None and self.epochs is not None:
            raise InputError("--steps and --epochs both set the run's length. Give one of them")
        if self.warmup is not None and self.steps is not None and self.warmup > self.steps:
            raise InputError(f"--warmup {self.warmup} is longer than the run's {self.steps} steps. Lower it")
        if self.cooldown and self.schedule in ("cosine", "linear"):
            raise InputError(f"--cooldown ends a constant rate, and {self.schedule} has none. Add --schedule constant")
        if self.cooldown and self.steps and self.cooldown > self.steps:
            raise InputError(f"--cooldown {self.cooldown} is longer than the run's {self.steps} steps. Lower it")
        require_local(self.out)
        if not isinstance(self.checkpoints, str | None):
            raise InputError(
                f"`checkpoints` is the URL of the run's store, and here it is {self.checkpoints!r}. "
                "If that is a setting of your own, give it another name"
            )
        if self.time_limit is not None and not seconds(self.time_limit, "time_limit"):
            raise InputError("--time-limit must be longer than 0. Without the flag there is no limit")
        seconds(self.stall_timeout or 0, "stall_timeout")
        parts = (self.micro_batch_size or 1) * (self.grad_accum or 1)
        if self.batch_size % parts and not self.batch_tokens:
            raise self._indivisible(1)

    @property
    def _half_precisions(self) -> tuple[str, ...]:
        """Those that a recipe takes by itself on a GPU, the best first."""
        return ()

    @property
    def _has_a_length(self) -> bool:
        return self.steps is not None or self.epochs is not None

    def _build_with(self, build: Callable[..., Any], earlier: Any) -> Any:
        """`earlier` is the run that this one continues or starts from, for a `build` that learns from its data."""
        return build(self)

    def _kept_in(self, folder: Path) -> Self:
        """For a trial run, which must touch neither the run's folder nor its store."""
        return dataclasses.replace(self, out=folder, checkpoints=None, fresh=False, branch_from=None)

    def _in_plain_batches(self, size: int, micro_batch_size: int) -> Self:
        """For a look at a few examples."""
        sizes: Any = {"batch_size": size, "micro_batch_size": micro_batch_size}
        return dataclasses.replace(self, group_by_length=False, batch_tokens=None, **sizes)

    def _is_given(self, name: str) -> bool:
        return bool(getattr(self, name) not in (getattr(type(self), name, None), getattr(Config, name)))

    def _at_least(self, least: int, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not least <= value < math.inf:
                raise InputError(f"{flag(name)} must be at least {least}, not {value}")

    def _fraction(self, name: str) -> None:
        if not 0 <= (value := getattr(self, name)) < 1:
            raise InputError(f"{flag(name)} must be at least 0 and below 1, not {value}")

    def _split_batch(self, processes: int) -> tuple[int, int]:
        """The micro-batch size and the accumulation."""
        share = self.batch_size // processes
        if self.batch_tokens:
            if self.same_bits or (self.micro_batch_size and not self.grad_accum):
                raise InputError(
                    "--batch-tokens gives steps of varying sizes, so --micro-batch-size and --same-bits cannot apply. "
                    "Split a step with --grad-accum"
                )
            return max(share // (self.grad_accum or 1), 1), self.grad_accum or 1
        micro = self.micro_batch_size or share // (self.grad_accum or 1)
        accumulation = self.grad_accum or share // max(micro, 1)
        if micro * accumulation * processes != self.batch_size:
            raise self._indivisible(processes)
        return micro, accumulation

    def _indivisible(self, processes: int) -> InputError:
        given = {name: value for name in ("micro_batch_size", "grad_accum") if (value := getattr(self, name))}
        factors = [f"{flag(name)} {value}" for name, value in given.items()]
        if processes > 1:
            factors.append(f"{processes} processes")
        unit = math.prod(given.values()) * processes
        works = unit if len(given) == 2 else math.ceil(self.batch_size / unit) * unit
        offers = [f"--batch-size {works} would work"]
        if self.batch_size % processes == 0 and given:  # this leaves the run as it is
            name, share = next(iter(given)), self.batch_size // processes
            fitting = max(size for size in range(1, min(given[name], share) + 1) if share % size == 0)
            offers.append(f"and so would {flag(name)} {fitting}{' without --grad-accum' if len(given) == 2 else ''}")
        return InputError(
            f"--batch-size {self.batch_size} does not divide into {' × '.join(factors)}. It is the global batch, "
            f"micro-batch × accumulation × processes: {', '.join(offers)}"
        )

    def _resolved(self, accumulation: int, processes: int, rows: int | None) -> Self:
        """A copy in which the length, the warm-up and the split of the batch are plain numbers."""
        steps = self.steps or 1000
        if self.epochs is not None:
            if rows is None:
                raise InputError("--epochs needs indexed data, since a stream or a mixture has no length. Give --steps")
            steps = math.ceil(self.epochs * rows / self.batch_size)
        resolved = dataclasses.replace(
            self,
            out=Path(self.out),
            steps=steps,
            epochs=None,
            warmup=round(steps * WARMUP_SHARE) if self.warmup is None else self.warmup,
            keep=self.keep or KEPT_CHECKPOINTS,
            grad_accum=accumulation,
            micro_batch_size=max(self.batch_size // (accumulation * processes), 1),
        )
        resolved.validate()
        return resolved


def marked(kind: type[Config], mark: dict[str, Any]) -> set[str]:
    """The settings with this mark. A subclass that only changes a default keeps its base's marks."""
    marks: dict[str, dict[str, Any]] = {}
    for base in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        for setting in dataclasses.fields(base):
            marks.setdefault(setting.name, {}).update(setting.metadata)
    return {name for name, found in marks.items() if mark.items() <= found.items()}


def require_local(out: str | Path) -> None:
    if re.match(r"(s3|gs|gcs|abfs|az):/", str(out)):
        raise InputError("--out is a folder on this machine. To keep the run on a store, add --checkpoints URL")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings(config: Config) -> dict[str, Any]:
    """The config as it reads back from JSON, without credentials."""
    result: dict[str, Any] = hide_credentials(json.loads(json.dumps(dataclasses.asdict(config), default=_plain)))
    return result


def _plain(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.name if isinstance(value, Enum) else str(value)


def _check_choice(name: str, annotation: Any, value: Any) -> None:
    options = [annotation] if get_origin(annotation) is Literal else get_args(annotation)
    if value is None or any(
        get_origin(option) is not Literal and option not in (..., type(None)) for option in options
    ):
        return
    choices = [choice for option in options for choice in get_args(option)]
    for item in value if isinstance(value, tuple | list) else [value]:
        if choices and item not in choices:
            names = [str(choice) for choice in choices]
            raise InputError(
                f"{flag(name)} must be one of {', '.join(names)}, not {item}.{suggestion(str(item), names)}"
            )


def seconds(duration: str | float, name: str) -> float:
    text, number = str(duration).strip(), r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text) or re.fullmatch(
        rf"(?:{number}d)?(?:{number}h)?(?:{number}m)?(?:{number}s?)?", text
    )
    if not text or match is None:
        raise InputError(f"{flag(name)} {text} is not a duration. Write it as 5400, 90m, 1h30m or 01:30:00")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
