from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trainer import InputError
from trainer.recipes.kit import FIXED, SHAPE, DataConfig, OptimizerName, Schedule


@dataclass(kw_only=True)
class ImageConfig(DataConfig):
    """Train an image classifier, from scratch or from a pretrained model."""

    out: Path = Path("runs/image")
    data: str | None = "uoft-cs/cifar10"
    """A folder of class folders, Parquet or WebDataset files, a URL or a Hub dataset."""
    batch_size: int = 128
    """Examples in a step, over all processes and micro-batches."""
    optimizer: OptimizerName | None = None  # type: ignore[assignment]
    """By default fast-muon for the small net, and adamw for a pretrained model."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate; by default 8e-3 from scratch, 5e-5 to 5e-4 pretrained, 3e-3 with a frozen backbone."""
    schedule: Schedule | None = None  # type: ignore[assignment]
    """By default trapezoid with fast-muon, and else linear."""
    weight_decay: float | None = None  # type: ignore[assignment]
    """The weight decay of parameters of two or more dimensions; by default 0.15 with fast-muon, and else 0.3."""
    model: str | None = field(default=None, metadata=FIXED | SHAPE)
    """A `transformers` image model's name or folder, to fine-tune; by default a small residual net."""
    freeze_backbone: bool = field(default=False, metadata=FIXED)
    """Train only the new head of --model."""
    width: int | None = field(default=None, metadata=FIXED | SHAPE)
    """Channels in the small net's first stage, and 8/3 and 14/3 as many in the others; by default 64, 128 and 224."""
    size: int | None = field(default=None, metadata=FIXED | SHAPE)
    """Side of the square that the model sees; by default the pretrained model's, or the images' own up to 64."""
    flip: Literal["auto", "yes", "no"] = "auto"
    """Take an image and its mirror image as the same; auto does unless all are grey, as digits and letters are."""
    label_smoothing: float = 0.1
    """Label smoothing, which applies to the training loss only."""
    image_column: str | None = field(default=None, metadata=FIXED)
    """The column of images; by default `image`, `img` or the only binary one."""
    label: str | None = field(default=None, metadata=FIXED)
    """The column of classes."""

    _recipe = "image"

    @property
    def _half_precisions(self) -> tuple[str, ...]:
        """A model that was pretrained in bf16 or fp32 may have activations beyond fp16's range."""
        return ("bf16",) if self.model else ("bf16", "fp16")

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "width")
        self._at_least(8, "size")
        self._fraction("label_smoothing")
        if self.freeze_backbone and self.model is None:
            raise InputError("--freeze-backbone needs a pretrained --model, such as microsoft/resnet-50")


CONFIG = ImageConfig
