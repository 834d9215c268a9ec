import inspect
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.image import backbone
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.image.data import Centred
from trainer.recipes.image.resnet import ResNet
from trainer.recipes.kit import (
    WHERE,
    Encoded,
    File,
    OnePass,
    class_predictions,
    format_of,
    read_recipe,
    walk,
    write_recipe,
)


class PixelClassifier(nn.Module):
    """From 8-bit pixels (batch, height, width, 3) to logits."""

    statistics: Tensor

    def __init__(self, model: nn.Module, mean: list[float], std: list[float], as_stock: bool) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("statistics", torch.tensor([mean, std]))
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if takes_any_size and not as_stock else {}

    def forward(self, pixels: Tensor) -> Tensor:
        return self.through(self.model, pixels)

    def through(self, model: nn.Module, pixels: Tensor) -> Tensor:
        """Training passes the model as the launch has wrapped it."""
        if self.statistics.device != pixels.device:
            self.statistics = self.statistics.to(pixels.device)
        mean, std = self.statistics
        # Permuted and not copied, the pixels are already channels-last.
        output = model(((pixels - mean) / std).permute(0, 3, 1, 2), **self.options)
        return output if isinstance(output, Tensor) else output.logits


class ImagePredictor(OnePass):
    module: PixelClassifier
    classes: list[str]
    takes_images = True

    def __init__(self, config: ImageConfig, model: Any, learnt: dict[str, Any]) -> None:
        """`learnt` has the `classes`, the names of the data's `numbered` labels, and the `input` to give the model."""
        self.config, self.model, self.learnt = config, model, learnt
        self.classes, expected = learnt["classes"], learnt["input"]
        self.levels, as_stock = expected.get("levels"), expected.get("as_stock", False)
        self.module = PixelClassifier(model, expected["mean"], expected["std"], as_stock)
        self.centred = Centred(expected["size"], expected["kept"], self.levels, as_stock)

    def encode(self, inputs: Sequence[Any], config: ImageConfig) -> Iterator[Encoded]:
        images = [image for given in inputs for image in _images_in(given)]
        for start in range(0, len(images), 32):
            rows = [{"image": image, "label": 0, WHERE: name} for name, image in images[start : start + 32]]
            pixels = np.stack([self.centred(row)["image"] for row in rows])
            yield [row[WHERE] for row in rows], (torch.from_numpy(pixels),)

    def from_a_request(self, given: Any) -> Any:
        if not isinstance(given, bytes):
            raise InputError("an input must be an image")
        return given

    def arguments(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (batch["image"],)

    def decode(self, output: Tensor) -> list[dict[str, Any]]:
        return class_predictions(output, self.classes)

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, **self.learnt)
        if self.config.model:
            self.model.config.save_pretrained(folder)  # type: ignore[union-attr,operator]
            backbone.save_processor(self.centred, self.learnt["input"], folder)


def load(config: ImageConfig, assets: Path) -> ImagePredictor:
    recipe = read_recipe(assets)
    model = backbone.from_saved(assets) if config.model else small_net(config, recipe["classes"], recipe["input"])
    return ImagePredictor(config, model, {name: recipe[name] for name in ("classes", "numbered", "input")})


def small_net(config: ImageConfig, classes: list[str], expected: dict[str, Any]) -> nn.Module:
    model = ResNet(len(classes), config.width, config.size or 32, expected["mirrored"])
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _images_in(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Image.Image):
        return [(getattr(given, "filename", "") or "image", given)]
    if isinstance(given, bytes):
        return [("image", given)]
    if not os.path.exists(given):
        raise InputError(f"{given} does not exist. Give image files, or folders of them")
    paths = [path for path in walk(Path(given)) if format_of(path.name) == "image"] if os.path.isdir(given) else [given]
    if not paths:
        raise InputError(f"{given} holds no image")
    return [(str(path), File(str(path))) for path in paths]
