"""An export against the model that it came from, on made-up inputs, so that the data need not be at hand."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.export import StateDict, read_model
from trainer.errors import TrainerError
from trainer.lazy.stored import Stored, whole

# Of the outputs' own size. Weights in bf16 move them by a percent or two.
_EXACT, _ROUNDED = 1e-3, 0.1


def same_outputs(predictor: Any, expected: Tensor, found: Tensor, reader: str, is_rounded: bool) -> str:
    """`found` is like `expected`, but for onnxruntime, which gives a classifier's probabilities."""
    what = "logits"
    if predictor.value:
        what = "values, in standard deviations,"
    elif reader == "onnxruntime":
        what, expected = "probabilities", expected.sigmoid() if predictor.is_multi_label else expected.softmax(1)
    if found.shape != expected.shape:
        raise failure(f"{reader} gives outputs of the shape {list(found.shape)}, and not {list(expected.shape)}")
    largest, size = float((found - expected).abs().max()), max(float(expected.norm()), 1.0)
    if not float((found - expected).norm()) <= size * (_ROUNDED if is_rounded else _EXACT):
        raise failure(f"its {what} from {reader} differ from the trainer's by up to {largest:.2g}")
    return f"loaded again with {reader}, its {what} differ from the trainer's by at most {largest:.2g}"


def same_weights(written: StateDict, folder: Path) -> str:
    for name, found in read_model(folder).items():
        if isinstance(found, Stored) and not torch.equal(_bytes(found), _bytes(written[name])):
            raise failure(f"{name} does not read back as it was written")
    return "read again, its weights are those that were written, bit for bit"


def _bytes(value: Any) -> Tensor:
    return whole(Stored.of(value)).reshape(-1).view(torch.uint8)


def failure(cause: str) -> TrainerError:
    return TrainerError(
        f"the export failed its check: {cause}. Nothing was written. The run itself is as it was; try other flags"
    )
