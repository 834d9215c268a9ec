"""Calls that may reach the Hugging Face Hub, and the list of a Hub dataset's files."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from trainer.errors import InputError, TrainerError
from trainer.messages import say
from trainer.storage import disk
from trainer.storage.cache import cache_root
from trainer.storage.retries import HUB_ACCESS, diagnose, with_retries

T = TypeVar("T")
# The Hub's own client has tried several times by then, and a mistyped folder must not take minutes to be named.
_RETRIES = 3


def from_the_hub(name: str, call: Callable[[], T], refusal: Callable[[str], str]) -> T:
    """`refusal` words a failure that is neither the network's nor for lack of access."""

    def attempt() -> T:
        try:
            return call()
        except (TrainerError, MemoryError):
            raise
        except Exception as error:  # these libraries wrap what they meet in errors of many kinds
            failure, cause = diagnose(error), (str(error).strip() or repr(error)).splitlines()[0][:300]
            if failure.kind == "passing" and failure.is_remote:
                raise
            if failure.kind == "denied" and failure.is_remote:
                raise InputError(
                    f"{name} is not on this disk, and on the Hub it is gated, private or missing. {HUB_ACCESS}"
                ) from error
            raise InputError(refusal(cause.rstrip(". "))) from error

    return with_retries(name, attempt, _RETRIES)


def has_a_card(folder: Path) -> bool:
    """One that lists subsets or splits, as a download of a Hub dataset has."""
    with suppress(OSError):
        card = re.match(r"---\s*\n(.*?)\n---", (folder / "README.md").read_text("utf-8-sig", "replace"), re.DOTALL)
        return bool(card and re.search(r"^configs:", card[1], re.MULTILINE))
    return False


def listing(name: str, subset: str | None) -> dict[str, Any]:
    """The files of its `splits`, pinned to one commit, and `class_names`. Without the Hub, those found last time."""
    from huggingface_hub import constants

    def refusal(cause: str) -> str:
        if os.path.isdir(name):
            return f"the README.md of {name} lists its files, and gives none: {cause}. Give --subset, or a subfolder"
        return (
            f"{name} is not a file or folder here, and the Hub did not give a dataset of that name: {cause}. "
            "Check the name, --subset and the connection"
        )

    kept = cache_root() / f"hub-{xxhash.xxh3_64_hexdigest(f'{name} {subset}'.encode())}.json"
    if os.path.isdir(name):
        return from_the_hub(name, lambda: _found_by_datasets(name, subset), refusal)
    try:
        if constants.HF_HUB_OFFLINE:
            raise TrainerError(f"HF_HUB_OFFLINE is set, and {name} is not in the cache. Start once without it")
        found = from_the_hub(name, lambda: _found_by_datasets(name, subset), refusal)
    except TrainerError as error:
        with suppress(OSError, ValueError):
            if not isinstance(error, InputError) and (found := dict(disk.read_json(kept))):
                say(f"the Hub is out of reach, so {name} is read as it was last listed")
                return found
        raise (InputError(refusal(str(error).partition(". ")[0])) if constants.HF_HUB_OFFLINE else error) from None
    with suppress(OSError):  # as when another process writes it at the same moment
        kept.parent.mkdir(parents=True, exist_ok=True)
        disk.write_json(kept, found)
    return found


def _found_by_datasets(name: str, subset: str | None) -> dict[str, Any]:
    """It runs no code of the dataset's."""
    import datasets

    builder = datasets.load_dataset_builder(name, subset)
    if not builder.config.data_files:  # it has fallen back on a cache of its own, which holds no list
        raise TrainerError(f"the Hub cannot be reached for the list of {name}'s files. Connect, or give a local copy")
    features = builder.info.features or {}
    return {
        "splits": {str(split): list(map(str, urls)) for split, urls in builder.config.data_files.items()},
        "class_names": {column: kind.names for column, kind in features.items() if hasattr(kind, "names")},
    }
