"""Labelled texts and pairs of texts as tokens, indexed or streamed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer import InputError
from trainer.recipes.finetune.chat.fields import Fields, nested
from trainer.recipes.finetune.config import FinetuneConfig
from trainer.recipes.finetune.data import lengths_in, list_column, spelling_of
from trainer.recipes.finetune.examples import refuse_unembedded
from trainer.recipes.kit import (
    Numbering,
    PreparedRows,
    Row,
    Source,
    Tally,
    cached_json,
    choose_column,
    columns_of,
    enough_of,
    find_column,
    in_groups,
    label_text,
    prepared,
    say,
    sorted_classes,
    tallies,
)

MOST_CLASSES = 10_000
_TEXTS = ("text", "sentence", "content", "review", "comment", "message")
_PAIRS = [("text", "text_pair"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "passage")]
_PAIRS += [(f"{stem}1", f"{stem}2") for stem in ("sentence", "question", "text")] + [("text_a", "text_b")]
_LABELS = ("label", "labels", "class", "target", "category", "sentiment")


class LabelledTexts:
    """Finds the text or the two texts, and the class's name, in a source's rows."""

    def __init__(self, source: Source, config: FinetuneConfig, fallback_names: Sequence[str] = ()) -> None:
        self.source, row = source, source.first_row
        self.label = choose_column(row, config.label, _LABELS, "--label", source.class_names)
        names = source.class_names.get(self.label) or source.names_in_lists(self.label) or fallback_names
        self.names = [label_text(name) for name in names]
        self.has_lists = _listed(row[self.label]) is not None
        others = [name for name in columns_of(row) if name != self.label]
        pairs = ([find_column(others, name) for name in pair] for pair in _PAIRS)
        first, second = next((pair for pair in pairs if all(pair) and not config.text_column), (None, None))
        texts = [name for name in others if isinstance(row[name], str)]
        self.columns = [choose_column(row, config.text_column or first, _TEXTS, "--text-column", texts)]
        if second := config.pair_column or second:
            self.columns.append(choose_column(row, second, (), "--pair-column"))

    @property
    def key(self) -> list[Any]:
        return [self.source.cache_key, self.columns, self.label, self.names, *["lists"] * self.has_lists]

    def class_of(self, fields: Fields) -> str | None:
        """None for a row that has no label. Test splits write that as -1, beside numbered classes with names."""
        return self._name_of(fields.take(self.label), fields)

    def classes_of(self, fields: Fields) -> list[str] | None:
        """An empty list says that the row is of no class."""
        if not self.has_lists:
            return None if (name := self.class_of(fields)) is None else [name]
        if (value := fields.required(self.label)) in (None, ""):
            return None
        listed = [value] if (found := _listed(value)) is None else found
        if len(set(map(str, listed))) < len(listed) and all(item in (0, 1) for item in listed):
            raise fields.bad(f"its {self.label!r} is {value!r}, a flag for each class. List its classes instead")
        return [name for item in listed if (name := self._name_of(item, fields))]

    def _name_of(self, label: Any, fields: Fields) -> str | None:
        if isinstance(label, list | dict):
            raise fields.bad(f"its {self.label!r} is {label!r}, which is not one class")
        # pandas writes 1.0 for 1 in a column that has a gap.
        text = "" if label is None else re.sub(r"^(-?\d+)\.0$|^(?:nan|NaN)$", r"\1", label_text(label))
        if self.names and text not in self.names and text.removeprefix("-").isdecimal():
            return None if int(text) == -1 else self.names[int(text)] if 0 <= int(text) < len(self.names) else text
        return text.lower() if text.lower() in ("true", "false") else text or None

    def classes(self) -> list[str]:
        def scan() -> list[str]:
            say(f"reading {self.source.name} once to list its classes")
            found, fewest = set[str](), MOST_CLASSES
            for names in self.source.tally(quiet=True).converted(self.classes_of, map(Fields, self.source.rows())):
                found.update(names or ())
                fewest = fewest if names is None else min(fewest, len(names))
                if len(found) > MOST_CLASSES:
                    raise InputError(f"{self.label!r} has over {MOST_CLASSES:,} values. Name the classes with --label")
            if found == {"0", "1"} and fewest == 2:
                raise InputError(f"{self.label!r} holds a flag for each class. List each row's classes instead")
            return sorted_classes(filter(None, found))

        return self.names or list(cached_json("text-classes", self.key, scan))


def _listed(value: Any) -> list[Any] | None:
    """A table's cell may spell a list."""
    if isinstance(value, str) and re.fullmatch(r"""\[\s*(["'\d].*)?\]""", value, re.DOTALL):
        with suppress(ValueError):
            value = nested(value)
    return value if isinstance(value, list) else None


@dataclass
class TextEncoder:
    """Texts to the model's inputs, as its tokenizer alone would make them."""

    tokenizer: Any
    context: int
    vocabulary: int

    @cached_property
    def names(self) -> list[str]:
        has_types = "token_type_ids" in self.tokenizer.model_input_names
        return ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]

    def encode(self, texts: Sequence[str], where: str) -> dict[str, Any]:
        if self.tokenizer.truncation_side == "right":
            texts = [enough_of(text, self.tokenizer, self.context) for text in texts]
        encoded = self.tokenizer(*texts, truncation=True, max_length=self.context, return_token_type_ids=True)
        ids = encoded["input_ids"] or [self.tokenizer.pad_token_id]
        refuse_unembedded(ids, self.tokenizer, self.vocabulary, where)
        types = np.array(encoded["token_type_ids"] or [0], np.int8)
        return {"tokens": np.array(ids, np.int32), "types": types, "is_cut": bool(encoded.encodings[0].overflowing)}

    def padded(self, examples: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        lengths = np.array([len(example["tokens"]) for example in examples])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids, types = np.full(real.shape, self.tokenizer.pad_token_id, np.int64), np.zeros(real.shape, np.int64)
        ids[real], types[real] = (np.concatenate([e[name] for e in examples]) for name in ("tokens", "types"))
        arrays = (ids, real.astype(np.int64), types)
        return {name: torch.from_numpy(array) for name, array in zip(self.names, arrays, strict=False)}

    def collate(self, examples: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        return self.padded(examples) | {"label": torch.tensor([example["label"] for example in examples])}


@dataclass(frozen=True)
class Numbered:
    """Rows as tokens, with their class's number."""

    labelled: LabelledTexts
    encoder: TextEncoder
    numbering: Numbering

    def __call__(self, rows: Iterable[Row], tally: Tally) -> list[Row]:
        return list(self.rows(rows, tally))

    def rows(self, rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
        return filter(None, tally.converted(partial(self._example, tally=tally), map(Fields, rows)))

    def _example(self, fields: Fields, tally: Tally) -> Row | None:
        if (names := self.labelled.classes_of(fields)) is None:
            tally.counts["rows_without_a_label"] += 1
            return None
        cells = ((fields.required(name), name) for name in self.labelled.columns)
        texts = ["" if value is None else fields.text(value, name) for value, name in cells]
        if not "".join(texts).strip():
            tally.counts["empty_rows"] += 1
            return None
        example = self.encoder.encode(texts, fields.where)
        if example.pop("is_cut"):
            tally.counts["truncated_rows"] += 1
        fields.count_unused(tally)
        numbers = [self.numbering(name, fields.where) for name in names]
        hot = [int(number in numbers) for number in range(len(self.numbering.classes) * self.labelled.has_lists)]
        return example | {"label": hot or numbers[0]}


class StoredTexts(PreparedRows):
    SCHEMA = pa.schema({"tokens": pa.large_list(pa.int32()), "types": pa.large_list(pa.int8()), "label": pa.int32()})

    def row(self, index: int) -> Row:
        lists = {name: self.columns[name][index].values.to_numpy() for name in ("tokens", "types")}
        return lists | {"label": self.columns["label"][index].as_py()}

    def labels(self, key: str | int) -> Sequence[int]:
        return list(self.columns["label"].to_pylist())


def load_texts(labelled: LabelledTexts, encoder: TextEncoder, classes: list[str], config: FinetuneConfig) -> Any:
    source, numbered = labelled.source, Numbered(labelled, encoder, Numbering(classes))
    if config.streaming:
        return source.stream(numbered)

    def batches(tally: Tally) -> Iterator[dict[str, Any]]:
        for group in in_groups(numbered.rows(source.rows(tally), tally)):
            lists = {name: list_column([row[name] for row in group]) for name in ("tokens", "types")}
            yield lists | {"label": [row["label"] for row in group]}

    # A tokenizer keeps the truncation of its last call, and its text, which is part of the key, shows that.
    encoder.tokenizer.backend_tokenizer.no_truncation()
    key = [labelled.key, classes, spelling_of(encoder.tokenizer), encoder.context, encoder.vocabulary]
    schema = (
        StoredTexts.SCHEMA.set(2, pa.field("label", pa.list_(pa.int8()))) if labelled.has_lists else StoredTexts.SCHEMA
    )
    texts = StoredTexts(prepared("texts", key, schema, batches, config.skip_bad_rows))
    if not len(texts):
        raise InputError(f"no row of {source.name} has a text and a label ({tallies(texts.counts)}). Give other data")
    texts.lengths = lengths_in(texts.columns["tokens"])
    texts.fingerprint = f"{len(texts):,} rows, {source.fingerprint}"
    return texts
