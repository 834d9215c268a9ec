"""Class labels and the sums of a classifier, for every recipe that has classes."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import InputError, listing
from trainer.messages import warn
from trainer.sources.rows import tidy


def label_text(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else tidy(str(value))


@lru_cache(maxsize=1 << 16)
def folded(text: str) -> str:
    """The same for spellings that differ only in letter case, letter width or a full stop."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".") or text


def warn_of_variants(classes: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if (earlier := spellings.setdefault(folded(name), name)) != name:
            warn(f"the labels {earlier!r} and {name!r} are kept apart as two classes. Spell them alike if they are one")
            return


def sorted_classes(labels: Iterable[str]) -> list[str]:
    """Whole numbers in their order, then the rest. Letter case plays no part."""
    return sorted(
        set(labels), key=lambda name: (0, int(name), name) if name.isdecimal() else (1, name.casefold(), name)
    )


def class_numbers(classes: list[str]) -> dict[str, int]:
    """A name is found as it is, or else once it is `folded`."""
    return {folded(name): number for number, name in enumerate(classes)} | {
        name: number for number, name in enumerate(classes)
    }


@dataclass
class Numbering:
    classes: list[str]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return class_numbers(self.classes)

    def __call__(self, label: str, where: str) -> int:
        if (number := self._numbers.get(label, self._numbers.get(folded(label)))) is None:
            raise InputError(
                f"{where} is of the class {label!r}, which training does not have (it has {listing(self.classes)}). "
                "Add that class to the training data, or take it out here"
            )
        return number


def classification_sums(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
    if labels.ndim == 2:  # multi-hot. A row's loss is the mean over the classes, and it is right if all of them are
        loss = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum") / labels.shape[1]
        return {"loss": loss, "accuracy": ((logits > 0) == labels).all(1).sum()}
    loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    return {"loss": loss, "accuracy": (logits.argmax(1) == labels).sum()}


def guesses_in(logits: Tensor, labels: Tensor) -> Tensor:
    """In the form of the labels."""
    return logits > 0 if labels.ndim == 2 else logits.argmax(1)


def confusion_counts(guesses: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each class: how often it was guessed rightly, guessed, and true."""
    if labels.ndim == 2:
        return torch.stack([counted.sum(0) for counted in (guesses & labels.bool(), guesses, labels)])
    return torch.stack(
        [counted.bincount(minlength=classes) for counted in (labels[guesses == labels], guesses, labels)]
    )


def macro_f1(counts: Tensor) -> float:
    """Over the classes that were guessed or true, as scikit-learn has it."""
    right, guessed, true = counts[:, counts[1:].sum(0) > 0].double()
    return float((2 * right / (guessed + true)).mean())


def label_sets(logits: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    """Each class is decided by itself."""
    rows = (
        {name: round(own, 6) for name, own in zip(classes, row, strict=True)}
        for row in logits.float().sigmoid().tolist()
    )
    return [{"labels": [name for name, own in row.items() if own > 0.5], "probabilities": row} for row in rows]


def class_predictions(logits: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    rows = []
    for probabilities in logits.float().softmax(1).tolist():
        by_class = {name: round(value, 6) for name, value in zip(classes, probabilities, strict=True)}
        best = classes[probabilities.index(max(probabilities))]
        rows.append({"label": best, "probability": by_class[best], "probabilities": by_class})
    return rows
