"""How releases 1 and 2 told splits and classes from paths. A run that began then goes on with the files that it had."""

import re

Parts = tuple[str, ...]
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IN_A_NAME = re.compile(rf"(?:^|[-_. ])({'|'.join(_SPLITS)})(?:[-_. ]?(?:\d+|of|data|set))*(?:\.\w+){{1,2}}$")


def usual_name(split: str) -> str:
    return _SPLITS.get(split.lower(), split)


def splits_of_files(paths: list[Parts], _root_name: str) -> list[str | None]:
    def split_of(parts: Parts) -> str | None:
        *folders, name = (part.lower() for part in parts)
        in_name = _IN_A_NAME.search(name)
        return _SPLITS.get(next((folder for folder in folders if folder in _SPLITS), in_name[1] if in_name else ""))

    splits = list(map(split_of, paths))
    return splits if "train" in splits else [split or "train" for split in splits]


def places_of_images(paths: list[Parts]) -> list[tuple[str | None, str | None]]:
    def split_in(folder: str) -> str | None:
        return next((_SPLITS[word] for word in re.findall("[a-z]+", folder.lower()) if word in _SPLITS), None)

    tops = {split_in(parts[0]) for parts in paths if len(parts) > 2}
    flat = {split_in(parts[0]) for parts in paths if len(parts) == 2}
    if ("train" in tops or (tops and None not in tops)) and None not in flat:
        return [(split_in(parts[0]), parts[1] if len(parts) > 2 else None) for parts in paths]
    return [("train", parts[0] if len(parts) > 1 else None) for parts in paths]
