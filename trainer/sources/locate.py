"""From what --data says to the files of each split. Only a URL or a Hub name reaches the network."""

import glob
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.errors import InputError, listing, suggestion
from trainer.messages import say
from trainer.rules import current_rules
from trainer.sources import hub, split_names
from trainer.sources.split_names import mention_in, usual_name, usual_names
from trainer.storage.cache import cache_root
from trainer.storage.disk import read_json
from trainer.storage.files import File, format_of
from trainer.storage.retries import with_retries

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "__pycache__", "@eadir"}
_SAMPLE_ANSWER = re.compile(r"(sample|example).?submission|submission.?(format|example|sample|template)")
_METADATA = re.compile(r"metadata\.(csv|jsonl|parquet)", re.IGNORECASE)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?")


@dataclass
class Located:
    splits: dict[str, list[File]]
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """By column, where a Hub dataset's card gives them."""
    folder_classes: dict[File, str] = field(default_factory=dict)
    """For images in folders, each one's class."""
    metadata: list[File] = field(default_factory=list)
    """For images in folders, the tables that list them. Their columns stand in place of the folders' names."""
    beside: list[File] = field(default_factory=list)
    """Files of the same format whose names put them in no split."""


def locate(where: str, subset: str | None, want_images: bool | None) -> Located:
    """With `want_images` None, a folder's images are its data if they take the most room."""
    path = Path(os.path.expanduser(where))
    if "://" in where:
        located = _remote(where)
    elif path.is_dir():
        if current_rules().matches_libraries and hub.has_a_card(path):
            return _as_datasets_finds(str(path), subset)
        located = _saved_dataset(path) or _sort_out(walk(path), path, want_images)
    elif path.exists():
        located = Located({"train": [File(str(path))]})
    elif glob.has_magic(where):
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
        root = Path(*_before_magic(path.parts))
        files = [file for match in sorted(matches) for file in (walk(match) if match.is_dir() else [match])]
        files = [file for file in dict.fromkeys(files) if not _is_system(file.name)]
        below = {folder for file in files for folder in file.parents if folder != root and folder.is_relative_to(root)}
        others = set(filter(_holds_no_data, below))
        files = [file for file in files if others.isdisjoint(file.parents)] if others else files
        if not files:
            raise InputError(f"no file matches {where}. Check the pattern, and quote it so that the shell leaves it")
        located = _sort_out(files, root, want_images, any_name=True)
    elif is_hub_name(where):
        return _as_datasets_finds(where, subset)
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


def _holds_no_data(folder: Path) -> bool:
    """A run, a model, our cache or a Python environment, any of which may lie beside the data in a project's folder."""
    if (settings := folder / "config.json").is_file():
        with settings.open("rb") as file:
            if re.search(rb'"made_by": "accelerate-trainer"|"model_type"', file.read(1 << 16)):
                return True
    marks = ("pyvenv.cfg", "model.safetensors", "model.safetensors.index.json", "adapter_config.json")
    return any((folder / mark).exists() for mark in marks) or folder.absolute() == cache_root()


def _names() -> Any:
    return current_rules().split_names or split_names


def split_name(word: str) -> str:
    return str(_names().usual_name(word))


def walk(root: Path) -> list[Path]:
    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))
        fresh = (name for name in subfolders if os.path.realpath(os.path.join(folder, name)) not in seen)
        subfolders[:] = sorted(name for name in fresh if not (_is_system(name) or _holds_no_data(Path(folder, name))))
        found += [Path(folder, name) for name in sorted(names) if not _is_system(name)]
    return found


def _sort_out(paths: list[Path], root: Path, want_images: bool | None, any_name: bool = False) -> Located:
    """Keep the files of the main format, and tell their splits from their names."""
    paths = [path for path in paths if not _NOT_DATA.fullmatch(path.name.lower())]
    formats = {path: format_of(path.name) or ("other" if any_name else None) for path in paths}
    metadata = [path for path in paths if _METADATA.fullmatch(path.name) and "image" in formats.values()]
    if metadata := metadata if want_images is not False and current_rules().matches_libraries else []:
        formats |= dict.fromkeys(metadata)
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
    if main == "image":
        located = _image_folder(used, root, metadata, [path for path in paths if formats[path] == "text"])
    else:
        located = _by_split({File(str(path)): path.relative_to(root).parts for path in used}, root.absolute().name)
    taken = {file.location for files in (*located.splits.values(), located.metadata) for file in files}
    if left := [str(path.relative_to(root)) for path in paths if str(path) not in taken]:
        say(f"left out of {root}: {listing(left, 3)}")
    return located


def _by_split(files: dict[File, tuple[str, ...]], root_name: str) -> Located:
    """`files` has the parts of each one's path below the folder that was given."""
    located = Located({})
    for file, split in zip(files, _names().splits_of_files(list(files.values()), root_name), strict=True):
        (located.splits.setdefault(split, []) if split else located.beside).append(file)
    for file in located.splits.get("train", ()) if len(files) > 1 else ():
        if usual_name(word := mention_in(files[file][-1].rpartition(".")[0]).word) in ("validation", "test"):
            say(f"{file} is read as training data, though its name has the word {word}. If it is none, move it out")
            break
    return located


def _image_folder(paths: list[Path], root: Path, metadata: list[Path], texts: list[Path]) -> Located:
    places = dict(zip(paths, _names().places_of_images([path.relative_to(root).parts for path in paths]), strict=True))
    if current_rules().matches_libraries and not metadata:
        places |= _with_listed_classes(places, texts)
    located = Located({}, metadata=[File(str(path)) for path in metadata])
    for path, (split, name) in places.items():
        if split and (name or metadata):
            located.splits.setdefault(split, []).append(file := File(str(path)))
            located.folder_classes |= {} if metadata else {file: name}
    if not located.splits:
        raise InputError(f"the images in {root} are not in class folders. Lay them out as {root}/CLASS/picture.jpg")
    return located


def _with_listed_classes(places: dict[Path, tuple[Any, Any]], texts: list[Path]) -> dict[Path, tuple[Any, Any]]:
    """A split whose images lie in one heap, as in Tiny ImageNet, has its classes in a list beside it, or has none."""
    classes: dict[str | None, set[str | None]] = {}
    for split, name in places.values():
        classes.setdefault(split, set()).add(name)
    known = classes.get("train", set()) - {None}
    heaps = {split for split, own in classes.items() if known and len(own) == 1 and not own & known}
    heaped = [path for path, (split, _) in places.items() if split in heaps]
    around, listed = {folder for path in heaped for folder in path.parents[:2]}, dict[tuple[Path, str], str]()
    for text in (text for text in texts if text.parent in around):
        lines = (line.split() for line in text.read_text(encoding="utf-8-sig", errors="replace").splitlines())
        listed |= {(text.parent, cells[0]): cells[1] for cells in lines if cells[1:] and cells[1] in known}
    return {
        path: (places[path][0], listed.get((path.parent, path.name)) or listed.get((path.parent.parent, path.name)))
        for path in heaped
    }


def _saved_dataset(root: Path) -> Located | None:
    """A folder written by `datasets`' save_to_disk."""

    def shards(folder: Path) -> list[File]:
        names = [Path(entry["filename"]).name for entry in read_json(folder / "state.json")["_data_files"]]
        return [File(str(folder / name)) for name in names]

    try:
        if (root / "dataset_dict.json").exists():
            names = [Path(name).name for name in read_json(root / "dataset_dict.json")["splits"]]
            return Located(_under_usual_names({name: shards(root / name) for name in names}))
        if (root / "state.json").exists() and (root / "dataset_info.json").exists():
            return Located({"train": shards(root)})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{root} is a damaged save_to_disk folder ({error!r}). Save it again") from error
    return None


def _under_usual_names(splits: dict[str, list[File]]) -> dict[str, list[File]]:
    names = usual_names(splits) if current_rules().matches_libraries else {name: split_name(name) for name in splits}
    return {names[split]: files for split, files in splits.items()}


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
        paths = with_retries(url, lambda: system.glob(pattern) if glob.has_magic(pattern) else system.find(pattern))
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot list {url}: {error}") from error
    above = len(root := _before_magic(PurePosixPath(pattern, "*").parts))
    usable = (PurePosixPath(path) for path in sorted(paths) if format_of(path) not in (None, "image"))
    files = {
        File(system.unstrip_protocol(str(path))): path.parts[above:] or ("",)
        for path in usable
        if not _is_system(path.name) and not _NOT_DATA.fullmatch(path.name.lower())
    }
    if not files:
        raise InputError(f"{url} holds no data file. Check the address")
    return _by_split(files, root[-1] if root else "")


def _as_datasets_finds(name: str, subset: str | None) -> Located:
    """A Hub dataset, or a copy of one whose card says where its splits are."""
    listed = hub.listing(name, subset)
    splits = _under_usual_names({split: list(map(File, urls)) for split, urls in listed["splits"].items()})
    located = Located(splits, listed["class_names"])
    for files in splits.values():
        if images := [file for file in files if format_of(file.location) == "image"]:
            tables = [file for file in files if _METADATA.fullmatch(PurePosixPath(file.location).name)]
            located.metadata += [file for file in tables if file not in located.metadata]
            files[:] = images
    if not (located.metadata and current_rules().matches_libraries):
        images = [file for files in splits.values() for file in files if format_of(file.location) == "image"]
        located.metadata, located.folder_classes = [], {file: Path(file.location).parent.name for file in images}
    return located
