"""A trained model, from its run folder alone: score it, predict with it, export it."""

import os
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.catalog import recipe_configs, recipe_part
from trainer.checkpoint.export import (
    StateDict,
    checkpoint_others,
    checkpoint_weights,
    read_model,
    read_others,
    refuse_damage,
)
from trainer.checkpoint.inventory import SUMMARY, model_flaws, read_summary
from trainer.checkpoint.manifest import MANIFEST, RECIPE, STATE, list_checkpoints, refuse_newer
from trainer.checkpoint.raw_tensor_file import MODEL_REMEDY
from trainer.credentials import has_lost_credentials
from trainer.data.holdout import scored_part
from trainer.data.opening import Single, open_data, validation_fingerprint
from trainer.devices.device import default_device
from trainer.errors import InputError, refuse_other_names
from trainer.formats.checkpoints import upgrade_state
from trainer.formats.records import rules_of
from trainer.formats.streams import stream_reader
from trainer.lazy import deferred
from trainer.lazy.stored import Stored
from trainer.messages import warn
from trainer.parallel.ranks import Ranks
from trainer.predict.exact_match import ExactMatch, compiled
from trainer.predict.export.card import summary_of
from trainer.predict.export.writing import Exported, write_export
from trainer.predict.predictor import PROMPTS_AT_ONCE
from trainer.predict.recipe_file import read_recipe
from trainer.predict.remedies import remedies_after_training
from trainer.predict.sampling import Sampling
from trainer.predict.scores import scores_of
from trainer.process.host import restoring, until_the_end
from trainer.report.metrics import best_record, loss_of_lines, read_metrics
from trainer.rules import following
from trainer.run.folder import RunFolder, require_sound_assets
from trainer.run.warm_start import open_checkpoint
from trainer.sources.options import DataConfig
from trainer.storage import disk
from trainer.storage.locations import Location, local_copy, location
from trainer.task import Task
from trainer.training.frozen import fingerprint


def load(run: str | os.PathLike[str], checkpoint: str | int | None = None) -> "Trained":
    """Open a run or an exported model, in a folder or at a URL.

    `checkpoint` is "last", "best" or a step; by default the final model.
    """
    path = location(run)
    if (path / MANIFEST).exists() and checkpoint is None:
        path, checkpoint = path.resolve().parent.parent, open_checkpoint(path, Ranks(alone=True)).state["step"]
    folder = RunFolder(path)
    record = None if (path / SUMMARY).exists() else folder.record()
    if record and checkpoint is None and folder.summary() is None and folder.model.exists():
        if (folder.model / SUMMARY).exists():
            refuse_damage(folder.model, list(model_flaws(folder.model, reads_the_weights=False)))
        warn(f"{folder.model} has no {SUMMARY}, so the newest checkpoint is used. {MODEL_REMEDY}")
    if record is None:
        if not (path / SUMMARY).exists():
            raise InputError(
                f"{path} is neither a run folder nor an exported model: it has no config.json of a run, and no "
                f"{SUMMARY}. Check the path, or export the model again"
            )
        if checkpoint is not None:
            raise InputError(f"{path} is an exported model, which has no checkpoints. Give its run folder")
    elif checkpoint is not None or not folder.is_finished(record["settings"]["steps"], record["settings"]["patience"]):
        chosen = _checkpoint_folder(folder.where_it_counts(), record, str(checkpoint or "last"))
        opened = open_checkpoint(chosen, Ranks(alone=True))
        opened.hold_open()
        require_sound_assets(folder)
        summary = summary_of(opened.state["step"], record, read_metrics(folder.where_it_counts().path))
        return Trained(checkpoint_weights(opened), dict(checkpoint_others(opened)), summary, folder.assets, record)
    model = path if record is None else folder.model
    summary = read_summary(model) or {}
    refuse_newer(model, summary.get("format"))
    refuse_damage(model, list(model_flaws(model, reads_the_weights=False)))
    summary = summary_of(summary["step"], record, []) | {
        k: summary[k] for k in ("validation", "settings") if k in summary
    }
    return Trained(read_model(model), dict(read_others(model)), summary, model, record)


def _checkpoint_folder(folder: RunFolder, record: dict[str, Any], wanted: str) -> Location:
    kept = list_checkpoints(folder.checkpoints)
    if not kept:
        raise InputError(f"{folder.path} has no checkpoint yet. Train it further")
    if wanted == "best":
        lines = read_metrics(folder.path)
        with suppress(OSError, ValueError, KeyError):
            return kept[_recorded_best(folder, kept[max(kept)], lines)]
        scored = [line for line in lines if line["step"] in kept]
        if (best := best_record(scored, record)) is None:
            raise InputError(f"no checkpoint of {folder.path} has been evaluated, so none is the best. Choose last")
        return kept[best["step"]]
    step = max(kept) if wanted == "last" else int(wanted) if wanted.isdecimal() else None
    if step not in kept:
        raise InputError(f"{folder.path} has no checkpoint {wanted}. Choose last, best, or {', '.join(map(str, kept))}")
    return kept[step]


def _recorded_best(folder: RunFolder, newest: Location, lines: list[dict[str, Any]]) -> int:
    """By the run's own records, which outlast damage to its metrics. A checkpoint is older than its own evaluation."""
    state, summary = upgrade_state(disk.read_json(newest / STATE)), folder.summary() or {}
    if summary.get("run_step") == state["step"] and "best_step" in summary:
        return summary["best_step"]
    if state["evaluation_owed"] and (
        loss := loss_of_lines(folder.path, lines, state["step"] - 1, state["lines_before"])
    ):
        raise InputError(f"{loss}. Or give the run's command, which finds its best step again")
    best, own = state["parts"]["best"], (line for line in lines if line["step"] == state["step"])
    tag, sign, _ = best["basis"]
    scores = [sign * line[tag] for line in own if line.get(tag) is not None]
    return state["step"] if scores and (best["step"] is None or scores[0] < best["score"]) else best["step"]


class Trained:
    """It returns an object with these members."""

    step: int
    """The step that the weights are from."""
    recipe: str | None
    """The recipe that trained it; None for a script of your own."""

    def __init__(
        self,
        weights: StateDict,
        others: dict[str, StateDict],
        summary: dict[str, Any],
        assets: Location,
        record: dict[str, Any] | None,
    ) -> None:
        self._stored, self._stored_others, self._summary = weights, others, summary
        self.step = summary["step"]
        self._assets, self._record = local_copy(assets), record
        self._saved = read_recipe(self._assets) if (self._assets / RECIPE).exists() else None
        self.recipe = self._saved["recipe"] if self._saved else None
        self._device = default_device()

    @cached_property
    def weights(self) -> StateDict:
        """A state dict for the plain model."""
        return _tensors(self._stored)

    @cached_property
    def others(self) -> dict[str, StateDict]:
        """The state dicts of the further models that the loop named in `run.restore`."""
        return {name: _tensors(state) for name, state in self._stored_others.items()}

    def _config(self, stored: dict[str, Any]) -> DataConfig:
        if self._saved is None or self.recipe not in recipe_configs():
            raise InputError(
                "this run is of your own script, whose model only that script can build. In Python: "
                "model.load_state_dict(trainer.load(RUN).weights)"
            )
        kind = recipe_configs()[self.recipe]
        values = stored | self._saved["settings"] | {"init_from": None}
        return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})

    @restoring()
    def _load_predictor(self, weights: StateDict) -> Any:
        config = self._config({})
        predictor = recipe_part(self.recipe, "predictor").load(config, self._assets)
        model = predictor.model
        trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        refuse_other_names(trainable | (weights.keys() & model.state_dict()), weights, str(self._assets))
        model.load_state_dict(_tensors(weights), strict=False)  # an adapter has no base weights
        predictor.module.eval()
        return predictor

    @cached_property
    def _predictor(self) -> Any:
        predictor = self._load_predictor(self.weights)
        predictor.module.to(self._device)
        return predictor

    @property
    def model(self) -> nn.Module:
        """The recipe's model with these weights, in eval mode."""
        return self._predictor.model

    @restoring()
    @remedies_after_training()
    def predict(
        self, *inputs: Any, encoding: str | None = None, separator: str | None = None, **sampling: Any
    ) -> list[dict[str, Any]]:
        """Images (files, folders, PIL), tables (files, dicts), texts or prompts. `trainer predict` has `sampling`."""
        config, options = self._config({"encoding": encoding, "separator": separator}), Sampling(**sampling)
        DataConfig.validate(config)
        predictor = self._predictor
        with torch.inference_mode():
            return list(predictor.predict(inputs, config, options))

    @restoring()
    @remedies_after_training()
    def evaluate(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        encoding: str | None = None,
        separator: str | None = None,
        val_rows: int | None = None,
        exact_match: bool = False,
        answer_pattern: str | None = None,
        max_tokens: int = 512,
        batch_size: int = PROMPTS_AT_ONCE,
    ) -> dict[str, Any]:
        """Figures on `data`, by default the run's own validation data; see `trainer evaluate` for the rest."""
        config = self._own_validation() if data is None else self._other_validation(os.fspath(data))
        given = {"encoding": encoding, "separator": separator, "val_rows": val_rows}
        config = replace(config, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
        DataConfig.validate(config)
        until_the_end(following(rules_of(self._record if data is None else None)))
        if not exact_match and answer_pattern is None:
            return _flat(self._scores(config, is_own=data is None))
        pattern = compiled(answer_pattern)
        if min(max_tokens, batch_size) < 1:
            raise InputError("--max-tokens and --batch-size must be at least 1")
        if not self._predictor.generates:
            raise InputError("--exact-match scores generated answers, and this model generates none. Drop the flag")
        matching = ExactMatch(self._predictor, pattern, max_tokens, batch_size)
        return _flat(self._with_exact_match(matching, config, is_own=data is None))

    def _open(self, config: DataConfig) -> tuple[Task, dict[str, Single]]:
        task = recipe_part(self.recipe, "task").task_for(self._predictor, config)
        return task, open_data(task, stream_reader(self._record))[1]

    def _scores(self, config: DataConfig, is_own: bool) -> dict[str, dict[str, Any]]:
        task, sets = self._open(config)
        if is_own and self._record and validation_fingerprint(sets) != self._record["data"]["val"]:
            warn("the validation data has changed since the run, so these figures are not the run's own")
        for name, module in task.frozen.items():
            if self._record and self._record["data"].get(f"frozen model {name}") != fingerprint(module):
                warn(f"the {name} model has changed since the run, so these figures are not against the run's own")
        precision = self._record["launch"]["precision"] if self._record else "fp32"
        return {name: scores_of(self._predictor, task, data, config, precision) for name, data in sets.items()}

    def _with_exact_match(self, matching: ExactMatch, config: Any, is_own: bool) -> dict[str, dict[str, Any]]:
        def open_sets(config: Any) -> dict[str, Single]:
            return {name: scored_part(data, config.val_rows) for name, data in self._open(config)[1].items()}

        questions = matching.predictor.questions(matching, config, is_own, open_sets)
        by_set = {name: matching.scores(own, config.val_rows) for name, own in questions.by_set.items()}
        losses = self._scores(config, is_own) if questions.has_text else {}
        return {name: losses.get(name, {}) | matches for name, matches in by_set.items()}

    def _own_validation(self) -> DataConfig:
        if self._record is None:
            raise InputError("an exported model does not know its validation data. Give --data, or the run folder")
        config, began_in = self._config(self._record["settings"]), Path(self._record["launch"]["directory"])

        if has_lost_credentials((config.data, config.val_data)):
            raise InputError(
                "the run does not keep the credentials of its data's URL. Give the data to score as --data"
            )

        def found(where: Any) -> Any:
            """A relative path was relative to where the run was started."""
            if isinstance(where, list):
                return tuple(map(found, where))
            for name, equals, path in (("", "", where), str(where).partition("=")):
                if path and "://" not in path and (began_in / Path(path).parts[0]).exists():
                    return f"{name}{equals}{began_in / path}"
            return where

        return replace(config, data=found(config.data), val_data=found(config.val_data), workers=None)

    def _other_validation(self, data: str) -> DataConfig:
        stored = self._record["settings"] if self._record else {}
        kept = {name: stored[name] for name in ("batch_size", "micro_batch_size", "skip_bad_rows") if name in stored}
        return replace(self._config(kept), data=None, val_data=data)

    @restoring()
    def export(
        self,
        destination: str | os.PathLike[str],
        merge: bool = False,
        *,
        format: str | None = None,
        dtype: str | None = None,
    ) -> Path:
        """Write the model and its card into a new or empty folder, and check it. See `trainer export`."""
        # A program may have changed the state dicts, if it has read them.
        weights, others = vars(self).get("weights", self._stored), vars(self).get("others", self._stored_others)
        config = self._config({}) if self.recipe in recipe_configs() else None
        exported = Exported(
            weights, others, self._assets, self._summary, config, partial(self._load_predictor, weights)
        )
        return write_export(exported, destination, merge, format, dtype, _predictor_in)


def _predictor_in(folder: Path) -> Any:
    trained = load(folder)
    return trained._load_predictor(trained._stored)


def _flat(scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"{name}/{key}".removeprefix("/"): value for name, own in scores.items() for key, value in own.items()}


def _tensors(state: StateDict) -> StateDict:
    """Inside `trainer.deferred_init` under FSDP, they too are read only when a process needs its shard."""
    return {name: deferred.tensor_of(value) if isinstance(value, Stored) else value for name, value in state.items()}
