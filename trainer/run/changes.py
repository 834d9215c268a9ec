"""Whether a command continues the run in a folder, and what it changes if it does."""

from pathlib import Path
from typing import Any

from trainer.config import FIXED, FREE, Config, flag, marked, settings
from trainer.credentials import hide_credentials
from trainer.data import SOURCE, WEIGHTS
from trainer.errors import InputError, listing
from trainer.rules import current_rules
from trainer.run.branch import IS_NEW, free_settings
from trainer.run.folder import RunFolder

_TRAINING_DATA = "the training data"
_DATA_NAMES = {"train": _TRAINING_DATA, "val": "the validation data", WEIGHTS: "the mixture"}
Differences = dict[str, tuple[Any, Any]]
"""What was and what is now, under the name that the user knows."""


def allowed_changes(
    folder: RunFolder, config: Config, data: dict[str, Any] | None = None, epochs: float | None = None
) -> list[dict[str, Any]]:
    """What differs from the folder's run and is allowed to; the rest is refused.

    Without `data` the config is not yet resolved, and what is still None is passed over. `epochs` is that flag, if
    the steps follow from it.
    """
    if (record := folder.begun()) is None:
        return []
    if (theirs := record["recipe"]) != (ours := config._recipe):
        raise InputError(
            f"{folder.path} holds another run, of {theirs or 'a script'} and not of {ours or 'a script'}. "
            "Nothing was changed. Give another --out"
        )
    old, new = hide_credentials(record["settings"]), settings(config)
    free = marked(type(config), FREE) - ({"micro_batch_size"} if config.same_bits else set())
    free |= free_settings(config, record) if data else {"steps", "cooldown"} if record.get(IS_NEW) else set()
    known = (name for name in new if name in old and name not in free and (data or new[name] is not None))
    names = [name for name in known if old[name] != new[name]]
    changes: Differences = {flag(name): (old[name], new[name]) for name in names}
    fixed = [flag(name) for name in names if name in marked(type(config), FIXED)]
    for key, now in (data or {}).items():
        # A frozen model that the stored run did not declare cannot be compared.
        if (before := record["data"].get(key, now)) != now:
            changes[name := _DATA_NAMES.get(key, f"the {key}")] = (before, now)
            if key == "train" or key.startswith(SOURCE):
                fixed.append(name)
    if refused := fixed if config.allow_change else list(changes):
        told = "; ".join(_in_words(name, *changes[name], epochs) for name in refused)
        raise InputError(
            f"{folder.path} holds a run with other settings: {told}. Nothing was changed. "
            "Give the run's own flags and files again, or begin anew with --fresh or another --out. "
            f"{_remedy(changes, fixed)}"
        )
    return [{"setting": name, "from": before, "to": now} for name, (before, now) in changes.items()]


def _remedy(changes: Differences, fixed: list[str]) -> str:
    if "a mixture" in changes.get(_TRAINING_DATA, ()):
        return (
            "One source cannot become a mixture, or the reverse. To leave a source out, give it a weight of 0; "
            "to add one, start a new run with --init-from"
        )
    if fixed:
        return f"A run cannot go on with a change to {listing(fixed)}"
    return "To go on with the change, add --allow-change"


def _in_words(name: str, before: Any, now: Any, epochs: float | None) -> str:
    if name == "--steps" and epochs is not None:
        return f"--epochs {epochs:g} gives {now:,} steps, and the run has {before:,}"
    return f"{name} was {shown(before)} and is now {shown(now)}"


def shown(value: Any) -> str:
    if isinstance(value, dict):
        value = ", ".join(
            f"{name} {part:g}" if isinstance(part, float) else f"{name} {part}" for name, part in value.items()
        )
    return "unset" if value is None else f"[{value}]" if "," in str(value) else str(value)


def refuse_other_first_weights(config: Config, record: dict[str, Any]) -> None:
    """A run that has begun reads no --init-from. So the flag names what it began with, or is left out."""
    stored = record["settings"].get("init_from")
    if config.init_from is not None and settings(config)["init_from"] != stored:
        earlier = stored and Path(record["launch"]["directory"], stored).resolve()
        if earlier != Path(config.init_from).resolve():
            current_rules().refuse(
                f"{config.out} holds a run that began {f'from {stored}' if stored else 'without --init-from'}, so "
                f"--init-from {config.init_from} would have no effect. Drop the flag to go on with that run, or begin "
                "anew with --fresh or another --out"
            )
