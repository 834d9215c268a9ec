"""Class labels and the sums of a classifier, for the image and tabular recipes."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from trainer.sources.rows import tidy


def label_text(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else tidy(str(value))


def sorted_classes(labels: Iterable[str]) -> list[str]:
    """Whole numbers in their order, then the rest. Letter case plays no part."""
    return sorted(
        set(labels), key=lambda name: (0, int(name), name) if name.isdecimal() else (1, name.casefold(), name)
    )


def class_numbers(classes: list[str]) -> dict[str, int]:
    """A name is found as it is, or else by its `casefold()`."""
    folded = {name.casefold(): number for number, name in enumerate(classes)}
    return folded | {name: number for number, name in enumerate(classes)}


def classification_sums(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
    loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    return {"loss": loss, "accuracy": (logits.argmax(1) == labels).sum()}


def class_predictions(logits: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    rows = []
    for probabilities in logits.float().softmax(1).tolist():
        by_class = {name: round(value, 6) for name, value in zip(classes, probabilities, strict=True)}
        best = classes[probabilities.index(max(probabilities))]
        rows.append({"label": best, "probability": by_class[best], "probabilities": by_class})
    return rows
