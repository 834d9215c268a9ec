"""A pretrained `transformers` image model with a new head, and the input that it expects."""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from trainer import InputError
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.image.data import Centred
from trainer.recipes.image.positions import for_size, resize_positions_deterministically
from trainer.recipes.kit import Norm, from_pretrained, transformers

_HEAD_RATE = 10.0


def load_processor(name: str | Path) -> Any:
    return from_pretrained("AutoImageProcessor", name)


def expected_input(processor: Any) -> dict[str, Any]:
    """The side, the share of the image that evaluation keeps, and the normalisation on a scale of 0 to 255."""
    size, crop = dict(processor.size), dict(getattr(processor, "crop_size", None) or {})
    side = size.get("shortest_edge") or size["height"]
    cropped = crop.get("height", side) if getattr(processor, "do_center_crop", False) else side
    scale = 1 / processor.rescale_factor if getattr(processor, "do_rescale", True) else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
    return {
        "size": cropped,
        "kept": min(1, getattr(processor, "crop_pct", None) or cropped / side),
        "mean": [value * scale for value in mean],
        "std": [value * scale for value in std],
    }


def save_processor(centred: Centred, expected: dict[str, Any], folder: Path) -> None:
    """One that does what evaluation does. The model's own may squash images, and knows nothing of --size."""
    settings = {
        "image_processor_type": "BitImageProcessor",  # resize, crop and normalise, with nothing particular to BiT
        "size": {"shortest_edge": centred.larger},
        "resample": int(Image.Resampling.BICUBIC),
        "crop_size": {"height": centred.size, "width": centred.size},
        "rescale_factor": 1 / 255,
        "image_mean": [value / 255 for value in expected["mean"]],
        "image_std": [value / 255 for value in expected["std"]],
    }
    steps = dict.fromkeys(("do_convert_rgb", "do_resize", "do_center_crop", "do_rescale", "do_normalize"), True)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | steps, indent=1) + "\n")


def for_classes(config: ImageConfig, classes: list[str], as_stock: bool) -> nn.Module:
    """`as_stock`: it takes images of --size with no further argument."""
    model = from_pretrained(
        "AutoModelForImageClassification",
        config.model or "",
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
        num_labels=len(classes),
        ignore_mismatched_sizes=True,
        dtype="float32",
    )
    model = for_size(model, config.size or 0) if as_stock else model
    backbone = set(model.base_model.modules())
    heads = [m for m in model.modules() if m not in backbone and getattr(m, "out_features", None) == len(classes)]
    if not heads:
        raise InputError(f"{config.model} has no linear head to replace. Choose another model")
    for head in heads:  # also when the old one had as many classes
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
            if not config.freeze_backbone:  # at the backbone's careful rate, the head would never catch up
                parameter.lr_scale = _HEAD_RATE
    for name, parameter in model.named_parameters():
        if name.endswith("mask_token"):  # for pretraining only
            parameter.requires_grad_(False)
    resize_positions_deterministically(model)
    model.train()
    if config.freeze_backbone:
        model.base_model.requires_grad_(False).eval()
    return model


def default_lr(model: nn.Module, frozen: bool) -> float:
    """BatchNorm makes a net tolerate a higher rate than a transformer does."""
    return 3e-3 if frozen else 5e-4 if any(isinstance(module, Norm) for module in model.modules()) else 5e-5


def from_saved(folder: Path) -> nn.Module:
    library = transformers("this model")
    settings = from_pretrained("AutoConfig", folder)
    return library.AutoModelForImageClassification.from_config(settings, dtype=torch.float32, trust_remote_code=False)
