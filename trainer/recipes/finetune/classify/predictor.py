from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer import InputError
from trainer.recipes.finetune import base
from trainer.recipes.finetune.adapter import assembled
from trainer.recipes.finetune.chat.fields import Fields
from trainer.recipes.finetune.classify.data import TextEncoder
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.layers import Layers
from trainer.recipes.kit import (
    WHERE,
    Encoded,
    Field,
    Form,
    OnePass,
    Row,
    class_predictions,
    format_of,
    from_pretrained,
    label_sets,
    open_sources,
    read_recipe,
    say,
    unadapted,
    warn,
    without_cache,
    write_recipe,
)

KIND = "AutoModelForSequenceClassification"
_BATCH, _LEARNT = 32, ("classes", "numbered", "columns", "layers", "is_multi_label")


class TextClassifier(nn.Module):
    """From the tokenizer's tensors, in the order of `names`, to logits."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names, self._options = model, names, without_cache(model)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.through(self.model, *inputs)

    def through(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        """Training passes the model as the launch has wrapped it."""
        return model(**dict(zip(self.names, inputs, strict=True)), **self._options).logits.float()


class TextPredictor(OnePass):
    model: Any
    module: TextClassifier
    classes: list[str]

    def __init__(self, config: FinetuneConfig, model: Any, tokenizer: Any, learnt: dict[str, Any]) -> None:
        """`learnt` has the `classes`, the names of `numbered` labels, one or two text `columns`, and `layers`."""
        self.config, self.model, self.tokenizer, self.learnt = config, model, tokenizer, learnt
        self.classes, self.columns, self.base = learnt["classes"], learnt["columns"], unadapted(model)
        self.is_multi_label = bool(learnt.get("is_multi_label"))
        positions = getattr(self.base.config.get_text_config(), "max_position_embeddings", config.context)
        # RoBERTa and its kin count their positions from behind the pad token's number.
        embeddings = getattr(self.base.base_model, "embeddings", None)
        positions -= getattr(embeddings, "padding_idx", -1) + 1 if hasattr(embeddings, "position_embeddings") else 0
        context = min(config.context, positions, tokenizer.model_max_length)
        self.encoder = TextEncoder(tokenizer, context, base.vocabulary_of(self.base))
        self.module = TextClassifier(model, self.encoder.names)

    def encode(self, inputs: Sequence[Any], config: FinetuneConfig) -> Iterator[Encoded]:
        """Each input is a text, a pair of texts, a row as a dict, or a file of rows."""
        named = [pair for given in inputs for pair in self._texts_in(given, config)]
        cut = 0
        for start in range(0, len(named), _BATCH):
            names, texts = zip(*named[start : start + _BATCH], strict=True)
            examples = [self.encoder.encode(own, "a text") for own in texts]
            cut += sum(example["is_cut"] for example in examples)
            yield list(names), self.arguments(self.encoder.padded(examples))
        if cut:
            say(f"{cut:,} of {len(named):,} input(s) are cut to {self.encoder.context:,} tokens, as in training")

    def _texts_in(self, given: Any, config: FinetuneConfig) -> list[tuple[Any, list[str]]]:
        if isinstance(given, Path) or (isinstance(given, str) and is_a_file_of_rows(given)):
            source, _ = open_sources(replace(config, data=None, val_data=str(given)), "json", by_line=True)
            return [(row[WHERE], self._texts_of(row)) for row in source.rows(source.tally())]
        texts = [given] if isinstance(given, str) else given
        if not isinstance(given, Mapping) and (not isinstance(texts, list | tuple) or len(texts) != len(self.columns)):
            wanted = "two texts" if len(self.columns) == 2 else "one text"
            raise InputError(
                f"this model takes {wanted} at a time. Give that, or rows with {' and '.join(self.columns)}"
            )
        row = given if isinstance(given, Mapping) else dict(zip(self.columns, texts, strict=True))
        return [(given, self._texts_of({**row, WHERE: "the input"}))]

    def _texts_of(self, row: Row) -> list[str]:
        fields = Fields(row)
        is_a_line = len(self.columns) == 1 and fields.look(self.columns[0]) is None and "text" in row
        cells = ((fields.required(name), name) for name in (["text"] if is_a_line else self.columns))
        return ["" if value is None else fields.text(value, name) for value, name in cells]

    def from_a_request(self, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    def form(self) -> Form:
        return Form([Field(name, is_long=True) for name in self.columns], "Classify")

    def arguments(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return tuple(batch[name] for name in self.encoder.names)

    def decode(self, output: Tensor) -> list[dict[str, Any]]:
        return (label_sets if self.is_multi_label else class_predictions)(output, self.classes)

    def save(self, folder: Path) -> None:
        write_recipe(folder, self.config, **self.learnt)
        # So that `truncation=True` cuts where training did.
        self.tokenizer.model_max_length = self.encoder.context
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.save_pretrained(folder)
        base.save_settings(self.model, folder)

    def merged(self) -> "TextPredictor":
        """With the adapter folded into the base model, which this predictor gives up."""
        model, config = base.merged(self.model, self.config)
        return TextPredictor(config, model, self.tokenizer, self.learnt)


def is_a_file_of_rows(text: str) -> bool:
    if len(text) >= 256 or "\0" in text or format_of(text) in (None, "image"):
        return False
    if not (is_there := Path(text).is_file()) and " " not in text:
        warn(f"there is no file {text}, so that name itself is classified as a text")
    return is_there


def problem_of(is_multi_label: Any) -> str:
    return "multi_label_classification" if is_multi_label else "single_label_classification"


def with_a_head(config: FinetuneConfig, classes: list[str], tokenizer: Any, problem: str) -> tuple[Any, set[str]]:
    """And the names of the modules that have no pretrained weights."""
    model, report = base.load_base(
        config,
        KIND,
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
        num_labels=len(classes),
        problem_type=problem,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # A causal model scores the last token that is not this one.
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if config.method == "full":
        base.fit_embedding(model, tokenizer)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    backbone = set(model.base_model.parameters())
    heads = {name.partition(".")[0] for name, parameter in model.named_parameters() if parameter not in backbone}
    return model, heads | {name.rpartition(".")[0] for name in new if name.partition(".")[0] not in heads}


def load(config: FinetuneConfig, assets: Path) -> TextPredictor:
    recipe, tokenizer = read_recipe(assets), from_pretrained("AutoTokenizer", assets)
    if config.method == "full":
        model = base.from_settings(assets, KIND)
    else:
        base.require_the_same_base(config)
        with base.reading(config):
            model, new_modules = with_a_head(
                config, recipe["classes"], tokenizer, problem_of(recipe.get("is_multi_label"))
            )
        model = assembled(model, config, Layers.of(recipe), new_modules, trains=False)
    return TextPredictor(config, model, tokenizer, {key: recipe.get(key) for key in _LEARNT})
