"""A text file's encoding. charset-normalizer guesses it, among the kinds that a file of these bytes can be."""

import json
import re

from charset_normalizer import from_bytes

from trainer.errors import InputError
from trainer.messages import warn

_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_WINDOWS = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
# The library misreads Western text with few accents, such as Tromsø or £5, so it is asked only about other text: read
# as cp1252, other scripts come in long runs of accents, and Central European letters as signs inside words.
_NOT_WESTERN = re.compile("\ufffd|[\xc0-\xff]{4}|[a-z][¹³¼¾£¥¯¿ˆ¡¢ƒ‚][a-z]|[\x80-\xff]{5}")


def encoding_of(sample: bytes, name: str) -> str:
    if (marked := json.detect_encoding(sample)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked.removesuffix("-sig")
    if b"\0" in sample:
        many_zeros = sample.count(0) > len(sample) / 100
        for wide in from_bytes(sample, cp_isolation=_WIDE, threshold=10):
            # Any bytes pass as UTF-16, but text with a stray NUL loses its lines that way.
            text = str(wide)
            if "\0" not in text and (many_zeros or 4 * text.count("\n") >= sample.count(b"\n") > 0):
                return wide.encoding
        if many_zeros:
            raise InputError(f"{name} is not text: it is full of NUL bytes. Check the file, or give its --format")
    # UTF-8 with a few damaged bytes stays UTF-8, so that the damaged records are named when they are read.
    sound = sample.decode("utf-8", "ignore")
    if len(sample) - len(sound.encode()) <= len(sound) - len(sound.encode("ascii", "ignore")):
        return "utf-8"
    telling = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    match = from_bytes(telling, cp_isolation=_WINDOWS, threshold=0.5).best()
    guess = match.encoding if match and _NOT_WESTERN.search(telling.decode("cp1252", "replace")) else "cp1252"
    word = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", telling.decode(guess, "replace"))
    warn(f"{name} is not UTF-8. Read as {guess} it has {word[0] if word else ''!r}; if that is wrong, give --encoding")
    return guess
