"""Chooses what to write, and lets the folder appear only once it has passed its check."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.catalog import recipe_part
from trainer.checkpoint.export import StateDict, write_model
from trainer.checkpoint.manifest import ADAPTER_CONFIG
from trainer.errors import InputError
from trainer.lazy import deferred
from trainer.lazy.stored import Stored
from trainer.messages import say, warn
from trainer.predict.export import checks, onnx_file, stock, usage
from trainer.predict.export.card import ADAPTER_IN_A_PIPELINE, write_card
from trainer.predict.export.exporter import Exporter, copy_assets
from trainer.predict.recipe_file import adapters_base, take_out_local_paths
from trainer.storage import disk
from trainer.storage.locations import location
from trainer.training.deferred_init import deferring


@dataclass
class Exported:
    weights: StateDict
    others: dict[str, StateDict]
    assets: Path
    summary: dict[str, Any]
    config: Any
    """The recipe's, or None for a user's own script."""
    load_predictor: Callable[[], Any]
    """A new one on the CPU at each call."""

    @cached_property
    def exporter(self) -> Exporter | None:
        return self.config and recipe_part(self.config._recipe, "export").exporter(self.config)

    @property
    def formats(self) -> tuple[str, ...]:
        return self.exporter.formats if self.exporter else ()

    def deferring(self) -> AbstractContextManager[None]:
        return deferring(bool(self.exporter and self.exporter.may_be_large))

    def deferred_predictor(self, merge: bool = False) -> Any:
        with self.deferring():
            predictor = self.load_predictor()
            return predictor.merged() if merge else predictor


def write_export(
    source: Exported,
    destination: str | os.PathLike[str],
    merge: bool,
    format: str | None,
    dtype: str | None,
    predictor_in: Callable[[Path], Any],
) -> Path:
    folder = _new_folder(destination)
    _refuse_what_does_not_apply(source, merge, format, dtype)
    if format == "onnx":
        onnx_file.require_libraries()
    ours = _predictor_if_any(source, is_needed=merge or format is not None)
    format = format or (source.exporter.own_format if source.exporter else None)
    try:
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        with disk.new_folder(folder.resolve()) as scratch:
            if ours is None:
                weights = _write(source, source.weights, partial(copy_assets, source.assets), scratch, dtype)
                check, lines = checks.same_weights(weights, scratch), usage.of_weights(scratch)
            else:
                check, lines = _fill(source, ours, scratch, merge, format, dtype, predictor_in)
            write_card(scratch, folder.resolve().name, source.config, source.summary, check, lines)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}. Give another folder") from error
    say(check)
    if (folder / ADAPTER_CONFIG).exists() and source.config:
        say(ADAPTER_IN_A_PIPELINE)
    if (folder / ADAPTER_CONFIG).exists() and os.path.isabs(base := adapters_base(folder) or ""):
        say(
            f"{ADAPTER_CONFIG} holds the path {base}, by which peft finds the base model. Before you publish the "
            "export, put the model's Hub name there, or add --merge"
        )
    if format is None and source.formats:
        say(f"these are plain weights. For a model that runs without this package, add --format {source.formats[-1]}")
    return folder


def _new_folder(destination: str | os.PathLike[str]) -> Path:
    if not isinstance(folder := location(destination), Path):
        raise InputError(f"an export goes into a folder on this machine, and {folder} is a URL. Give a folder")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Nothing was changed. Give a new one")
    return folder


def _refuse_what_does_not_apply(source: Exported, merge: bool, format: str | None, dtype: str | None) -> None:
    if dtype not in (None, "bf16"):
        raise InputError(f"--dtype must be bf16, not {dtype}. Without it the weights stay as they are")
    if source.config is None and (merge or format):
        raise InputError(
            f"{'--merge' if merge else '--format'} needs the model's code, and this run is of your own script. "
            "Load `trainer.load(RUN).weights` into your model; docs/export.md has the lines from there to ONNX"
        )
    if merge and not (source.assets / ADAPTER_CONFIG).exists():
        raise InputError("--merge applies to LoRA runs, and this is not one. Drop the flag")
    if format is not None and format not in source.formats:
        remedy = f"Give --format {' or '.join(source.formats)}" if source.formats else "Drop the flag for plain weights"
        raise InputError(f"this model cannot be written as --format {format}. {remedy}")


def _fill(
    source: Exported,
    ours: Any,
    folder: Path,
    merge: bool,
    format: str | None,
    dtype: str | None,
    reopen: Callable[[Path], Any],
) -> tuple[str, str]:
    """Returns what the check has shown, and the lines that use the model."""
    exporter, written, weights = source.exporter, ours, source.weights
    assert exporter
    if merge:
        written = source.deferred_predictor(merge=True)
        weights = {name: deferred.stored(value) for name, value in written.model.state_dict().items()}
    weights, layout = exporter.weights_for(format, weights)
    write_assets = partial(exporter.write_assets, written, source.assets, format=format)
    _write(source, weights, write_assets, folder, dtype, {"layout": layout} if layout else {})

    inputs = exporter.trial_inputs(ours)
    types = {getattr(value, "dtype", None) for value in (*source.weights.values(), *ours.model.parameters())}
    is_rounded, expected = bool(dtype) or torch.bfloat16 in types, ours.raw_outputs(inputs)
    if format == "onnx":
        onnx_file.write(exporter, source.load_predictor(), inputs, folder, dtype)
        found, reader = onnx_file.outputs(exporter, ours, inputs, folder), "onnxruntime"
        lines = usage.of_onnx(ours, exporter.onnx_inputs(ours))
    elif format == "transformers":
        with torch.no_grad():
            found, reader = exporter.stock_outputs(written, inputs, folder), stock.reader_of(folder)
        lines = exporter.stock_usage(written, folder)
    else:
        with source.deferring():
            again = reopen(folder)
        found, reader, lines = again.raw_outputs(inputs), "trainer.load", usage.of_the_trainer()
    return checks.same_outputs(ours, expected, found, reader, is_rounded), lines


def _predictor_if_any(source: Exported, is_needed: bool) -> Any:
    """Copying weights needs neither an adapter's base model nor any extra."""
    if source.config is None:
        return None
    try:
        return source.deferred_predictor()
    except InputError as error:
        if is_needed:
            raise
        warn(f"the weights are written without a trial of their predictions: {error}")
        return None


def _write(
    source: Exported,
    weights: StateDict,
    write_assets: Callable[[Path], None],
    folder: Path,
    dtype: str | None,
    facts: dict[str, Any] | None = None,
) -> StateDict:
    weights, others = _cast(weights, dtype), [(name, _cast(state, dtype)) for name, state in source.others.items()]
    with tempfile.TemporaryDirectory() as scratch:
        write_assets(assets := Path(scratch))
        if source.config:
            take_out_local_paths(assets)
        if dtype and source.config and (settings := assets / "config.json").exists():
            disk.write_json(settings, disk.read_json(settings) | {"dtype": "bfloat16"})
        write_model(weights, others, assets, folder, source.summary | (facts or {}))
    return weights


def _cast(state: StateDict, dtype: str | None) -> StateDict:
    def is_cast(value: Any) -> bool:
        return isinstance(value, Tensor | Stored) and value.dtype.is_floating_point and dtype is not None

    return {name: value.to(torch.bfloat16) if is_cast(value) else value for name, value in state.items()}
