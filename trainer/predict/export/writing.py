"""Chooses what to write, and lets the folder appear only once it has passed its check."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.adapter import ADAPTER_CONFIG, with_adapter_files
from trainer.checkpoint.export import StateDict, write_model
from trainer.errors import InputError
from trainer.lazy import deferred
from trainer.lazy.stored import Stored
from trainer.messages import say, warn
from trainer.predict.export import checks, gpt_settings, onnx_file, stock, usage
from trainer.predict.export.card import write_card
from trainer.recipes.lm import gpt_neox
from trainer.storage import disk
from trainer.storage.locations import place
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

    @property
    def recipe(self) -> str | None:
        return self.config and self.config._recipe

    @property
    def formats(self) -> list[str]:
        config = self.config
        if self.recipe == "lm":
            return ["transformers"] if config.arch == "gpt" else []
        if self.recipe == "finetune":
            return ["transformers", "onnx"] if config.objective == "classify" else ["transformers"]
        if self.recipe == "image" and config.model:
            return ["transformers", "onnx"]
        return ["onnx"] if self.recipe else []

    def deferred_predictor(self, merge: bool = False) -> Any:
        """A language model's weights are read as they are needed, so that one of any size can be exported."""
        with deferring(self.recipe in ("lm", "finetune")):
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
    if format is None and source.recipe != "lm" and "transformers" in source.formats:
        format = "transformers"  # which the run's own model/ is already
    try:
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        with disk.new_folder(folder.resolve()) as scratch:
            if ours is None:
                weights = _write(source, source.weights, partial(_copy, source.assets), scratch, dtype)
                check, lines = checks.same_weights(weights, scratch), usage.of_weights(scratch)
            else:
                check, lines = _fill(source, ours, scratch, merge, format, dtype, predictor_in)
            write_card(scratch, folder.resolve().name, source.config, source.summary, check, lines)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}. Give another folder") from error
    say(check)
    if format is None and source.formats:
        say(f"these are plain weights. For a model that runs without this package, add --format {source.formats[-1]}")
    return folder


def _new_folder(destination: str | os.PathLike[str]) -> Path:
    if not isinstance(folder := place(destination), Path):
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
    written, weights, as_neox = ours, source.weights, (source.recipe, format) == ("lm", "transformers")
    if merge:
        written = source.deferred_predictor(merge=True)
        weights = {name: deferred.stored(value) for name, value in written.model.state_dict().items()}
    elif as_neox:
        weights = gpt_neox.their_weights(weights, source.config.heads)

    def write_assets(assets: Path) -> None:
        if source.recipe in ("image", "tabular"):
            _copy(source.assets, assets)
        else:  # anew, so that a run of release 1 gets its stop tokens too
            (with_adapter_files(written.model, written.save) or written.save)(assets)
        if as_neox:
            gpt_settings.save(ours, assets)

    _write(source, weights, write_assets, folder, dtype, {"layout": gpt_neox.LAYOUT} if as_neox else {})
    inputs = checks.trial_inputs(ours)
    types = {getattr(value, "dtype", None) for value in (*source.weights.values(), *ours.model.parameters())}
    is_rounded = bool(dtype) or torch.bfloat16 in types
    expected = checks.outputs(ours, inputs)
    if format == "onnx":
        onnx_file.write(source.load_predictor(), inputs, folder, dtype)
        found, reader, lines = onnx_file.outputs(ours, inputs, folder), "onnxruntime", usage.of_onnx(ours)
    elif format == "transformers":
        found, reader = stock.outputs(written, inputs, folder), stock.reader_of(folder)
        lines = usage.of_transformers(written, folder)
    else:
        with deferring(source.recipe == "lm"):
            again = reopen(folder)
        found, reader, lines = checks.outputs(again, inputs), "trainer.load", usage.of_the_trainer()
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
        if dtype and source.recipe and (settings := assets / "config.json").exists():
            disk.write_json(settings, disk.read_json(settings) | {"dtype": "bfloat16"})
        write_model(weights, others, assets, folder, source.summary | (facts or {}))
    return weights


def _copy(assets: Path, folder: Path) -> None:
    """As links, since the assets may be an exported model with all its weights."""
    if assets.is_dir():
        earlier = shutil.ignore_patterns(f"{onnx_file.NAME}*") if (assets / "recipe.json").exists() else None
        shutil.copytree(assets.resolve(), folder, dirs_exist_ok=True, copy_function=os.symlink, ignore=earlier)


def _cast(state: StateDict, dtype: str | None) -> StateDict:
    def is_cast(value: Any) -> bool:
        return isinstance(value, Tensor | Stored) and value.dtype.is_floating_point and dtype is not None

    return {name: value.to(torch.bfloat16) if is_cast(value) else value for name, value in state.items()}
