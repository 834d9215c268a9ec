"""A small residual network for small images."""

import torch.nn.functional as F
from torch import Tensor, nn


class Stage(nn.Module):
    """Widens, halves the resolution, and adds one residual convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.widen = nn.Conv2d(inputs, outputs, 2 * stride + 1, stride, padding=stride, bias=False)
        self.widen_norm = nn.BatchNorm2d(outputs)
        self.refine = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.refine_norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling comes first, so that the norm and the activation see a quarter of the pixels.
        x = F.relu(self.widen_norm(F.max_pool2d(self.widen(x), 2, ceil_mode=True)), inplace=True)
        return x + F.relu(self.refine_norm(self.refine(x)), inplace=True)


class ResNet(nn.Module):
    def __init__(self, classes: int, width: int, size: int) -> None:
        super().__init__()
        # A larger image is brought down in the first layer, so that the last one still sees most of it.
        stride = max(1, size // 48)
        middle, last = width * 8 // 3, width * 14 // 3
        self.stages = nn.Sequential(Stage(3, width, stride), Stage(width, middle), Stage(middle, last))
        self.head = nn.Linear(last, classes)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, height, width) normalised pixels to (batch, classes) logits."""
        features = self.stages(images)
        # Not adaptive pooling, whose backward pass has no deterministic kernel on CUDA.
        return self.head(F.max_pool2d(features, tuple(features.shape[2:])).flatten(1))
