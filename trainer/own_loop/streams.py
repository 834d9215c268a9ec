"""A script's `datasets` stream, in its own order and with a state that a resume can trust."""

from typing import Any

from datasets import iterable_dataset as steps

from trainer.private.shuffle import with_resumable_shuffles
from trainer.private.streams import Step, dataset_like, insides_of, steps_below, walk_steps

_ROW_WISE = (steps.FormattedExamplesIterable, steps.SelectColumnsIterable, steps.RebatchedArrowExamplesIterable)


def resumable(dataset: Any) -> Any:
    insides = insides_of(dataset)
    stream = dataset_like(dataset, with_resumable_shuffles(insides.tree), insides.split_by_node)
    stream.set_epoch(dataset.epoch)
    return stream


def repeats_own_code(dataset: Any) -> bool:
    """Whether reaching a state calls a function of the user's for rows before it, such as a batched map."""
    step: Step = insides_of(dataset).tree
    while isinstance(step, _ROW_WISE) or (isinstance(step, steps.MappedExamplesIterable) and not step.batched):
        (step,) = steps_below(step)
    own = (steps.MappedExamplesIterable, *[steps.ExamplesIterable] * (dataset.builder_name in (None, "generator")))
    return any(isinstance(below, own) for below in walk_steps(step))
