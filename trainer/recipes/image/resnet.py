"""A small residual network for small images."""

import torch.nn.functional as F
from torch import Tensor, nn

_USUAL_WIDTHS = (64, 128, 224)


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
    def __init__(self, classes: int, width: int | None, size: int, mirrored: bool = False) -> None:
        """If `mirrored`, then outside training it answers for the image and its mirror image together."""
        super().__init__()
        # A larger image is brought down in the first layer, so that the last one still sees most of it.
        stride = max(1, size // 48)
        first, middle, last = (width, width * 8 // 3, width * 14 // 3) if width else _USUAL_WIDTHS
        self.stages = nn.Sequential(Stage(3, first, stride), Stage(first, middle), Stage(middle, last))
        self.head = nn.Linear(last, classes)
        self.mirrored = mirrored

    def suit_muon(self) -> None:
        """Beside kernels that Muon trains, a gentle head and norms that learn mainly their biases do better."""
        for parameter in self.head.parameters():
            parameter.detach().mul_(0.25)
            vars(parameter)["lr_scale"] = 0.25
        for norm in (module for module in self.modules() if isinstance(module, nn.BatchNorm2d)):
            vars(norm.weight)["lr_scale"], vars(norm.bias)["lr_scale"] = 0.1, 4.0

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, height, width) normalised pixels to (batch, classes) logits."""
        logits = self._one_view(images)
        return (logits + self._one_view(images.flip(3))) / 2 if self.mirrored and not self.training else logits

    def _one_view(self, images: Tensor) -> Tensor:
        features = self.stages(images)
        # Not adaptive pooling, whose backward pass has no deterministic kernel on CUDA.
        return self.head(F.max_pool2d(features, tuple(features.shape[2:])).flatten(1))
