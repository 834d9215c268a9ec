"""From what --data says to the files of each split. Only a URL or a Hub name reaches the network."""

import glob
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trainer.errors import InputError, listing, suggestion
from trainer.messages import say
from trainer.storage.disk import read_json
from trainer.storage.files import File, format_of

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = "|".join(_SPLIT_WORDS)
# train.csv, train-00000-of-00005.parquet, wiki.train.txt and c4-train.0001.json.gz, but not train_station.txt
_SPLIT_IN_NAME = re.compile(rf"(?:^|[-_. ])({_WORDS})(?:[-_. ]?(?:\d+|of|data|set))*(?:\.\w+){{1,2}}$")
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "__pycache__", "@eadir"}
_SAMPLE_ANSWER = re.compile(r"(sample|example).?submission|submission.?(format|example|sample|template)")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?")


@dataclass
class Located:
    splits: dict[str, list[File]]
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """By column, where a Hub dataset's card gives them."""
    folder_classes: dict[File, str] = field(default_factory=dict)
    """For images in folders, each one's class."""
    beside: list[File] = field(default_factory=list)
    """Files of the same format whose names put them in no split."""


def locate(where: str, subset: str | None, want_images: bool | None) -> Located:
    """With `want_images` None, a folder's images are its data if they take the most room."""
    path = Path(os.path.expanduser(where))
    if "://" in where:
        located = _remote(where)
    elif path.is_dir():
        located = _saved_dataset(path) or _sort_out(walk(path), path, want_images)
    elif path.exists():
        located = Located({"train": [File(str(path))]})
    elif glob.has_magic(where):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
        root = Path(*_before_magic(path.parts))
        files = [file for match in sorted(matches) for file in (walk(match) if match.is_dir() else [match])]
        files = [file for file in dict.fromkeys(files) if not _is_system(file.name)]
        if not files:
            raise InputError(f"no file matches {where}. Check the pattern, and quote it so that the shell leaves it")
        located = _sort_out(files, root, want_images, any_name=True)
    elif is_hub_name(where):
        return _hub_dataset(where, subset)
    else:
        siblings = [str(path.with_name(name)) for name in os.listdir(path.parent)] if path.parent.is_dir() else []
        raise InputError(
            f"{where} does not exist.{suggestion(str(path), siblings)} "
            "Give a file, a folder, a glob, a URL or a Hub name such as owner/dataset"
        )
    if subset is not None:
        raise InputError(f"--subset applies to Hub datasets, and {where} is not one. Drop the flag")
    return located


def is_hub_name(where: str) -> bool:
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", where)) and not format_of(where) and not Path(where).parent.exists()
    )


def _before_magic(parts: tuple[str, ...]) -> tuple[str, ...]:
    return parts[: next(index for index, part in enumerate(parts) if glob.has_magic(part))]


def _is_system(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def walk(root: Path) -> list[Path]:
    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))
        fresh = (name for name in subfolders if os.path.realpath(os.path.join(folder, name)) not in seen)
        subfolders[:] = sorted(name for name in fresh if not _is_system(name))
        found += [Path(folder, name) for name in sorted(names) if not _is_system(name)]
    return found


def _sort_out(paths: list[Path], root: Path, want_images: bool | None, any_name: bool = False) -> Located:
    """Keep the files of the main format, and tell their splits from their names."""
    paths = [path for path in paths if not _NOT_DATA.fullmatch(path.name.lower())]
    formats = {path: format_of(path.name) or ("other" if any_name else None) for path in paths}
    weights: Counter[str] = Counter()
    for path, kind in formats.items():
        if kind and (want_images is not False or kind != "image"):
            weights[kind] += File(str(path)).size
    if not weights:
        images = "" if want_images is False else ", images"
        raise InputError(
            f"{root} holds no data file (text, JSON, CSV, xlsx, Parquet, Arrow, tar{images}). "
            f"For files with other endings give a quoted glob, such as '{root}/**/*.py'"
        )
    holds_images = weights.keys() & {"parquet", "arrow", "webdataset"}
    main = "image" if want_images and "image" in weights and not holds_images else weights.most_common(1)[0][0]
    used = [path for path in paths if formats[path] == main]
    # A competition's example of an entry has made-up labels.
    used = [path for path in used if not _SAMPLE_ANSWER.search(path.name.lower())] or used
    located = (
        _image_folder(used, root)
        if main == "image"
        else _by_split({File(str(path)): path.relative_to(root).parts for path in used})
    )
    taken = {file.location for files in located.splits.values() for file in files}
    if left := [str(path.relative_to(root)) for path in paths if str(path) not in taken]:
        say(f"left out of {root}: {listing(left, 3)}")
    return located


def _by_split(files: dict[File, tuple[str, ...]]) -> Located:
    """`files` has the parts of each one's path below the folder that was given."""
    splits: dict[str, list[File]] = {}
    for file, parts in files.items():
        *folders, name = (part.lower() for part in parts)
        in_name = _SPLIT_IN_NAME.search(name)
        word = next((folder for folder in folders if folder in _SPLIT_WORDS), in_name[1] if in_name else None)
        splits.setdefault(_SPLIT_WORDS.get(word or "", ""), []).append(file)
    unnamed = splits.pop("", [])
    if "train" not in splits and unnamed:
        return Located(splits | {"train": unnamed})
    return Located(splits, beside=unnamed)


def _image_folder(paths: list[Path], root: Path) -> Located:
    parts = {path: path.relative_to(root).parts for path in paths}
    # `train` is a split only when it holds class folders and its siblings are splits too: it may be a class of vehicle.
    tops = {_split_in(part[0]) for part in parts.values() if len(part) > 2}
    flat = {_split_in(part[0]) for part in parts.values() if len(part) == 2}
    has_splits = ("train" in tops or (bool(tops) and None not in tops)) and None not in flat
    located = Located({})
    for path, part in parts.items():
        split = _split_in(part[0]) if has_splits else "train"
        if split and len(inner := part[has_splits:]) > 1:
            located.splits.setdefault(split, []).append(file := File(str(path)))
            located.folder_classes[file] = inner[0]
    if not located.splits:
        raise InputError(f"the images in {root} are not in class folders. Lay them out as {root}/CLASS/picture.jpg")
    return located


def _split_in(folder: str) -> str | None:
    """Such as `Train`, `seg_test` or `training set`."""
    return next((_SPLIT_WORDS[word] for word in re.findall("[a-z]+", folder.lower()) if word in _SPLIT_WORDS), None)


def _saved_dataset(root: Path) -> Located | None:
    """A folder written by `datasets`' save_to_disk."""

    def shards(folder: Path) -> list[File]:
        names = [Path(entry["filename"]).name for entry in read_json(folder / "state.json")["_data_files"]]
        return [File(str(folder / name)) for name in names]

    try:
        if (root / "dataset_dict.json").exists():
            names = [Path(name).name for name in read_json(root / "dataset_dict.json")["splits"]]
            return Located({split_name(name): shards(root / name) for name in names})
        if (root / "state.json").exists() and (root / "dataset_info.json").exists():
            return Located({"train": shards(root)})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{root} is a damaged save_to_disk folder ({error!r}). Save it again") from error
    return None


def split_name(word: str) -> str:
    return _SPLIT_WORDS.get(word.lower(), word)


def _remote(url: str) -> Located:
    if numbered := re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", url):  # shard-{000..009}.tar
        before, first, last, after = numbered.groups()
        numbers = range(int(first), int(last) + 1)
        return Located({"train": [File(f"{before}{number:0{len(first)}d}{after}") for number in numbers]})
    if url.startswith(("http://", "https://")):
        return Located({"train": [File(url)]})
    import fsspec

    try:
        system, pattern = fsspec.url_to_fs(url)
        paths = system.glob(pattern) if glob.has_magic(pattern) else system.find(pattern)
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"cannot list {url}: {error}") from error
    above = len(_before_magic(PurePosixPath(pattern, "*").parts))
    usable = (PurePosixPath(path) for path in sorted(paths) if format_of(path) not in (None, "image"))
    files = {
        File(system.unstrip_protocol(str(path))): path.parts[above:] or ("",)
        for path in usable
        if not _is_system(path.name) and not _NOT_DATA.fullmatch(path.name.lower())
    }
    if not files:
        raise InputError(f"{url} holds no data file. Check the address")
    return _by_split(files)


def _hub_dataset(name: str, subset: str | None) -> Located:
    """`datasets` finds the files, pinned to one commit. It runs no code of the dataset's."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, subset)
    except Exception as error:
        raise InputError(
            f"{name} is not a file or folder here, and the Hub did not give a dataset of that name: "
            f"{str(error).strip().splitlines()[0]}. Check the name, --subset and the connection"
        ) from error
    if not builder.config.data_files:
        raise InputError(f"the Hub cannot be reached for the list of {name}'s files. Connect, or give a local copy")
    splits = {split_name(str(split)): list(map(File, urls)) for split, urls in builder.config.data_files.items()}
    features = builder.info.features or {}
    located = Located(splits, {column: kind.names for column, kind in features.items() if hasattr(kind, "names")})
    for files in splits.values():
        if images := [file for file in files if format_of(file.location) == "image"]:
            files[:] = images
            located.folder_classes |= {file: file.location.split("/")[-2] for file in images}
    return located
