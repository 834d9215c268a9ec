"""An image classifier as ONNX, and one with a pretrained backbone also for `transformers`."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from trainer.recipes.image import backbone
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.image.data import Centred
from trainer.recipes.image.predictor import ImagePredictor
from trainer.recipes.kit import Exporter, OnnxInputs, from_pretrained

_KIND = "AutoModelForImageClassification"


class ImageExporter(Exporter):
    def __init__(self, config: ImageConfig) -> None:
        self.formats = ("transformers", "onnx") if config.model else ("onnx",)
        self.own_format = "transformers" if config.model else None

    def trial_inputs(self, predictor: ImagePredictor) -> list[Any]:
        draw = np.random.default_rng(0)
        patches = (draw.integers(0, 256, (side, side, 3), np.uint8) for side in (2, 3, 5, 9, 17))
        shape = (240, 240) if predictor.config.model and not predictor.centred.as_stock else (317, 240)
        return [Image.fromarray(patch).resize(shape, Image.Resampling.BICUBIC) for patch in patches]

    def write_assets(self, predictor: ImagePredictor, stored: Path, folder: Path, format: str | None) -> None:
        predictor.save(folder)

    def stock_outputs(self, predictor: ImagePredictor, inputs: list[Any], folder: Path) -> Tensor:
        model, processor = from_pretrained(_KIND, folder, dtype="auto").eval(), backbone.load_processor(folder)
        values = processor(inputs, return_tensors="pt")["pixel_values"]
        return model(values.to(model.dtype), **predictor.module.options).logits.float()

    def stock_usage(self, predictor: ImagePredictor, folder: Path) -> str:
        options = "".join(f", {name}={value}" for name, value in predictor.module.options.items())
        return f"""{"import numpy as np" + chr(10) if predictor.levels else ""}from PIL import Image, ImageOps
from transformers import AutoImageProcessor, {_KIND}

model, processor = {_KIND}.from_pretrained("."), AutoImageProcessor.from_pretrained(".")
{_lines_that_open(predictor)}
inputs = processor(image, return_tensors="pt").to(model.dtype)
print(model.config.id2label[model(**inputs{options}).logits.argmax().item()])"""

    def onnx_inputs(self, predictor: ImagePredictor) -> OnnxInputs:
        lines = f"{_lines_that_open(predictor)}\n{_lines_that_crop(predictor.centred)}"
        return OnnxInputs(["pixels"], {0: "batch"}, "from PIL import Image, ImageOps", lines)

    def onnx_feed(self, predictor: ImagePredictor, inputs: list[Any], folder: Path) -> dict[str, np.ndarray]:
        """By the card's own lines, which hold nothing but numbers of ours."""
        scopes: list[Any] = [{"image": image, "np": np, "Image": Image, "ImageOps": ImageOps} for image in inputs]
        for scope in scopes:
            exec(_lines_that_crop(predictor.centred), scope)
        return {"pixels": np.concatenate([scope["inputs"]["pixels"] for scope in scopes])}


exporter = ImageExporter


def _lines_that_open(predictor: ImagePredictor) -> str:
    if not predictor.levels:
        return 'image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")'
    low, high = map(float, predictor.levels)
    return f"""values = np.asarray(ImageOps.exif_transpose(Image.open("scan.png")), np.float32)  # of more than 8 bits
values = (values - {low}) * (255 / {high - low})
image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8)).convert("RGB")"""


def _lines_that_crop(centred: Centred) -> str:
    size, larger = int(centred.size), centred.larger
    scaled = f"ImageOps.fit(image, ({larger}, {larger}), Image.Resampling.BICUBIC)"
    if centred.as_stock:
        scaled = f"image.resize([int({larger} * side / min(image.size)) for side in image.size], Image.BICUBIC)"
    return f"""image = {scaled}
left, top = (image.width - {size}) // 2, (image.height - {size}) // 2
inputs = {{"pixels": np.asarray(image.crop((left, top, left + {size}, top + {size})))[None]}}"""
