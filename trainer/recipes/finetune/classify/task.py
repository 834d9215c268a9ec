import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.finetune import base, foreign
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.classify.data import LabelledTexts, load_texts
from trainer.recipes.finetune.classify.predictor import TextPredictor, problem_of, with_a_head
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.layers import Layers, unused_layers
from trainer.recipes.finetune.step import hints_for
from trainer.recipes.kit import (
    Earlier,
    RecipeTask,
    Source,
    Splits,
    classification_sums,
    confusion_counts,
    from_pretrained,
    guesses_in,
    hold_out,
    listing,
    macro_f1,
    read_recipe,
    require,
    say,
    sorted_classes,
    warn,
    warn_of_variants,
)

_MOST_FRACTIONS = 10


def build(config: FinetuneConfig, splits: Splits, earlier: Earlier | None) -> RecipeTask:
    sources = [LabelledTexts(source, config) for source in splits.train.values() or splits.all]
    found, first = [labelled.classes() for labelled in sources], sources[0]
    classes = found[0] if all(own == found[0] for own in found) else sorted_classes(set().union(*found))
    known = read_recipe(earlier.assets)["classes"] if earlier else None
    if known and set(classes) <= set(known):
        classes = known
    _check(classes, first)
    if is_multi_label := first.has_lists:
        say("the labels are lists, so each class is decided by itself")
    tokenizer = _tokenizer(config, in_pairs=len(first.columns) == 2)
    with base.reading(config, for_training=True):
        model, new_modules = with_a_head(config, classes, tokenizer, problem_of(is_multi_label))
    layers = Layers.of(read_recipe(earlier.assets)) if earlier else Layers(unused_layers(model, tokenizer))
    if layers and not earlier:
        layers.adapter = foreign.settings_of(config)
    model = assembled(model, config, layers, new_modules, trains=True)
    learnt = {
        "classes": classes,
        "is_multi_label": is_multi_label,
        "numbered": first.names,
        "columns": first.columns,
        "layers": layers and asdict(layers),
    }
    predictor = TextPredictor(config, model, tokenizer, learnt)
    say(
        f"predicting {first.label!r}, {len(classes)} classes ({listing(classes, 10)}), from "
        f"{' and '.join(map(repr, first.columns))}, cut at {predictor.encoder.context} tokens"
    )
    task = task_for(predictor, config, splits)
    return replace(task, hints=replace(task.hints, new_head=known not in (None, classes)))


def _check(classes: list[str], labelled: LabelledTexts) -> None:
    if len(classes) < 2:
        raise InputError(f"{labelled.source.name} has only the class {listing(classes)}. Give two or more")
    if sum(bool(re.fullmatch(r"-?\d*[.,]\d+", name)) for name in classes) > _MOST_FRACTIONS:
        raise InputError(f"{labelled.label!r} holds scores, such as {classes[-1]}. Round them to a few classes")
    warn_of_variants(classes)
    if {"-1", "0", "2"} <= set(classes) and "-2" not in classes:
        warn("the label -1 is taken as a class. If it marks rows without a label, empty those cells")


def _tokenizer(config: FinetuneConfig, in_pairs: bool) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", config.model or "", revision=base.hub_revision(config))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise InputError(f"the tokenizer of {config.model} has no token to pad with. Choose another model")
    tokenizer.padding_side = "right"  # or the positions of a text would depend on the others in its batch
    if in_pairs and tokenizer.eos_token and tokenizer.num_special_tokens_to_add(pair=True) == 0:
        # A causal model's tokenizer joins a pair with nothing between, and the model could not tell the texts apart.
        processors, end = require("tokenizers.processors", "finetune", "fine-tuning"), tokenizer.eos_token
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=["$A"], pair=["$A", end, "$B"], special_tokens=[(end, tokenizer.eos_token_id)]
        )
    return tokenizer


def task_for(predictor: TextPredictor, config: FinetuneConfig, splits: Splits) -> RecipeTask:
    def load(source: Source, _training: bool) -> Any:
        labelled = LabelledTexts(source, config, predictor.learnt["numbered"])
        if len(labelled.columns) != len(predictor.columns):
            raise InputError(
                f"the model reads {' and '.join(predictor.columns)}, and {source.name} has "
                f"{' and '.join(labelled.columns)}. Give as many texts a row"
            )
        if labelled.has_lists != predictor.is_multi_label:
            wanted = "a list of labels" if predictor.is_multi_label else "one label"
            raise InputError(f"the model has {wanted} for each text, and {source.name} has not. Write its labels so")
        return load_texts(labelled, predictor.encoder, predictor.classes, config)

    def split(source: Source) -> tuple[Any, Any]:
        return (
            load(source, True).split()
            if config.streaming
            else hold_out(load(source, True), label=None if predictor.is_multi_label else "label")
        )

    def show(row: Any) -> str:
        numbers = np.flatnonzero(row["label"]) if predictor.is_multi_label else [row["label"]]
        names = ", ".join(predictor.classes[number] for number in numbers)
        return f"{names}: {predictor.tokenizer.decode(row['tokens'].tolist())}"

    (train_data, val_data), scores = splits.task_data(load, split), _Scores(predictor)
    return RecipeTask(
        config=config,
        model=predictor.model,
        train_data=train_data,
        val_data=val_data,
        loss=scores.loss,
        outputs=scores.outputs,
        metrics=scores.metrics,
        collate=predictor.encoder.collate,
        label="label",
        show=show,
        assets=predictor.save,
        save_frozen=config.method != "lora",
        hints=hints_for(config, predictor.model),
    )


@dataclass
class _Scores:
    """Evaluation asks for a batch's outputs and then for its loss, which share one forward pass."""

    predictor: TextPredictor
    _kept: tuple[Any, Tensor] | None = None

    def _logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return self.predictor.module.through(model, *self.predictor.arguments(batch))

    def outputs(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        self._kept = batch, (logits := self._logits(model, batch))
        return {"guess": guesses_in(logits, batch["label"]), "label": batch["label"]}

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        kept, self._kept = self._kept, None
        return classification_sums(kept[1] if kept and kept[0] is batch else self._logits(model, batch), batch["label"])

    def metrics(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        return {"macro_f1": macro_f1(confusion_counts(outputs["guess"], outputs["label"], len(self.predictor.classes)))}
