"""An export against the model that it came from, on made-up inputs, so that the data need not be at hand."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.checkpoint.export import StateDict, read_model
from trainer.errors import TrainerError
from trainer.lazy import deferred
from trainer.lazy.stored import Stored, whole
from trainer.messages import quiet
from trainer.predict.predictor import Generating
from trainer.recipes.finetune.classify.predictor import TextPredictor
from trainer.recipes.image.predictor import ImagePredictor
from trainer.recipes.lm.predictor import LMPredictor
from trainer.recipes.lm.tokenizers import Characters
from trainer.recipes.tabular.predictor import TabularPredictor

_TEXTS = [
    "What is 12 plus 30?",
    "The café was closed, so we walked home.\nIt was a long, cold and rather dull way.",
    "Hi",
]
# Of the outputs' own size. Weights in bf16 move them by a percent or two.
_EXACT, _ROUNDED = 1e-3, 0.1


def trial_inputs(predictor: Any) -> list[Any]:
    draw = np.random.default_rng(0)
    if isinstance(predictor, ImagePredictor):
        patches = (draw.integers(0, 256, (side, side, 3), np.uint8) for side in (2, 3, 5, 9, 17))
        return [Image.fromarray(patch).resize((300, 240), Image.Resampling.BICUBIC) for patch in patches]
    if isinstance(predictor, TabularPredictor):
        return list(_rows(predictor, draw))
    if isinstance(predictor, TextPredictor):
        return [[text, _TEXTS[number - 1]][: len(predictor.columns)] for number, text in enumerate(_TEXTS)]
    if isinstance(predictor, LMPredictor) and isinstance(predictor.tokenizer, Characters):
        return ["".join(draw.choice(list(predictor.tokenizer.characters), length)) for length in (40, 7)]
    return _TEXTS[:2]


def _rows(predictor: TabularPredictor, draw: np.random.Generator) -> Iterator[dict[str, Any]]:
    features = predictor.features
    for number in range(32):
        numbers = {name: float(draw.normal(fit["mean"], fit["std"])) for name, fit in features.numbers.items()}
        texts = {name: known[draw.integers(len(known))] for name, known in features.categories.items()}
        dates = {name: _date(date["parts"]["time"], draw) for name, date in features.dates.items()}
        if number == 0:
            numbers, texts = dict.fromkeys(numbers, math.nan), dict.fromkeys(texts, "not among them")
            dates = dict.fromkeys(dates, "")
        yield numbers | dates | {name: text.title() if number % 2 else text for name, text in texts.items()}


def _date(fit: dict[str, float], draw: np.random.Generator) -> str:
    return str(np.datetime64(round(86400 * (fit["mean"] + draw.uniform(-1, 1) * fit["std"])), "s"))


def arguments_for(predictor: Any, inputs: list[Any]) -> tuple[Tensor, ...]:
    """The module's, as one batch."""
    with quiet():
        batches = [arguments for _, arguments in predictor.encode(inputs, predictor.config)]
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def prompts_for(predictor: Generating, inputs: list[Any]) -> list[list[int]]:
    return [predictor.prompt(text)[: predictor.config.context] for text in inputs]


@torch.no_grad()
def outputs(predictor: Any, inputs: list[Any]) -> Tensor:
    """Logits; for a number, its distance from the mean in standard deviations."""
    if isinstance(predictor, Generating):
        return logits_of(predictor.module, prompts_for(predictor, inputs))
    return deferred.real(predictor.module(*arguments_for(predictor, inputs))).float()


@torch.no_grad()
def logits_of(model: Any, prompts: list[list[int]]) -> Tensor:
    """One pass, since it reads every weight. Padding is on the right, where no real token sees it."""
    width = max(map(len, prompts))
    output = model(torch.tensor([prompt + prompt[:1] * (width - len(prompt)) for prompt in prompts]))
    logits = deferred.real(getattr(output, "logits", output)).float()
    return torch.cat([own[: len(prompt)] for own, prompt in zip(logits, prompts, strict=True)])


def same_outputs(predictor: Any, expected: Tensor, found: Tensor, reader: str, is_rounded: bool) -> str:
    """`found` is like `expected`, but for onnxruntime, which gives a classifier's probabilities."""
    what = "logits"
    if isinstance(predictor, TabularPredictor) and not predictor.classes:
        what = "values, in standard deviations,"
    elif reader == "onnxruntime":
        what, expected = "probabilities", expected.softmax(1)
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
