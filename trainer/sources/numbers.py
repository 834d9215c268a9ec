"""Numbers as tables spell them: decimal commas, thousands marks, currency and percent signs."""

import math
import re
from functools import lru_cache
from typing import Any

MISSING_WORDS = frozenset(
    {"", "na", "n/a", "nan", "null", "none", "nil", "-", "–", "—", "?", ".", "#n/a", "<na>", "\\n"}
)
_DECORATION = re.compile(r"^(?:[$€£¥]|USD|EUR|GBP)\s*|\s*(?:[$€£¥%]|USD|EUR|GBP)$")


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    marks, point = re.escape(thousands + " '’\u202f\u2009"), re.escape(decimal)
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+|[1-9]\d?(?:[{marks}]\d\d)+[{marks}]\d{{3}})"
    return re.compile(rf"(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def is_missing_number(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and value.casefold() in MISSING_WORDS)


def readings(value: Any) -> dict[str, float]:
    """What the cell is worth under each decimal mark that fits it. 1,234 has two readings, and 1,5 one."""
    if isinstance(value, str):
        return _text_readings(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return {}
    return dict.fromkeys(_SPELLINGS, number) if math.isfinite(number) and not isinstance(value, bool) else {}


@lru_cache(maxsize=1 << 16)
def _text_readings(text: str) -> dict[str, float]:
    text, sign = text.replace("−", "-"), 1.0
    if text.startswith("(") and text.endswith(")"):  # accountants' minus
        text, sign = text[1:-1], -1.0
    for _ in range(2):  # -$5 and $-5
        if text.startswith(("-", "+")):
            text, sign = text[1:], -sign if text[0] == "-" else sign
        text = _DECORATION.sub("", text)
    found = {}
    for mark, spelling in _SPELLINGS.items():
        if spelling.fullmatch(text):
            digits = re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, ".")
            if math.isfinite(number := float(digits)):
                found[mark] = sign * number
    return found


def is_code(value: Any) -> bool:
    """007 is a name, and not the number 7."""
    return isinstance(value, str) and len(value) > 1 and value[0] == "0" and value.isdigit()
