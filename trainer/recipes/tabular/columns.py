"""A table's columns as a model's input. Statistics come from the training rows alone."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer import InputError
from trainer.recipes.kit import column_key, current_rules, folded, listing, say, warn
from trainer.recipes.tabular.config import TabularConfig
from trainer.recipes.tabular.dates import parts_of
from trainer.recipes.tabular.ensemble import Ramp
from trainer.recipes.tabular.table import Table

MOST_CATEGORIES = 10_000
_LARGEST_NUMBER = 1e150  # its square, for the deviation, is still a float
_ID_NAME = re.compile(r"(.* )?(id|index|idx|key|uuid|row|no\.?|nr\.?|#)|unnamed.*|.{4,}[^aeiou]id")
_INDEX_NAME = re.compile(r"index level \d+|unnamed:? [01](\.\d+)?")
_LEAST_ROWS_FOR_ID, _MOST_LEVELS_OF_DATA = 10, 20
_FEW_ROWS, _MOST_OFFERED = 10, 200
_CONSTANT = "it is the same in every row"


@dataclass
class Features:
    """How each input column is encoded. It is saved in recipe.json."""

    numbers: dict[str, dict[str, Any]]
    categories: dict[str, list[str]]
    decimal_marks: list[str]
    spellings: dict[str, dict[str, str]] = field(default_factory=dict)
    """The table's own for those categories that are not ASCII, which an ONNX graph could not fold."""
    dates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's `order` of day and month, if its spelling has one, and those of its `parts` that vary, as numbers."""
    ramps: list[Ramp] = field(default_factory=list)
    """The ensemble's further view of the encoded numbers."""
    columns_in_file: int = 0
    file_order: list[str] = field(default_factory=list)
    common_values: dict[str, list[str]] = field(default_factory=dict)
    """As the table spells them, for the served form. A value that few rows have may be somebody's name."""

    @staticmethod
    def fit(table: Table, rows: np.ndarray, label: str, config: TabularConfig) -> "Features":
        ignored, forced = _named(table, "--ignore", config.ignore), _named(table, "--categorical", config.categorical)
        features = Features({}, {}, sorted(table.decimal_marks()), columns_in_file=len(table.columns))
        # In the order of their names, so that the order in the file does not matter.
        names = sorted(table.columns.keys() - ignored - {label}, key=column_key)
        dated = _date_orders(table, [name for name in names if name not in forced and config.arch != "mlp"])
        left_out: dict[str, list[str]] = {}
        for name in names:
            if any(isinstance(value, list | dict | bytes) for value in table.columns[name]):
                reason: str | None = "it holds lists, objects or binary data"
            elif name not in forced and _is_an_index(name, table):
                reason = "it is the rows' index"
            elif name in dated:
                reason = features._fit_dates(name, table, dated[name], rows)
            elif name not in forced and table.holds_numbers(name) and not table.first_code(name):
                reason = features._fit_numbers(name, table.numbers(name), rows)
            else:
                reason = features._fit_categories(name, table.categories(name), rows, name in forced)
                if not reason:
                    features._note_spellings(name, table.texts(name))
                    features.common_values[name] = _common_values(table.texts(name))
                _remark_on_categories(table, name, is_kept=not reason, is_forced=name in forced)
            if reason:
                left_out.setdefault(reason, []).append(repr(name))
        for reason, columns in left_out.items():
            named = f"column {columns[0]} is" if len(columns) == 1 else f"columns {listing(columns)} are each"
            say(f"{named} left out: {reason}")
        if not features.names:
            raise InputError(f"no column is left to predict {label!r} from. Give a table with other columns")
        used = set(features.names)
        features.file_order = [name for name in table.columns if name in used]
        return features

    @property
    def names(self) -> list[str]:
        return [*self.numbers, *self.dates, *self.categories]

    def _fit_numbers(self, name: str, column: np.ndarray, rows: np.ndarray) -> str | None:
        values = column[rows]
        known = values[~np.isnan(values)]
        distinct, has_gaps = np.unique(known), len(known) < len(values)
        if len(distinct) + has_gaps <= 1:
            return _CONSTANT
        if len(distinct) == len(values) >= _LEAST_ROWS_FOR_ID and (known == known.round()).all():
            counts_up = (np.diff(column) > 0).all() and distinct[-1] - distinct[0] < 2 * len(column)
            if counts_up or _ID_NAME.fullmatch(column_key(name)):
                return "it looks like a row number or an id"
        self.numbers[name] = _scale(known, has_gaps)
        return None

    def _fit_dates(self, name: str, table: Table, order: str | None, rows: np.ndarray) -> str | None:
        parts = {}
        for part, column in parts_of(table.dates(name, order)).items():
            known = column[rows][~np.isnan(column[rows])]
            has_gaps = part == "time" and len(known) < len(rows)  # one flag serves all parts
            if len(np.unique(known)) + has_gaps > 1:
                parts[part] = _scale(known, has_gaps)
        if not parts:
            return _CONSTANT
        self.dates[name] = {"order": order, "parts": parts}
        return None

    def _fit_categories(self, name: str, column: list[str], rows: np.ndarray, forced: bool) -> str | None:
        counts = Counter(column[row] for row in rows)
        if len(counts) <= 1:
            return _CONSTANT
        if not forced and len(counts) > 0.9 * len(rows) and len(rows) >= _LEAST_ROWS_FOR_ID:
            return f"nearly every row has its own value, like an id (--categorical {name!r} keeps it)"
        if len(counts) > MOST_CATEGORIES:
            say(f"column {name!r}: only the {MOST_CATEGORIES:,} commonest of {len(counts):,} values are told apart")
        # Commonest first, so that how a value is spelt does not decide its number.
        self.categories[name] = [value for value, _ in counts.most_common(MOST_CATEGORIES)]
        return None

    def _note_spellings(self, name: str, texts: list[str]) -> None:
        known = set(self.categories[name])
        if found := {text: folded(text) for text in texts if not text.isascii() and folded(text) in known}:
            self.spellings[name] = found

    @property
    def widths(self) -> tuple[int, int]:
        scales = [*self.numbers.values(), *(scale for date in self.dates.values() for scale in date["parts"].values())]
        return sum(1 + scale["gaps"] for scale in scales), sum(map(len, self.categories.values()))

    def _unscaled(self, table: Table) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        for name, scale in self.numbers.items():
            yield table.numbers(name), scale
        for name, date in self.dates.items():
            parts = parts_of(table.dates(name, date["order"]))
            yield from ((parts[part], scale) for part, scale in date["parts"].items())

    def encode(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Standardised numbers, with a flag beside those that had gaps in training; and category ids, 0 if unseen."""
        numbers, ids, first = [], [], 1
        table.marks_in_training = self.decimal_marks
        for values, scale in self._unscaled(table):
            numbers.append(np.nan_to_num((values - scale["mean"]) / scale["std"]))
            if scale["gaps"]:
                numbers.append(np.isnan(values))
        for name, known in self.categories.items():
            numbering = {value: number for number, value in enumerate(known, first)}
            ids.append([numbering.get(text, 0) for text in table.categories(name)])
            first += len(known)
            if unseen := ids[-1].count(0):
                row = ids[-1].index(0)
                example = f"{repr(text) if (text := table.texts(name)[row]) else 'a gap'} in {table.places[row]}"
                say(f"column {name!r}: {unseen:,} value(s) were not in training and add nothing, such as {example}")
        rows = len(table.places)
        return (
            np.array(numbers, np.float32).reshape(len(numbers), rows).T.copy(),
            np.array(ids, np.int64).reshape(len(ids), rows).T.copy(),
        )


def _common_values(texts: list[str]) -> list[str]:
    counts = Counter(map(folded, filter(None, texts))).most_common(_MOST_OFFERED)
    usual = {folded(text): text for text, _ in reversed(Counter(texts).most_common())}
    least = max(3, min(_FEW_ROWS, len(texts) / 20))
    return sorted((usual[value] for value, count in counts if count >= least), key=str.casefold)


def _is_an_index(name: str, table: Table) -> bool:
    """One that pandas wrote without a name. It follows the order of the first file, and may repeat after a concat."""
    if not current_rules().matches_libraries or not _INDEX_NAME.fullmatch(column_key(name)):
        return False
    values = table.texts(name)
    return all(map(str.isdecimal, values)) and len(set(values)) > min(_MOST_LEVELS_OF_DATA, len(values) / 2)


def _scale(known: np.ndarray, has_gaps: bool) -> dict[str, Any]:
    if abs(largest := known[np.abs(known).argmax()]) > _LARGEST_NUMBER:
        raise InputError(
            f"the table holds {largest}, which is too large to compute with. If it marks a gap, give it to --missing "
            "as the file spells it"
        )
    return {"mean": float(known.mean()), "std": float(known.std()) or 1.0, "gaps": bool(has_gaps)}


def _date_orders(table: Table, names: list[str]) -> dict[str, str | None]:
    """The columns of dates. One whose cells do not show whether the day comes first follows the others."""
    own = {name: table.date_orders(name) for name in names if not table.holds_numbers(name) and table.holds_dates(name)}
    orders: dict[str, str | None] = {}
    for name, called_for in own.items():
        fitting = called_for or set().union(*own.values())
        if len(fitting) != 1 and (doubt := table.first_doubtful_date(name)):
            warn(
                f"{doubt} in {name!r} may have the day or the month first, and the table does not tell which, so "
                "the column is not read as dates. Write them as 2021-03-04"
            )
        else:
            orders[name] = min(fitting) if len(fitting) == 1 else None
    return orders


def _remark_on_categories(table: Table, name: str, is_kept: bool, is_forced: bool) -> None:
    if is_kept and (variant := table.first_variant(name)):
        warn(f"{variant}. Such spellings are taken for one category; rename one to keep them apart")
    if is_forced:
        return
    if is_kept and (code := table.first_code(name)):
        say(f"column {name!r} is read as categories and not as numbers, since it has {code}. --missing names gaps")
    if unit := table.shared_unit(name):
        warn(
            f"column {name!r} holds numbers with the unit {unit!r}, and is not read as numbers. Take the "
            f"unit out of its cells, or give --categorical {name!r} if they are categories"
        )


def _named(table: Table, flag: str, names: tuple[str, ...]) -> set[str]:
    for name in names:
        if table.find(name) is None:
            raise InputError(f"{flag} {name}: there is no such column, only {listing(list(table.columns), 40)}")
    return {table.find(name) or name for name in names}
