"""Text to token ids and back: characters, bytes, or a Hugging Face tokenizer. Each has a separator token."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer import InputError
from trainer.recipes.kit import digest, enough_of, from_pretrained, ids_in_pieces, in_batches


class Tokenizer:
    """UTF-8 bytes."""

    size, separator, key, name = 257, 256, "byte", "byte"

    @property
    def dtype(self) -> type:
        return np.uint16 if self.size <= 1 << 16 else np.uint32

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_all(self, texts: Iterable[tuple[str, bool]], joins: bool = False) -> Iterator[tuple[np.ndarray, bool]]:
        """Each says whether it continues the one before. If it `joins`, those get the ids that the whole text has."""
        for batch in in_batches(texts):
            yield from zip(self.encode([text for text, _ in batch]), [continues for _, continues in batch], strict=True)

    def enough_of(self, text: str, most: int) -> str:
        """Of a text of which only so many tokens are kept."""
        return text

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ord("\n") if token == self.separator else token for token in ids).decode(errors="replace")

    def byte_counts(self) -> list[int]:
        """For each token, its text's bytes in UTF-8. The separator counts as one, like a line break."""
        return [1] * self.size

    def in_tokenizers(self, library: Any) -> Any:
        """The same ids from a `tokenizers.Tokenizer`, which may lack the separator."""
        # Its byte-level alphabet keeps the printable bytes, and gives the others the letters from 256 on.
        letters = library.pre_tokenizers.ByteLevel.alphabet()
        kept = {ord(letter): letter for letter in letters if ord(letter) < 256}
        moved = iter(sorted(letter for letter in letters if ord(letter) >= 256))
        tokenizer = library.Tokenizer(library.models.BPE({kept.get(n) or next(moved): n for n in range(256)}, []))
        tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = library.decoders.ByteLevel()
        return tokenizer

    def save(self, folder: Path) -> dict[str, Any]:
        """Write any files, and return the entries for recipe.json."""
        return {}


class Characters(Tokenizer):
    def __init__(self, characters: str) -> None:
        self.characters = characters
        self._points = np.array([ord(character) for character in characters], np.uint32)
        self.size, self.separator, self.key = len(characters) + 1, len(characters), digest([characters])

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
        ids = np.searchsorted(self._points, points).clip(max=len(self._points) - 1)
        if (unknown := points[self._points[ids] != points]).size:
            raise InputError(
                f"the character {chr(unknown[0])!r} was not in the model's training text, so it has no token. "
                "Leave it out, or train the first model again with --tokenizer byte"
            )
        return np.split(ids, np.cumsum([len(text) for text in texts[:-1]], dtype=np.int64))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join((self.characters + "\n")[token] for token in ids)

    def byte_counts(self) -> list[int]:
        return [len(character.encode(errors="surrogatepass")) for character in self.characters] + [1]

    def in_tokenizers(self, library: Any) -> Any:
        # Not BPE, which would drop an unknown character without an error.
        tokenizer = library.Tokenizer(library.models.WordLevel({c: n for n, c in enumerate(self.characters)}))
        tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(r"[\s\S]"), "isolated")
        tokenizer.decoder = library.decoders.Fuse()
        return tokenizer

    def save(self, folder: Path) -> dict[str, Any]:
        return {"characters": self.characters}


class Pretrained(Tokenizer):
    def __init__(self, name: str | Path) -> None:
        self._tokenizer = tokenizer = from_pretrained("AutoTokenizer", name)
        self.name = str(name)
        separator = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.sep_token_id
        self.separator = len(tokenizer) if separator is None else separator
        self.size = max(len(tokenizer), self.separator + 1)
        self.key = digest(f"{number} {token}" for token, number in sorted(tokenizer.get_vocab().items()))

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        # A document that spells out a special token means the text, not the token.
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
        return [np.array(ids, self.dtype) for ids in self._tokenizer(texts, verbose=False, **options)["input_ids"]]

    def encode_all(self, texts: Iterable[tuple[str, bool]], joins: bool = False) -> Iterator[tuple[np.ndarray, bool]]:
        if joins and self._tokenizer.is_fast:
            return ids_in_pieces(self._tokenizer, texts, split_special_tokens=True)
        return super().encode_all(texts)

    def enough_of(self, text: str, most: int) -> str:
        return enough_of(text, self._tokenizer, most)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in ids if token < len(self._tokenizer)]))

    def byte_counts(self) -> list[int]:
        special, backend = set(self._tokenizer.all_special_ids), getattr(self._tokenizer, "backend_tokenizer", None)
        decoder = repr(backend and backend.decoder)

        def count(token: str) -> int:
            if backend is None:  # decoding drops a first space, and a byte that is no whole letter
                return len(self._tokenizer.convert_tokens_to_string([token]).encode()) + token.startswith("▁") or 1
            if "ByteLevel" in decoder:  # a letter for each byte
                return len(token)
            if "WordPiece" in decoder:
                return len((token[2:] if token.startswith("##") else f" {token}").encode())
            return 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", token) else len(token.replace("▁", " ").encode())

        counts = [1] * self.size
        for token, number in self._tokenizer.get_vocab().items():
            counts[number] = 1 if number in special else count(token)
        return counts

    def in_tokenizers(self, library: Any) -> Any:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InputError(
                f"a stock model needs a tokenizer.json, and {self.name} has none. Choose another tokenizer"
            )
        return library.Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())

    def save(self, folder: Path) -> dict[str, Any]:
        self._tokenizer.save_pretrained(folder)
        return {}


def saved_tokenizer(folder: Path, recipe: dict[str, Any]) -> Tokenizer:
    if "characters" in recipe:
        return Characters(recipe["characters"])
    return Tokenizer() if recipe["settings"]["tokenizer"] == "byte" else Pretrained(folder)
