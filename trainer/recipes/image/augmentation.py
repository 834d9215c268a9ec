"""The random changes to training images."""

import math
import random
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainer.recipes.image.data import Centred
from trainer.recipes.image.resident import ResidentImages, fits
from trainer.recipes.kit import WHERE, Levels, Row, Rows, SeededTransform, WholeBatches, open_image

_GENTLE_EPOCHS = 6


class _Shifts:
    """By up to `reach` pixels each way, mirroring at the edge."""

    def __init__(self, size: int, reach: int) -> None:
        self.reach = reach
        padded = np.pad(np.arange(size), reach, mode="reflect")
        self._places = [padded[start : start + size] for start in range(2 * reach + 1)]

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The rows and columns to take, and what is left of the seed."""
        seed, down = divmod(seed, len(self._places))
        seed, across = divmod(seed, len(self._places))
        return self._places[down], self._places[across], seed


class CropAndFlip(SeededTransform):
    """Shifts by up to a sixteenth of the side."""

    def __init__(self, size: int, flip: bool, levels: Levels = None) -> None:
        self._centred, self._flip, self._shifts = Centred(size, levels=levels), flip, _Shifts(size, max(1, size // 16))

    def __call__(self, row: Row, seed: int = 0, epoch: int = 0) -> Row:
        pixels = self._centred(row)["image"]
        rows, columns, coin = self._draw(pixels, seed, epoch)
        columns = columns[:: -1 if self._flip and coin % 2 else 1]
        return {"image": pixels.take(rows, 0).take(columns, 1), "label": row["label"]}

    def _draw(self, pixels: np.ndarray, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray, int]:
        return self._shifts.draw(seed)


class CropAndFlipByEpoch(CropAndFlip):
    """Shifts half as far while the images are still new, and shows each one's two sides in turn (Jordan, 2024)."""

    def __init__(self, size: int, flip: bool, levels: Levels = None) -> None:
        super().__init__(size, flip, levels)
        self._small_shifts = _Shifts(size, max(1, size // 32))

    def _draw(self, pixels: np.ndarray, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray, int]:
        rows, columns, _ = (self._small_shifts if epoch < _GENTLE_EPOCHS else self._shifts).draw(seed)
        return rows, columns, zlib.crc32(pixels.tobytes()) + epoch

    def for_whole_batches(self, rows: Rows, device: torch.device) -> WholeBatches | None:
        size, reach = self._centred.size, self._shifts.reach
        if rows.stacked(np.arange(1)) is None or not fits(len(rows), size, reach, self._flip, device):
            return None
        return partial(self._whole_batch, ResidentImages(rows, size, reach, self._flip, device))

    def _whole_batch(self, images: ResidentImages, chosen: np.ndarray, seeds: np.ndarray, epochs: np.ndarray) -> Any:
        reaches = np.where(epochs < _GENTLE_EPOCHS, self._small_shifts.reach, self._shifts.reach)
        seeds, down = np.divmod(seeds, 2 * reaches + 1)
        is_mirrored = (images.checksums[chosen] + epochs) % 2 * self._flip
        return images.cut(chosen, down - reaches, seeds % (2 * reaches + 1) - reaches, is_mirrored)


@dataclass
class RandomResizedCrop(SeededTransform):
    size: int
    flip: bool
    levels: Levels = None

    def __call__(self, row: Row, seed: int = 0, epoch: int = 0) -> Row:
        draw, image = random.Random(seed), open_image(row["image"], row[WHERE], 2 * self.size, self.levels)
        area, aspect = image.width * image.height * draw.uniform(0.5, 1), math.exp(draw.uniform(-0.29, 0.29))
        width, height = min(image.width, math.sqrt(area * aspect)), min(image.height, math.sqrt(area / aspect))
        left, top = draw.random() * (image.width - width), draw.random() * (image.height - height)
        box = (left, top, min(left + width, image.width), min(top + height, image.height))
        pixels = np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC, box))
        return {"image": pixels[:, ::-1] if self.flip and draw.random() < 0.5 else pixels, "label": row["label"]}
