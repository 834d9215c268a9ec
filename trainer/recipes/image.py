"""The `image` recipe: a small residual net from scratch, or a pretrained model with a new head."""

import inspect
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.evaluate import evaluation_mode
from trainer.messages import listing, say
from trainer.models.resnet import ResNet
from trainer.recipes import image_backbone
from trainer.recipes.classes import class_predictions, classification_sums
from trainer.recipes.configs import ImageConfig
from trainer.recipes.image_data import Centred, CropAndFlip, Labelled, RandomResizedCrop, load_images
from trainer.recipes.sampling import Sampling
from trainer.recipes.saved import inherited_assets, read_recipe, write_recipe
from trainer.report.flops import counting_flops
from trainer.run.warm_start import with_new_head
from trainer.sources.files import File, format_of
from trainer.sources.locate import walk
from trainer.sources.rows import WHERE
from trainer.sources.source import open_sources
from trainer.task import Task

# BatchNorm follows the small net's first layer, so the data's own statistics would change nothing.
_PLAIN_INPUT: dict[str, Any] = {"kept": 1.0, "mean": [127.5] * 3, "std": [64.0] * 3}


class Classifier:
    """The task's loss: from 8-bit pixels to sums."""

    def __init__(self, model: nn.Module, expected: dict[str, Any], smoothing: float) -> None:
        self._statistics, self._smoothing = torch.tensor([expected["mean"], expected["std"]]), smoothing
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if takes_any_size else {}

    def logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        if self._statistics.device != batch["image"].device:
            self._statistics = self._statistics.to(batch["image"].device)
        mean, std = self._statistics
        # Permuted and not copied, the pixels are already channels-last.
        output = model(((batch["image"] - mean) / std).permute(0, 3, 1, 2), **self._options)
        return output if isinstance(output, Tensor) else output.logits

    def __call__(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return classification_sums(self.logits(model, batch), batch["label"], self._smoothing * model.training)


def build(config: ImageConfig, saved: Path | None = None) -> Task:
    train_source, val_source = open_sources(config, "parquet")
    train = Labelled(train_source, config)
    processor = image_backbone.load_processor(config.model) if config.model and not saved else None
    if saved:
        recipe = read_recipe(saved)
        classes, expected, flip = recipe["classes"], recipe["input"], False
        model, train = make_model(config, saved), Labelled(train_source, config, recipe["numbered"])
    else:
        classes, (size, grey) = _classes(train, config), train.survey()
        expected = image_backbone.expected_input(processor) if processor else _PLAIN_INPUT | {"size": size}
        config.size = expected["size"] = config.size or expected["size"]
        flip = config.flip == "yes" or (config.flip == "auto" and not grey)
        model = image_backbone.for_classes(config, classes) if processor else _small_net(config, classes)
        if (inherited := inherited_assets(config)) and read_recipe(inherited)["classes"] != classes:
            with_new_head(model)
        config.lr = config.lr or (image_backbone.default_lr(model, config.freeze_backbone) if processor else 8e-3)
        say(
            f"{len(classes)} classes ({listing(classes, 10)}) at {config.size} pixels, {'' if flip else 'not '}mirrored"
        )
    size, classifier = expected["size"], Classifier(model, expected, config.label_smoothing)

    def write_assets(folder: Path) -> None:
        write_recipe(folder, config, classes=classes, numbered=train.names, input=expected)
        if processor:
            model.config.save_pretrained(folder)  # type: ignore[union-attr,operator]
            processor.save_pretrained(folder)

    return Task(
        model=model,
        train_data=load_images(train, classes, config),
        val_data=load_images(Labelled(val_source, config, train.names), classes, config) if val_source else "holdout",
        loss=classifier,
        transform=RandomResizedCrop(size, flip) if config.model else CropAndFlip(size, flip),
        val_transform=Centred(size, expected["kept"]),
        label="label",
        preview=partial(_preview, classifier, classes),
        show=lambda example: f"class {classes[example['label']]}",
        assets=write_assets,
        flops=_flops(model, classifier, size) if config.compile else None,
    )


def _classes(train: Labelled, config: ImageConfig) -> list[str]:
    classes = train.classes()
    if (inherited := inherited_assets(config)) and set(classes) <= set(known := read_recipe(inherited)["classes"]):
        return list(known)
    if len(classes) < 2:
        raise InputError(f"{train.source.name} has only the class {listing(classes)}. Give two or more")
    return classes


def _small_net(config: ImageConfig, classes: list[str]) -> nn.Module:
    model = ResNet(len(classes), config.width, config.size or 32)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def make_model(config: ImageConfig, saved: Path) -> nn.Module:
    return image_backbone.from_saved(saved) if config.model else _small_net(config, read_recipe(saved)["classes"])


def _flops(model: nn.Module, classifier: Classifier, size: int) -> float:
    """Counted here, since the run cannot put hooks into a compiled model."""
    with evaluation_mode(model, torch.device("cpu")), counting_flops(model) as counts:
        classifier.logits(model, {"image": torch.zeros(1, size, size, 3)})
    return sum(counts)


def _preview(classifier: Classifier, classes: list[str], model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
    """A grid of validation images: the prediction in green if right; in red, over the true class, if wrong."""
    side, caption, columns = 96, 28, 8
    shown = {name: values[:32] for name, values in batch.items()}
    guesses, labels = classifier.logits(model, shown).argmax(1).tolist(), shown["label"].tolist()
    grid = Image.new("RGB", (min(columns, len(labels)) * side, -(-len(labels) // columns) * (side + caption)), "white")
    for number, (pixels, guess, label) in enumerate(zip(shown["image"].cpu().numpy(), guesses, labels, strict=True)):
        tile = Image.new("RGB", (side, side + caption), "white")
        tile.paste(Image.fromarray(pixels).resize((side - 2, side - 2)))
        pen = ImageDraw.Draw(tile)
        pen.text((1, side), classes[guess], "green" if guess == label else "red")
        if guess != label:
            pen.text((1, side + 12), f"is {classes[label]}", "black")
        grid.paste(tile, (number % columns * side, number // columns * (side + caption)))
    return {"predictions": grid}


def predict(
    model: nn.Module, config: ImageConfig, saved: Path, inputs: Sequence[Any], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    recipe, device = read_recipe(saved), next(model.parameters()).device
    classifier, centred = (
        Classifier(model, recipe["input"], 0),
        Centred(recipe["input"]["size"], recipe["input"]["kept"]),
    )
    images = [image for given in inputs for image in _images_in(given)]
    for start in range(0, len(images), 32):
        rows = [{"image": image, "label": 0, WHERE: name} for name, image in images[start : start + 32]]
        pixels = torch.from_numpy(np.stack([centred(row)["image"] for row in rows])).to(device)
        predictions = class_predictions(classifier.logits(model, {"image": pixels}), recipe["classes"])
        yield from ({"input": row[WHERE]} | prediction for row, prediction in zip(rows, predictions, strict=True))


def _images_in(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Image.Image):
        return [(getattr(given, "filename", "") or "image", given)]
    if not os.path.exists(given):
        raise InputError(f"{given} does not exist. Give image files, or folders of them")
    paths = [path for path in walk(Path(given)) if format_of(path.name) == "image"] if os.path.isdir(given) else [given]
    if not paths:
        raise InputError(f"{given} holds no image")
    return [(str(path), File(str(path))) for path in paths]
