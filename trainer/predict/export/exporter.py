"""All that an export asks of a recipe. Its `export.exporter(config)` gives one of these."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trainer.checkpoint.export import StateDict, assets_among, copy_tree
from trainer.checkpoint.manifest import RECIPE

ONNX_FILE = "model.onnx"
TRIAL_TEXTS = [
    "What is 12 plus 30?",
    "The café was closed, so we walked home.\nIt was a long, cold and rather dull way.",
    "Hi",
]


class OnnxInputs(NamedTuple):
    names: list[str]
    """Of the module's arguments."""
    free_sizes: dict[int, str]
    imports: str
    lines: str
    """For the card: they set `inputs` to one example."""


class Exporter(ABC):
    """A recipe implements the methods of those formats that it has."""

    formats: tuple[str, ...] = ()
    own_format: str | None = None
    """The one that the run's model/ has already."""
    may_be_large = False
    """Then its weights are read as they are needed, so that a model of any size can be exported."""

    @abstractmethod
    def trial_inputs(self, predictor: Any) -> list[Any]:
        """Made up, so that the data need not be at hand."""

    def write_assets(self, predictor: Any, stored: Path, folder: Path, format: str | None) -> None:
        copy_assets(stored, folder)

    def weights_for(self, format: str | None, weights: StateDict) -> tuple[StateDict, str | None]:
        """And the name of their layout, if it is not the model's own. `export.own_weights` reads that back."""
        return weights, None

    def stock_outputs(self, predictor: Any, inputs: list[Any], folder: Path) -> Tensor:
        """As `predictor.raw_outputs`, from the export as `transformers` or `peft` loads it."""
        raise NotImplementedError

    def stock_usage(self, predictor: Any, folder: Path) -> str:
        """For the card: the lines that use it with those libraries."""
        raise NotImplementedError

    def onnx_inputs(self, predictor: Any) -> OnnxInputs:
        raise NotImplementedError

    def onnx_feed(self, predictor: Any, inputs: list[Any], folder: Path) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def complete_onnx(self, model: Any, predictor: Any) -> None:  # noqa: B027
        """Change the traced graph in place."""


def copy_assets(assets: Path, folder: Path) -> None:
    """They may be an exported model, whose weights and graph are left behind."""
    if assets.is_dir():
        names = {path.name for path in assets.iterdir()}
        earlier = {name for name in names if name.startswith(ONNX_FILE) and RECIPE in names}
        for name in assets_among(names) - earlier:
            copy_tree(assets / name, folder / name)


def prepend_nodes(graph: Any, nodes: list[Any]) -> None:
    later = list(graph.node)
    del graph.node[:]
    graph.node.extend(nodes + later)
