"""What a user brings to the loop, and what the loop gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(kw_only=True)
class Task:
    """A model, its data and its loss."""

    model: nn.Module
    """The model to train, on the CPU."""
    train_data: Any
    """A `datasets` Dataset or IterableDataset, a torch one, a list, a DataLoader, or a `trainer.mix`."""
    loss: Any = None
    """(model, batch) to the mean, an object with `.loss`, or a dict of sums with a "loss"; by default the model's."""
    val_data: Any = None
    """Like `train_data`; "holdout" takes it out of `train_data`; None never evaluates; a dict names several."""
    groups: Sequence[Any] | str | None = None
    """What must stay on one side of a holdout, such as a patient: an entry for each example, or a column's name."""
    weights: Sequence[float] | str | None = None
    """How often an example is drawn, relative to the others: a number for each, or a column's name."""
    lengths: Sequence[int] | str | None = None
    """For --group-by-length and --batch-tokens: a number for each example, or a column; by default "input_ids"."""
    outputs: Callable[[Any, Any], Mapping[str, Any]] | None = None
    """(model, a validation batch) to tensors or lists by name, with one entry an example."""
    metrics: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    """The outputs of a whole validation set, on the host and in the data's order, to numbers by name."""
    frozen: Mapping[str, nn.Module] = field(default_factory=dict)
    """Models that the loss uses, such as a teacher. They are placed or sharded, and neither trained nor saved."""

    modules: Sequence[nn.Module] = ()
    """Further modules that the loss uses. They are moved, and trained and saved if they have trainable weights."""
    transform: Callable[[Any], Any] | None = None
    """One example to one example. It runs in the workers, with the global generators seeded for that example."""
    val_transform: Callable[[Any], Any] | None = None
    """For validation examples; by default `transform`."""
    collate: Callable[[list[Any]], Any] | None = None
    """Examples to a batch; by default they are stacked."""
    count: Callable[[Any], int | Tensor] | None = None
    """A batch's number of target tokens, by which the sums are divided; by default its number of examples."""
    rollout: Callable[[Any, Any], Any] | None = None
    """(model, batch) to the batch for the loss and `count`, such as sampled answers. It runs without gradients."""
    label: str | int | None = None
    """The key or index of an example's class, for --balance and the warning about sorted streams."""

    optimizer: Callable[[nn.Module, Any], Any] | None = None
    """(model, config) to an optimizer, whose rates the schedule scales; or to the pair (optimizer, scheduler)."""
    preview: Callable[[Any, Any], Mapping[str, Any]] | None = None
    """(model, a validation batch or else a training one) to texts, images, audio or lists of them, by tag."""
    show: Callable[[Any], str] | None = None
    """One transformed example as text, for --replay."""
    assets: Callable[[Path], None] | None = None
    """Writes what prediction needs, such as a tokenizer, into the folder that goes beside the weights."""
    save_frozen: bool = True
    """False leaves parameters that do not require a gradient out of checkpoints and `model/`."""
    flops: float | None = None
    """Forward and backward operations for each counted example or token; by default estimated from the layers."""

    @property
    def _hints(self) -> Hints:
        return Hints()


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What a run cannot learn from a task's fields or from a pass over one batch. The defaults suit any task."""

    config: Any = None
    """The one that `build` was given, with the settings that follow from the data filled in."""
    is_tested: bool = False
    """Its code is fixed and has tests of its own. So it needs no trial and no witness, and sets its modes itself."""
    has_pure_loss: bool = False
    """It uses its arguments only and changes nothing, and the loop calls it as the trial does."""
    trains_with_assets: bool = False
    """A resume reads them, so any change to them is damage."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """Of what else the result depends on, by name. A resume compares them."""
    validation_sums: tuple[str, ...] = ()
    """Those that its loss gives in eval mode only."""

    tokens: int = 1
    """In a usual example."""
    counts_tokens: bool = False
    """The log has the total of the task's `count`."""
    suits_compiling: bool = False
    """It compiles with no graph break, and gains by it on a GPU."""
    shapes_vary: bool = False
    collate_of_one_shape: Callable[[list[Any]], Any] | None = None
    """In place of the task's own when the run is compiled."""
    uses_every_parameter: bool = False
    """For any batch."""
    fast_paths: Mapping[str, Callable[[], AbstractContextManager[Any]]] = field(default_factory=dict)
    """Its own, by name. Each is on inside its block."""

    new_head: bool = False
    """The last layer is for other classes than those of --init-from, which its shape cannot always show."""
    ends_with_the_best: bool = False
    """`model/` is the best checkpoint, also without --patience."""
    verdict: Callable[[Mapping[str, float]], str] | None = None
    """The final model's validation figures to the run's last line."""


@dataclass(kw_only=True)
class RecipeTask(Task):
    config: Any
    hints: Hints = Hints()

    @property
    def _hints(self) -> Hints:
        return replace(self.hints, config=self.config, is_tested=True, has_pure_loss=True, trains_with_assets=True)


@dataclass
class Result:
    """A finished run."""

    model: nn.Module = field(repr=False)
    """The task's model with the final weights; under FSDP and DeepSpeed it is still sharded."""
    metrics: dict[str, float]
    """The last logged value of each tag; `val/` figures are those of `model`."""
    step: int
    """The number of steps done."""
    folder: Path
    """The run folder."""


class Earlier(NamedTuple):
    """The run that a recipe continues or starts from."""

    assets: Path
    is_resumed: bool


Build = Callable[..., Task]
"""Takes the config. A recipe's also takes an `Earlier`, or None."""
Loop = Callable[[Any, Any], Result]
