"""Small images that stay on the device, from which one kernel cuts a shifted and mirrored batch."""

import zlib

import numpy as np
import torch
from torch import Tensor

from trainer.recipes.kit import Rows, free_memory, to_device

_SHARE_OF_FREE_MEMORY = 1 / 8
# On a CPU the step dwarfs the loading, so a copy of the data is worth little memory.
_MOST_ON_A_CPU = 2**29
_READ_AT_ONCE = 2048


def fits(count: int, size: int, margin: int, mirrors: bool, device: torch.device) -> bool:
    needed = count * (1 + mirrors) * (size + 2 * margin) ** 2 * 3
    return needed <= _SHARE_OF_FREE_MEMORY * free_memory(device) and (device.type != "cpu" or needed <= _MOST_ON_A_CPU)


class ResidentImages:
    """Each is held with a reflected margin, and beside its mirror image. So any variant is a view of whole lines."""

    def __init__(self, rows: Rows, size: int, margin: int, mirrors: bool, device: torch.device) -> None:
        self._margin, self._device = margin, device
        side, places = size + 2 * margin, torch.from_numpy(np.pad(np.arange(size), margin, mode="reflect"))
        orders = [places, places.flip(0)][: 1 + mirrors]
        # The bytes of a line of each padded variant, by their places in the stored line.
        across = torch.stack([3 * order[:, None] + torch.arange(3) for order in orders]).flatten().to(device)
        pixels = torch.empty(len(rows), len(orders), side, side * 3, dtype=torch.uint8, device=device)
        labels, checksums = [], list[int]()
        for first in range(0, len(rows), _READ_AT_ONCE):
            batch = rows.stacked(np.arange(first, min(first + _READ_AT_ONCE, len(rows))))
            lines = batch["image"].flatten(2).index_select(1, places).to(device).flatten(0, 1)
            variants = lines.gather(1, across.expand(len(lines), -1)).view(-1, side, len(orders), side * 3)
            pixels[first : first + len(variants)] = variants.transpose(1, 2)
            labels.append(batch["label"].numpy())
            checksums += map(zlib.crc32, batch["image"].numpy())
        self._labels, self.checksums = np.concatenate(labels), np.array(checksums, np.int64)
        self._windows = pixels.unfold(2, size, 1).unfold(3, size * 3, 3)
        """(image, mirrored, top, left, line, byte)"""

    def cut(
        self, chosen: np.ndarray, down: np.ndarray, across: np.ndarray, is_mirrored: np.ndarray
    ) -> dict[str, Tensor]:
        """Each image is shifted first, and then mirrored."""
        left = self._margin + np.where(is_mirrored, -across, across)
        plan = np.stack([self._labels[chosen], chosen, is_mirrored, self._margin + down, left])
        labels, *places = to_device(torch.from_numpy(plan), self._device)
        if self._windows.is_cpu:  # NumPy copies whole lines, where torch copies bytes
            lines = torch.from_numpy(self._windows.numpy()[tuple(plan[1:])])
        else:
            lines = self._windows[tuple(places)]
        return {"image": lines.contiguous().unflatten(2, (-1, 3)), "label": labels}
