"""What `Features.encode` does, as the front of an ONNX graph, so that a table model takes its columns as they are."""

import itertools
import string
from typing import Any

import numpy as np

from trainer.recipes.kit import prepend_nodes, readings
from trainer.recipes.tabular.dates import PARTS
from trainer.recipes.tabular.predictor import TabularPredictor

ENCODED = ("encoded:numbers", "encoded:categories")
_DAYS_TO_1970 = 719_469.0
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class _Front:
    def __init__(self) -> None:
        import onnx

        self.onnx, self.nodes = onnx, list[Any]()

    def add(self, operation: str, *inputs: Any, named: str | None = None, **attributes: Any) -> str:
        """An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = named or f"encoded:{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operation, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        return self.add("Constant", value=self.onnx.numpy_helper.from_array(np.array(value)))

    def split(self, text: str, delimiter: str, count: int) -> list[str]:
        parts = f"encoded:{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node("StringSplit", [text], [parts, f"{parts}:n"], delimiter=delimiter))
        return [self.add("Gather", parts, place, axis=1) for place in range(count)]

    def side_by_side(self, columns: list[str], named: str) -> str:
        return self.add("Concat", *(self.add("Unsqueeze", column, [1]) for column in columns), named=named, axis=1)


def put_in_front(model: Any, predictor: TabularPredictor) -> None:
    """One input a column: float64 with NaN for a gap, or strings. `unseen` counts a row's unknown categories."""
    front, features, graph = _Front(), predictor.features, model.graph
    helper, types = front.onnx.helper, front.onnx.TensorProto
    _make_way(graph, features.names)
    del graph.input[:]
    numbers = [part for name in features.numbers for part in _number(front, name, predictor)]
    numbers += [part for name in features.dates for part in _date(front, name, predictor)]
    if numbers:
        front.side_by_side(numbers, ENCODED[0])
    firsts = itertools.accumulate(map(len, features.categories.values()), initial=1)
    if ids := [_category(front, name, n, predictor) for name, n in zip(features.categories, firsts, strict=False)]:
        is_unseen = front.add("Cast", front.add("Equal", front.side_by_side(ids, ENCODED[1]), 0), to=types.INT64)
        front.add("ReduceSum", is_unseen, [1], keepdims=0, named="unseen")
        graph.output.append(helper.make_tensor_value_info("unseen", types.INT64, ["batch"]))
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    if not (numbers and ids):  # the graph may still ask the empty one for the size of the batch
        front.add("Identity", ENCODED[not numbers], named=ENCODED[not ids])
    for names, kind in ((features.numbers, types.DOUBLE), ([*features.dates, *features.categories], types.STRING)):
        graph.input.extend(helper.make_tensor_value_info(input_name(name), kind, ["batch"]) for name in names)
    prepend_nodes(graph, front.nodes)


def input_name(column: str) -> str:
    """An input cannot have an output's name."""
    return f"{column}:input" if column in ("probabilities", "value", "unseen", "") else column


def _make_way(graph: Any, columns: list[str]) -> None:
    """A column may have the name of a value inside the graph, such as `linear`."""
    taken = set(map(input_name, columns))
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}:inner" if name in taken else name for name in names]
    for value in (*graph.initializer, *graph.value_info):
        value.name += ":inner" if value.name in taken else ""


def _number(front: _Front, column: str, predictor: TabularPredictor) -> list[str]:
    fit, name = predictor.features.numbers[column], input_name(column)
    is_gap = front.add("IsNaN", name)
    for text in predictor.config.missing:
        if (number := readings(text).get(".")) is not None:
            is_gap = front.add("Or", is_gap, front.add("Equal", name, number))
    return _scaled(front, name, is_gap, fit)


def _date(front: _Front, column: str, predictor: TabularPredictor) -> list[str]:
    """From 2021-03-04, with a time of day after a space or a T if there is one. Other text fails the cast."""
    add, name = front.add, input_name(column)
    is_gap = add("RegexFullMatch", name, pattern="")
    # A split is as wide as its longest row, so each text is given the parts that it may lack.
    date, clock = front.split(add("StringConcat", add("Where", is_gap, ["1970-01-01"], name), [" 0"]), " ", 2)
    date, after_t = front.split(add("StringConcat", date, ["T0"]), "T", 2)
    clock = add("Where", add("RegexFullMatch", after_t, pattern="0"), clock, after_t)
    texts = [*front.split(date, "-", 3), *front.split(add("StringConcat", clock, [":0:0"]), ":", 3)]
    year, month, day, hour, minute, second = (add("Cast", text, to=front.onnx.TensorProto.DOUBLE) for text in texts)
    hour = add("Sum", hour, add("Div", minute, 60.0), add("Div", add("Floor", second), 3600.0))

    def whole(value: str, divisor: float) -> str:
        return add("Floor", add("Div", value, divisor))

    # In a year that begins with March, the leap day is the last, and five months have 153 days.
    year = add("Sub", year, add("Where", add("Less", month, 3.0), 1.0, 0.0))
    months = add("Mod", add("Add", month, 9.0), 12.0, fmod=1)
    leap_days = add("Sub", add("Add", whole(year, 4.0), whole(year, 400.0)), whole(year, 100.0))
    days = add("Sum", add("Mul", year, 365.0), leap_days, whole(add("Add", add("Mul", months, 153.0), 2.0), 5.0), day)
    time = add("Add", add("Sub", days, _DAYS_TO_1970), add("Div", hour, 24.0))
    weekday = add("Mod", add("Add", days, 1.0), 7.0, fmod=1)
    values = dict(zip(PARTS, (time, month, day, weekday, hour), strict=True))
    fits = predictor.features.dates[column]["parts"]
    return [encoded for part, fit in fits.items() for encoded in _scaled(front, values[part], is_gap, fit)]


def _scaled(front: _Front, value: str, is_gap: str, fit: dict[str, Any]) -> list[str]:
    scaled = front.add("Div", front.add("Sub", value, fit["mean"]), fit["std"])
    parts = [front.add("Where", is_gap, 0.0, scaled), *([is_gap] if fit["gaps"] else [])]
    return [front.add("Cast", part, to=front.onnx.TensorProto.FLOAT) for part in parts]


def _category(front: _Front, column: str, first: int, predictor: TabularPredictor) -> str:
    """ONNX can lower ASCII letters on any machine. Every other spelling that counts as the same must be listed."""
    known, seen = predictor.features.categories[column], predictor.features.spellings.get(column, {})
    numbers = {value: number for number, value in enumerate(known, first)}
    spellings = {text: numbers[value] for text, value in seen.items()} | numbers
    spellings |= {text.strip(): numbers.get("", 0) for text in predictor.config.missing}
    table: dict[str, int] = {}
    for text, number in spellings.items():
        ends = ("", ".", ".0") if text.removeprefix("-").isdecimal() else ("", ".") if text else ("",)
        for cased, end in itertools.product((text.upper(), text.title(), text.capitalize()), ends):
            table |= dict.fromkeys(_padded(cased + end), number)
    for text, number in spellings.items():
        table |= dict.fromkeys(_padded(text), number)
    lowered = front.add("StringNormalizer", input_name(column), case_change_action="LOWER", locale="C")
    keys: dict[str, Any] = {"keys_strings": list(table), "values_int64s": list(table.values()), "default_int64": 0}
    return front.add("LabelEncoder", lowered, domain="ai.onnx.ml", **keys)


def _padded(text: str) -> list[str]:
    text = text.translate(_ASCII_LOWER)
    return [text, f" {text}", f"{text} "]
