"""The recipes' settings. This module does not import torch."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Literal

from trainer.errors import InputError
from trainer.sources.options import DataConfig


@dataclass(kw_only=True)
class RecipeConfig(DataConfig):
    _recipe: ClassVar[str]


@dataclass(kw_only=True)
class LMConfig(RecipeConfig):
    """Train a language model from scratch on text."""

    out: Path = Path("runs/lm")
    data: str | None = None
    """Text or documents: a file, folder, glob, URL or Hub dataset. By default Python's standard library."""
    lr: float = 3e-3
    """The peak learning rate."""
    arch: Literal["gpt", "lstm"] = "gpt"
    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 128
    """Tokens in a sequence."""
    dropout: float = 0.0
    tokenizer: str | None = None
    """char (the default), byte (the default for streams), or a Hugging Face tokenizer's name or folder."""
    lines: bool = False
    """Each line (or row) is one example, padded, instead of being packed with the others."""
    text_column: str | None = None
    """By default `text`, or the only column of text."""

    _recipe = "lm"
    _architecture = frozenset({"arch", "layers", "heads", "width", "context", "tokenizer", "lines"})
    _fixed = DataConfig._fixed | _architecture | {"text_column"}

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "layers", "heads", "width", "context")
        self._fraction("dropout")
        if self.arch == "gpt" and self.width % (2 * self.heads):
            raise InputError(
                f"--width {self.width} does not divide into --heads {self.heads} of an even size. "
                f"Make it a multiple of {2 * self.heads}"
            )


@dataclass(kw_only=True)
class ImageConfig(RecipeConfig):
    """Train an image classifier, from scratch or from a pretrained model."""

    out: Path = Path("runs/image")
    data: str | None = "uoft-cs/cifar10"
    """A folder of class folders, Parquet or WebDataset files, a URL or a Hub dataset."""
    batch_size: int = 128
    """Examples in a step, over all processes and micro-batches."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate; by default 8e-3 from scratch, 5e-5 to 5e-4 pretrained, 3e-3 with a frozen backbone."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "linear"
    """After warm-up: cosine to 10%, linear to 0, constant, or constant then linear over the last fifth."""
    weight_decay: float = 0.3
    """Applied to parameters of two or more dimensions only."""
    model: str | None = None
    """A `transformers` image model's name or folder, to fine-tune; by default a small residual net."""
    freeze_backbone: bool = False
    """Train only the new head of --model."""
    width: int = 48
    """Channels in the small net's first stage."""
    size: int | None = None
    """Side of the square that the model sees; by default the pretrained model's, or the images' own up to 64."""
    flip: Literal["auto", "yes", "no"] = "auto"
    """Mirror training images at random; auto does unless they are all grey, as digits and letters are."""
    label_smoothing: float = 0.1
    """In the training loss only."""
    image_column: str | None = None
    label: str | None = None
    """The column of classes."""

    _recipe = "image"
    _architecture = frozenset({"model", "width", "size"})
    _fixed = DataConfig._fixed | _architecture | {"freeze_backbone", "image_column", "label"}

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "width")
        self._at_least(8, "size")
        self._fraction("label_smoothing")
        if self.freeze_backbone and self.model is None:
            raise InputError("--freeze-backbone needs a pretrained --model, such as microsoft/resnet-50")


@dataclass(kw_only=True)
class TabularConfig(RecipeConfig):
    """Train a residual MLP to predict one column of a table."""

    out: Path = Path("runs/tabular")
    eval_every: int = 100
    """Steps between evaluations; 0 is the last step only."""
    label: str | None = None
    """The column to predict."""
    task: Literal["classification", "regression"] | None = None
    """By default regression if the label has fractions or more than 20 different numbers."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    categorical: tuple[str, ...] = ()
    """Columns to take as categories, although they hold numbers or look like ids."""
    missing: tuple[str, ...] = ()
    """Cell texts that mean "no value". In columns of numbers the usual ones, such as NA, always do."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark; by default detected."""
    layers: int = 2
    width: int = 64
    dropout: float = 0.1

    _recipe = "tabular"
    _architecture = frozenset({"label", "task", "ignore", "categorical", "layers", "width"})
    _fixed = DataConfig._fixed | _architecture | {"missing", "decimal"}

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "layers", "width")
        self._fraction("dropout")
        if self.streaming:
            raise InputError("--streaming does not apply to tabular, which needs whole columns to type them. Drop it")


@dataclass(kw_only=True)
class FinetuneConfig(RecipeConfig):
    """Fine-tune a Hugging Face causal language model on conversations or text."""

    out: Path = Path("runs/finetune")
    batch_size: int = 8
    """Examples in a step, over all processes and micro-batches."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate; by default 2e-4 for LoRA and 2e-5 for full fine-tuning."""
    weight_decay: float = 0.0
    """Applied to parameters of two or more dimensions only."""
    log_every: int = 10
    """Steps between log points. The last step always logs, evaluates and saves."""
    shuffle_window: int = 2000
    """Rows of a stream that are shuffled together."""
    model: str | None = None
    """A causal language model's Hub name or folder."""
    revision: str | None = None
    """A branch, tag or commit of --model. A run keeps to the commit that it began with."""
    method: Literal["lora", "full"] = "lora"
    lora_rank: int = 8
    """Alpha is twice this."""
    lora_dropout: float = 0.0
    lora_targets: tuple[str, ...] = ()
    """Names of the layers that get an adapter; by default every linear layer of the blocks."""
    base_dtype: Literal["fp32", "bf16"] = "fp32"
    """bf16 halves the memory of LoRA's frozen weights."""
    context: int = 1024
    """Longer rows are cut to this many tokens, and dropped if no target is left."""
    prompt_column: str | None = None
    response_column: str | None = None
    messages_column: str | None = None
    text_column: str | None = None

    _recipe = "finetune"
    _architecture = frozenset({"model", "method", "lora_rank", "lora_targets", "base_dtype"})
    _fixed = DataConfig._fixed | (_architecture - {"model"}) | {"context", "prompt_column", "response_column"}
    _fixed |= {"messages_column", "text_column"}
    _free = DataConfig._free | {"model", "revision"}  # the recipe compares the weights behind them

    def validate(self) -> None:
        super().validate()
        self._at_least(1, "lora_rank")
        self._at_least(2, "context")
        self._fraction("lora_dropout")
        if self.model is None:
            raise InputError("--model is missing. Give one such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
        if (self.prompt_column is None) != (self.response_column is None):
            raise InputError("--prompt-column and --response-column go together. Give both")
        if sum(map(bool, (self.prompt_column, self.messages_column, self.text_column))) > 1:
            raise InputError("give only one of --prompt-column, --messages-column and --text-column")
        if self.method == "full" and (self.lora_targets or self.lora_dropout or self.base_dtype != "fp32"):
            raise InputError("--lora-targets, --lora-dropout and --base-dtype do not apply to --method full. Drop them")


CONFIGS: dict[str, type[RecipeConfig]] = {
    kind._recipe: kind for kind in (LMConfig, ImageConfig, TabularConfig, FinetuneConfig)
}


def recipe_module(name: str) -> Any:
    """Each has `build(config, saved=None)`, `make_model(config, saved)` and `predict(...)`."""
    return import_module(f"trainer.recipes.{name}")
