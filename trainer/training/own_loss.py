"""A task without a loss: the model computes it, as those of `transformers` and `peft` do."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer.data.collate import stack
from trainer.errors import InputError
from trainer.speed.head import IGNORED
from trainer.task import Task
from trainer.training.wrappers import unadapted, without_cache

_ONE_TARGET = (
    *(f"For{kind}Classification" for kind in ("Sequence", "Image", "Audio", "Video")),
    *("ForMultipleChoice", "ForQuestionAnswering"),
)
# The collators of `transformers` read these.
_FOR_THE_COLLATOR = ("label", "label_ids", "labels", "special_tokens_mask", "offset_mapping")


def with_the_models_loss(task: Task) -> Task:
    if task.loss is not None:
        return task
    plain = unadapted(task.model)
    arguments = inspect.signature(plain.forward).parameters
    names = [kind.__name__ for kind in type(plain).__mro__]
    count = None if any(name.endswith(_ONE_TARGET) for name in names) else _Targets(_shifts_its_labels(plain))
    collate = task.collate
    if collate is None or getattr(collate, "__module__", "").startswith(("transformers.", "torch.")):
        takes_any = any(own.kind is own.VAR_KEYWORD for own in arguments.values()) and "PreTrainedModel" not in names
        collate = _WithoutOtherColumns(collate, None if takes_any else frozenset(arguments))
    return replace(task, loss=partial(_loss, without_cache(plain)), count=task.count or count, collate=collate)


def _shifts_its_labels(model: Any) -> bool:
    """A causal model does, so that a row's first label is no target. The decoder of an encoder-decoder does not."""
    generates = getattr(model, "can_generate", bool)()
    return bool(
        generates and not any(getattr(own, "is_encoder_decoder", 0) for own in (model.config, type(model.config)))
    )


def _loss(options: dict[str, bool], model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        raise InputError(
            f"the task has no loss, so the model is called as model(**batch), and a batch is a {type(batch).__name__}. "
            "Give dicts of the model's arguments, or a loss"
        )
    output = model(**{**options, **batch})
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple) else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            f"the task has no loss, and the model gives none for a batch of {', '.join(batch)}. Put `labels` into the "
            "batch, as DataCollatorForLanguageModeling does, or give the task a loss"
        )
    return loss


@dataclass(frozen=True)
class _Targets:
    """The labels that a cross-entropy averages over. Any other loss is taken for a mean over examples."""

    is_shifted: bool

    def __call__(self, batch: Any) -> int:
        if not isinstance(batch, Mapping):
            return 1  # the loss explains
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return next((len(value) for value in batch.values() if isinstance(value, Tensor) and value.ndim), 1)
        return int(((labels[..., 1:] if self.is_shifted and "shift_labels" not in batch else labels) != IGNORED).sum())


@dataclass(frozen=True)
class _WithoutOtherColumns:
    """A dataset often keeps its texts and ids beside what the model takes."""

    collate: Callable[[list[Any]], Any] | None
    arguments: frozenset[str] | None

    def __call__(self, examples: list[Any]) -> Any:
        if isinstance(examples[0], Mapping) and (wanted := self.arguments) is not None:
            examples = [{key: row[key] for key in row if key in wanted or key in _FOR_THE_COLLATOR} for row in examples]
            if named := next((key for key, value in examples[0].items() if isinstance(value, str)), None):
                raise InputError(
                    f"the model takes {named!r}, and that column holds texts, such as {examples[0][named]!r}. Make "
                    f"them numbers, as with data.class_encode_column({named!r})"
                )
        batch = self.collate(examples) if self.collate else stack(examples, float64=False)
        if not isinstance(batch, Mapping) or self.arguments is None:
            return batch
        renamed = {"labels" if key == "label" and key not in self.arguments else key: batch[key] for key in batch}
        return {key: value for key, value in renamed.items() if key in self.arguments or key not in _FOR_THE_COLLATOR}
