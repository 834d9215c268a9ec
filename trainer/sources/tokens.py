"""The ids that a Hugging Face tokenizer gives a long text, without its gigabyte for every two megabytes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_WINDOW, _AT_ONCE = 1 << 15, 1 << 19
# Characters. No token depends on text further away, unless it is in a word of that length.
_REACH = 1 << 10


def enough_of(text: str, tokenizer: Any, most: int) -> str:
    """All of it, or a start that has the same first `most` tokens and more behind them."""
    length = 8 * most + 2 * _REACH
    while length < len(text):
        if len(tokenizer(text[: length - _REACH], verbose=False, add_special_tokens=False)["input_ids"]) > 2 * most:
            return text[:length]
        length *= 2
    return text


class _Window(NamedTuple):
    text: str
    own: range
    """The tokens that start there are its own. The rest is there for them to be cut as in the whole text."""
    continues: bool


def ids_in_pieces(tokenizer: Any, texts: Iterable[tuple[str, bool]], **options: Any) -> Iterator[tuple[Any, bool]]:
    """Each text and each result says whether it continues the one before. Joined, they are the ids of the whole."""
    for batch in in_batches(_windows(texts)):
        is_cut = any(len(window.own) < len(window.text) for window in batch)
        options |= {"add_special_tokens": False, "return_attention_mask": False, "return_offsets_mapping": is_cut}
        encoded = tokenizer([window.text for window in batch], verbose=False, **options)
        for number, (text, own, continues) in enumerate(batch):
            ids = np.array(encoded["input_ids"][number], np.int64)
            if len(own) < len(text):
                starts = np.array([start for start, _ in encoded["offset_mapping"][number]])
                ids = ids[(starts >= own.start) & ((starts < own.stop) | (own.stop == len(text)))]
            yield ids, continues


def in_batches(texts: Iterable[Any]) -> Iterator[list[Any]]:
    """Of tuples that begin with a text."""
    batch, size = [], 0
    for entry in texts:
        batch.append(entry)
        if (size := size + len(entry[0]) + _REACH // 4) >= _AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _windows(texts: Iterable[tuple[str, bool]]) -> Iterator[_Window]:
    held, done, goes_on = "", 0, False
    for text, continues in texts:
        if held and not continues:
            yield _Window(held, range(done, len(held)), goes_on)
        if not held or not continues:
            held, done, goes_on = "", 0, continues
        for start in range(0, len(text), _WINDOW):
            held += text[start : start + _WINDOW]
            if (cut := len(held) - _REACH) - done >= _WINDOW:
                yield _Window(held, range(done, cut), goes_on)
                held, done, goes_on = held[cut - _REACH :], _REACH, True
    if held:
        yield _Window(held, range(done, len(held)), goes_on)
