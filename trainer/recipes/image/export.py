"""An image classifier as ONNX, and one with a pretrained backbone also for `transformers`."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from trainer.recipes.image.config import ImageConfig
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
        return [Image.fromarray(patch).resize((300, 240), Image.Resampling.BICUBIC) for patch in patches]

    def stock_outputs(self, predictor: ImagePredictor, inputs: list[Any], folder: Path) -> Tensor:
        model = from_pretrained(_KIND, folder, dtype="auto").eval()
        (pixels,), processor = predictor.as_one_batch(inputs), from_pretrained("AutoImageProcessor", folder)
        images = [Image.fromarray(own.numpy()) for own in pixels]
        values = processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
        return model(values.to(model.dtype), **predictor.module.options).logits.float()

    def stock_usage(self, predictor: ImagePredictor, folder: Path) -> str:
        options = "".join(f", {name}={value}" for name, value in predictor.module.options.items())
        return f"""from PIL import Image, ImageOps
from transformers import AutoImageProcessor, {_KIND}

model, processor = {_KIND}.from_pretrained("."), AutoImageProcessor.from_pretrained(".")
{_lines_that_open(predictor)}
inputs = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt").to(model.dtype)
print(model.config.id2label[model(**inputs{options}).logits.argmax().item()])"""

    def onnx_inputs(self, predictor: ImagePredictor) -> OnnxInputs:
        lines = f'{_lines_that_open(predictor)}\ninputs = {{"pixels": np.asarray(image)[None]}}'
        return OnnxInputs(["pixels"], {0: "batch"}, "from PIL import Image, ImageOps", lines)

    def onnx_feed(self, predictor: ImagePredictor, inputs: list[Any], folder: Path) -> dict[str, np.ndarray]:
        return {"pixels": predictor.as_one_batch(inputs)[0].numpy()}


exporter = ImageExporter


def _lines_that_open(predictor: ImagePredictor) -> str:
    size = predictor.centred.size
    larger = round(size / predictor.centred.kept)
    margin = (larger - size) // 2
    crop = f".crop(({margin}, {margin}, {margin + size}, {margin + size}))" if larger > size else ""
    return f"""image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")
image = ImageOps.fit(image, ({larger}, {larger}), Image.Resampling.BICUBIC){crop}"""
