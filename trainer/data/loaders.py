"""A DataLoader that is given as a task's data lends its dataset, its collate function and its sampler."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset

from trainer.config import Config
from trainer.errors import InputError
from trainer.messages import say
from trainer.task import Task

_EACH_ROW_ONCE = ("RandomSampler", "SeedableRandomSampler", "SequentialSampler", "DistributedSampler")
_BY_LENGTH = ("LengthGroupedSampler", "DistributedLengthGroupedSampler")


def without_loaders(task: Task, config: Config) -> tuple[Task, Config]:
    sets = task.val_data if isinstance(task.val_data, Mapping) else {None: task.val_data}
    loaders = [data for data in (task.train_data, *sets.values()) if isinstance(data, DataLoader)]
    if not loaders:
        return task, config
    collate = task.collate or loaders[0].collate_fn
    if task.collate is None and any(loader.collate_fn != collate for loader in loaders):
        raise InputError("the task's DataLoaders have different collate functions. Give it one `collate` for all")
    sets = {
        name: _rows_of(data, "val_data")[0] if isinstance(data, DataLoader) else data for name, data in sets.items()
    }
    task = replace(task, collate=collate, val_data=sets.get(None, sets))
    if not isinstance(loader := task.train_data, DataLoader):
        return task, config
    rows, sampler = _rows_of(loader, "train_data")
    task, drawn = replace(task, train_data=rows), "shuffled"
    if type(sampler) is torch_data.WeightedRandomSampler:
        task, drawn = (
            replace(task, weights=sampler.weights.tolist() if task.weights is None else task.weights),
            "by its weights",
        )
    elif type(sampler).__name__ in _BY_LENGTH:
        task, drawn = replace(task, lengths=sampler.lengths), "grouped by length"
        config = replace(config, group_by_length=True)
    size = getattr(loader.batch_sampler, "batch_size", None) or loader.batch_size
    flags = "" if size == config.batch_size else f", and --batch-size {config.batch_size} takes the place of its {size}"
    say(f"the DataLoader's examples are drawn {drawn}{flags}")
    return task, config


def _rows_of(loader: Any, name: str) -> tuple[Any, Any]:
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # inside Accelerate's
    if batches is None:
        raise InputError(f"the task's {name} is a DataLoader without a batch_size. Give one that makes batches")
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset, None
    sampler = batches.sampler if type(batches) is torch_data.BatchSampler else batches
    kind, is_stock = (
        type(sampler).__name__,
        type(sampler).__module__.startswith(("torch.", "accelerate.", "transformers.")),
    )
    if type(sampler) is torch_data.SubsetRandomSampler:
        return Subset(loader.dataset, sampler.indices), None
    if is_stock and kind in _EACH_ROW_ONCE + _BY_LENGTH and not getattr(sampler, "replacement", False):
        return loader.dataset, sampler
    if type(sampler) is torch_data.WeightedRandomSampler and sampler.replacement and name == "train_data":
        return loader.dataset, sampler
    how = f" with replacement={sampler.replacement}" if hasattr(sampler, "replacement") else ""
    raise InputError(
        f"the task's {name} is a DataLoader whose {kind}{how} the trainer cannot express. Give loader.dataset, with "
        "the task's `weights` or `lengths`; or keep your loop and its sampler, with trainer.Checkpoints"
    )
