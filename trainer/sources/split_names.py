"""Splits and classes from paths, by the words and patterns of `datasets`, less those cases that it misreads."""

import fnmatch
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

Parts = tuple[str, ...]
"""Of a path below the folder that was given."""
_FILLERS = {"of", "data", "set", "dataset", "split", "part", "shard", "chunk"}
# train_labels.csv and its like describe the rows of train.csv, and are no further ones.
_ABOUT_ANOTHER_FILE = re.compile(r"label|target|outcome|solution|meta|annotation")
_ENDINGS = re.compile(r"(\.(gz|gzip|bz2|xz|zstd?|lz4|zip))?$")


@cache
def _splits_by_word() -> dict[str, str]:
    from datasets.data_files import SPLIT_KEYWORDS

    return {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}


def usual_name(split: str) -> str:
    return _splits_by_word().get(split.lower(), split)


def usual_names(splits: Iterable[str]) -> dict[str, str]:
    """`dev` becomes `validation`, unless another split is that already."""
    splits, names = list(splits), dict[str, str]()
    for split in splits:
        names[split] = split if usual_name(split) in (*splits, *names.values()) else usual_name(split)
    return names


class Mention(NamedTuple):
    """A split's word in a name."""

    word: str
    rest: frozenset[str]
    """The name's other words, without numbers and fillers."""


@lru_cache(maxsize=1 << 12)
def mention_in(name: str) -> Mention:
    """Without a word if it has those of several splits, as `train_test_split` has."""
    from datasets.data_files import NON_WORDS_CHARS

    words = set(re.split(f"[{NON_WORDS_CHARS}]+", re.sub(r"-of-\d+-[0-9a-f]{8,}", "", name.lower()))) - {""}
    own = words & _splits_by_word().keys()
    return Mention(min(own) if len(set(map(usual_name, own))) == 1 else "", frozenset(words - own - _FILLERS))


def _mention_in_a_path(parts: Parts) -> Mention:
    """A word that stands alone counts first, and a folder before the file."""
    stem = _ENDINGS.sub("", parts[-1].lower(), count=1).rpartition(".")[0]
    mentions = [*map(mention_in, parts[:-1]), mention_in(stem or parts[-1])]
    return min((m for m in mentions if m.word), key=lambda mention: bool(mention.rest), default=mentions[-1])


def splits_of_files(paths: list[Parts], root_name: str) -> list[str | None]:
    """None for a file that is in no split."""
    if len(paths) == 1 and not re.search("val|dev|test", "/".join(paths[0]).lower()):
        return ["train"]  # without the second that importing `datasets` takes
    if any(shards := [_split_of_a_shard((root_name, *parts)[-2:]) for parts in paths]):
        names = usual_names(filter(None, dict.fromkeys(shards)))
        return [shard and names[shard] for shard in shards]
    mentions = _meant_as_splits(list(map(_mention_in_a_path, paths)))
    splits = {mention.word: usual_name(mention.word) for mention in mentions if mention.word}
    if "validation" not in splits.values() and {"test", "testing"} & splits.keys():  # `datasets` would join the two
        splits |= {word: "validation" for word in splits if word.startswith("eval")}
    unnamed = None if "train" in splits.values() else "train"
    return [splits.get(mention.word, unnamed) for mention in mentions]


def _split_of_a_shard(folder_and_name: Parts) -> str | None:
    """The Hub's own names, such as data/test_sft-00000-of-00001-HASH.parquet."""
    from datasets.data_files import SPLIT_PATTERN_SHARDED

    before, _, after = SPLIT_PATTERN_SHARDED.partition("{split}")
    split = re.match(rf"{before}([\w.]+)(?=-\d)", path := "/".join(folder_and_name))
    return split[1] if split and fnmatch.fnmatchcase(path[split.end() :], after) else None


def _meant_as_splits(mentions: list[Mention]) -> list[Mention]:
    """Among ordinary files, night_train.txt and blood_test.csv are ordinary too."""
    splits_of: dict[frozenset[str], set[str]] = {}
    for word, rest in mentions:
        splits_of.setdefault(rest, set()).add(usual_name(word))

    def is_clear(mention: Mention) -> bool:
        """The word stands alone, or another name differs by it only. `notes` and `notes_train` show nothing."""
        others = splits_of[mention.rest] - {usual_name(mention.word)}
        return not mention.rest or bool(others - {""} if usual_name(mention.word) == "train" else others)

    training = [mention for mention in mentions if usual_name(mention.word) == "train"]
    all_count = any(map(is_clear, training)) or bool(training and all(mention.word for mention in mentions))

    def counts(mention: Mention) -> bool:
        if Mention(mention.word, frozenset()) in bare and any(map(_ABOUT_ANOTHER_FILE.match, mention.rest)):
            return False
        return all_count or is_clear(mention)

    bare = {mention for mention in mentions if not mention.rest}
    return [mention if counts(mention) else mention._replace(word="") for mention in mentions]


def places_of_images(paths: list[Parts]) -> list[tuple[str | None, str | None]]:
    """Each one's split and class, if it has them. The class is the first folder in which a split's images differ."""
    folders = {parts[:-1] for parts in paths}
    level = next((at for at in range(max(map(len, folders))) if _are_splits(folders, at)), None)
    splits: dict[Parts, str | None] = dict.fromkeys(folders, "train")
    if level is not None:
        splits = {folder: _split_at(folder, level) for folder in folders}
    rest = {folder: tuple(name for at, name in enumerate(folder) if at != level) for folder in folders}
    main = [rest[f] for f in folders if splits[f] == "train"] or [rest[f] for f in folders if splits[f]]
    differing = (at for at in range(max(map(len, main))) if len({own[at] for own in main if len(own) > at}) > 1)
    depth = next(differing, 0)
    places = {folder: (splits[folder], own[depth] if len(own) > depth else None) for folder, own in rest.items()}
    return [places[parts[:-1]] for parts in paths]


def _split_at(folder: Parts, level: int) -> str | None:
    return usual_name(mention_in(folder[level]).word) or None if len(folder) > level else None


def _are_splits(folders: set[Parts], level: int) -> bool:
    """`train` beside `car` is a class of vehicle, and `test_tube` beside `cup` a piece of glass."""
    present = [folder for folder in folders if len(folder) > level]
    if not any(re.search("train|val|dev|test", folder[level].lower()) for folder in present):
        return False
    deep = {_split_at(folder, level) for folder in present if len(folder) > level + 1}
    flat = {_split_at(folder, level) for folder in present if len(folder) == level + 1}
    if None in flat:
        return False
    if len({folder[:level] for folder in present}) > 1 or not deep:  # below the classes, or with no classes at all
        return not any(mention_in(f[level]).rest - {"images", "img"} or not _split_at(f, level) for f in present)
    return "train" in deep or None not in deep
