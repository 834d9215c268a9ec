"""Takes credentials out of texts, settings and commands, before they are stored, compared or printed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "***"
# `Path` makes one slash of a URL's two.
_URL = re.compile(r"\b([a-z][a-z0-9+]+:/{1,2})(?:([^/\s]*)@)?([^\s?\"'<>]*)(?:\?([^\s\"'<>]*[^\s\"'<>.,:;)]))?", re.I)
# A signature may go by any name, so it is the other parameters that are listed.
_PLAIN_PARAMETER = re.compile(
    r"(format|output|export|raw|dl|download|alt|gid|sheet|ref|rev|revision|version|split|config|file|filename)=[^=]*"
)
_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|pwd|passphrase|credentials?|auth|authorization|webhook(_url)?|apikey"
    r"|(api|access|secret|private|account|license|wandb|openai)_key(_id)?)$"
)
_A_VOCABULARYS_TOKEN = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|special|image|blank|placeholder|trigger|class)_token$"
)
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|xox[abp]-[\w-]{20,})")


def without_credentials(text: str) -> str:
    """A URL that was signed anew gives the same text."""
    return _KNOWN_TOKEN.sub(HIDDEN, _URL.sub(_plain_url, text) if ":/" in text else text)


def _plain_url(url: re.Match[str]) -> str:
    scheme, user, place, query = url.groups("")
    given = query.split("&") if query else []
    plain = [parameter for parameter in given if _PLAIN_PARAMETER.fullmatch(parameter)]
    query = "&".join(plain + [HIDDEN] * (plain != given))
    # Azure's container stands where a user would.
    user = user if scheme.startswith(("abfs", "wasb")) and ":" not in user else user and HIDDEN
    return f"{scheme}{user}{'@' * bool(user)}{place}{'?' * bool(query)}{query}"


def has_lost_credentials(url: object) -> bool:
    return re.search(r"://\*{3}@|[?&]\*{3}", str(url)) is not None


def _is_secret(name: str) -> bool:
    name = re.sub(r"[-.]", "_", name.lower())
    return bool(_SECRET_NAME.search(name)) and not _A_VOCABULARYS_TOKEN.search(name)


def hide_credentials(value: Any, name: str = "") -> Any:
    """In a setting of that name, or in any JSON. A secret that is set and one that is not look alike."""
    if isinstance(value, Mapping):
        return {key: hide_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_credentials(item, name) for item in value]
    if isinstance(value, str | None) and _is_secret(name):
        return HIDDEN
    return without_credentials(value) if isinstance(value, str) else value


def command_without_credentials(words: Sequence[str]) -> list[str]:
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if word.startswith("--"):
            hidden.append(f"{name}={HIDDEN}" if equals and _is_secret(name) else without_credentials(word))
        else:
            hidden.append(hide_credentials(word, before if before.startswith("--") and "=" not in before else ""))
    return hidden
