from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.image import backbone
from trainer.recipes.image.augmentation import CropAndFlip, CropAndFlipByEpoch, RandomResizedCrop
from trainer.recipes.image.config import ImageConfig
from trainer.recipes.image.data import Labelled, load_images, open_labelled
from trainer.recipes.image.predictor import ImagePredictor, small_net
from trainer.recipes.image.resnet import ResNet
from trainer.recipes.kit import (
    Earlier,
    Hints,
    Levels,
    RecipeTask,
    Schedule,
    classification_sums,
    counting_flops,
    current_rules,
    evaluation_mode,
    inherited,
    listing,
    read_recipe,
    say,
    warn_of_variants,
)

# BatchNorm follows the small net's first layer, so the data's own statistics would change nothing.
_PLAIN_INPUT: dict[str, Any] = {"kept": 1.0, "mean": [127.5] * 3, "std": [64.0] * 3}


def build(config: ImageConfig, earlier: Earlier | None = None) -> RecipeTask:
    train, val = open_labelled(config)
    known = (inherited(config, earlier) or {}).get("classes")
    theirs = read_recipe(earlier.assets)["input"] if earlier else {}
    levels = theirs.get("levels") if earlier and earlier.is_resumed else theirs.get("levels") or _levels(train, config)
    classes, (own_size, grey) = _classes(train, known), train.survey(levels)
    processor = backbone.load_processor(config.model) if config.model else None
    expected = backbone.expected_input(processor) if processor else _PLAIN_INPUT | {"size": own_size}
    usual_size, flip = expected["size"], config.flip == "yes" or (config.flip == "auto" and not grey)
    if earlier and earlier.is_resumed:
        expected = theirs
    else:
        expected = expected | {"mirrored": flip and not processor}  # `transformers` could not do it after an export
        expected |= {"levels": levels, "as_stock": bool(processor) and (not earlier or theirs.get("as_stock", False))}
    config = replace(config, size=config.size or usual_size)
    model = (
        backbone.for_classes(config, classes, bool(expected.get("as_stock")))
        if processor
        else small_net(config, classes, expected)
    )
    usual_lr = backbone.default_lr(model, config.freeze_backbone) if processor else 8e-3
    config = _with_usual_optimizer(replace(config, lr=config.lr or usual_lr))
    if isinstance(model, ResNet) and config.optimizer == "fast-muon":
        model.suit_muon()
    say(f"{len(classes)} classes ({listing(classes, 10)}) at {config.size} pixels, {'' if flip else 'not '}mirrored")

    learnt = {"classes": classes, "numbered": train.names, "input": expected | {"size": config.size}}
    predictor = ImagePredictor(config, model, learnt)
    by_epoch = expected.get("augments_by_epoch", True) and not config.streaming
    small_changes = CropAndFlipByEpoch if by_epoch else CropAndFlip
    return replace(
        task_for(predictor, config, (train, val)),
        transform=(RandomResizedCrop if config.model else small_changes)(predictor.centred.size, flip, levels),
        flops=_flops(predictor),
        hints=Hints(suits_compiling=True, uses_every_parameter=not config.model, new_head=known not in (None, classes)),
    )


def task_for(
    predictor: ImagePredictor, config: ImageConfig, splits: tuple[Labelled, Labelled | None] | None = None
) -> RecipeTask:
    train, val = splits or open_labelled(config, predictor.learnt["numbered"])

    def loss(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        smoothing = config.label_smoothing if model.training else 0.0
        return classification_sums(predictor.module.through(model, batch["image"]), batch["label"], smoothing)

    return RecipeTask(
        config=config,
        model=predictor.model,
        train_data=load_images(train, predictor.classes, config, predictor.levels),
        val_data=load_images(val, predictor.classes, config, predictor.levels) if val else "holdout",
        loss=loss,
        val_transform=predictor.centred,
        label="label",
        preview=partial(_preview, predictor),
        show=lambda example: f"class {predictor.classes[example['label']]}",
        assets=predictor.save,
    )


def _levels(train: Labelled, config: ImageConfig) -> Levels:
    if levels := current_rules().matches_libraries and train.levels(config.streaming):
        say(f"images of more than 8 bits are scaled so that {levels[0]:g} is black and {levels[1]:g} is white")
    return levels or None


def _with_usual_optimizer(config: ImageConfig) -> ImageConfig:
    optimizer = config.optimizer or ("adamw" if config.model else "fast-muon")
    schedule: Schedule = "trapezoid" if optimizer == "fast-muon" else "linear"
    weight_decay = 0.15 if optimizer == "fast-muon" else 0.3
    return replace(
        config,
        optimizer=optimizer,
        schedule=config.schedule or schedule,
        weight_decay=weight_decay if config.weight_decay is None else config.weight_decay,
    )


def _classes(train: Labelled, known: list[str] | None) -> list[str]:
    classes = train.classes()
    if known and set(classes) <= set(known):
        return known
    if len(classes) < 2:
        raise InputError(f"{train.source.name} has only the class {listing(classes)}. Give two or more")
    warn_of_variants(classes)
    return classes


def _flops(predictor: ImagePredictor) -> float:
    """Counted here, since they decide whether the run compiles."""
    size = predictor.centred.size
    with evaluation_mode([predictor.model], torch.device("cpu")), counting_flops(predictor.model) as counts:
        predictor.module(torch.zeros(1, size, size, 3))
    return sum(counts) / (2 if predictor.learnt["input"].get("mirrored") else 1)


def _preview(predictor: ImagePredictor, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
    """A grid of validation images: the prediction in green if right; in red, over the true class, if wrong."""
    side, caption, columns, classes = 96, 28, 8, predictor.classes
    shown = {name: values[:32] for name, values in batch.items()}
    guesses, labels = predictor.module.through(model, shown["image"]).argmax(1).tolist(), shown["label"].tolist()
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
