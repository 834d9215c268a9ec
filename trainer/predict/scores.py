"""The loss and the metrics of a trained model on one validation set."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.data.opening import Single
from trainer.data.validation import ValidationBatches
from trainer.devices import recurrent
from trainer.parallel.ranks import Ranks
from trainer.predict.classes import classification_sums, confusion_counts, guesses_in, macro_f1
from trainer.predict.predictor import Predictor
from trainer.task import Task
from trainer.training.evaluation import evaluation_mode, score


def scores_of(predictor: Predictor, task: Task, validation: Single, config: Config, precision: str) -> dict[str, Any]:
    device, half = predictor.device, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    frozen = [module.to(device) for module in task.frozen.values()]
    with (
        closing(ValidationBatches(task, validation, config, Ranks(alone=True), device)) as batches,
        evaluation_mode([predictor.module, *frozen], device),
        torch.no_grad(),
        torch.autocast(device.type, half, bool(half)),
        recurrent.adapted(predictor.model, device, precision),
    ):
        if predictor.classes:
            return _classifier_scores(predictor, predictor.classes, task, batches)
        return score(predictor.model, task, batches) or {}


def _classifier_scores(predictor: Any, classes: list[str], task: Task, batches: ValidationBatches) -> Any:
    counts = torch.zeros(3, len(classes), dtype=torch.int64)

    def loss(module: nn.Module, batch: Any) -> Any:
        logits = module(*predictor.arguments(batch))
        counts.add_(confusion_counts(guesses_in(logits, batch["label"]).cpu(), batch["label"].cpu(), len(classes)))
        return classification_sums(logits, batch["label"])

    scores = score(predictor.module, replace(task, loss=loss, outputs=None, metrics=None), batches) or {}
    return scores | {"macro_f1": macro_f1(counts), "classes": _by_class(classes, counts)}


def _by_class(classes: list[str], counts: Tensor) -> dict[str, dict[str, float | None]]:
    return {
        name: {
            "count": true,
            "precision": right / guessed if guessed else None,
            "recall": right / true if true else None,
            "f1": 2 * right / (guessed + true) if guessed + true else None,
        }
        for name, (right, guessed, true) in zip(classes, counts.T.tolist(), strict=True)
    }
