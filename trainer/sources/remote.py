"""A file on an HTTP server as a seekable file, which outlasts dropped connections and busy servers."""

import http.client
import io
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.errors import InputError, TrainerError

T = TypeVar("T")
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60
# A request asks for this much at first and then for ever more, so that a seek wastes little and a scan asks seldom.
_FIRST_SPAN, _LARGEST_SPAN = 1 << 18, 1 << 26


def shown(url: str) -> str:
    """Without the query, where signed URLs keep their secret."""
    return url.partition("?")[0]


def with_retries(url: str, attempt: Callable[[], T]) -> T:
    retries = int(os.environ.get("TRAINER_RETRIES", 10))
    for failures in range(retries + 1):
        try:
            return attempt()
        except urllib.error.HTTPError as error:
            if error.code not in _PASSING_STATUSES:
                raise InputError(f"{shown(url)} answered {error.code} {error.reason}. Check the address") from None
            cause = f"{error.code} {error.reason}"
        except (OSError, http.client.HTTPException) as error:
            cause = str(getattr(error, "reason", error)) or type(error).__name__
        if failures < retries:
            time.sleep(min(30, 0.1 * 2**failures))
    raise TrainerError(
        f"cannot read {shown(url)}: {cause}, {retries + 1} times in a row. Checkpoints are untouched; "
        "give the same command when the server is back"
    )


def probe(url: str) -> tuple[int, str | None, bool]:
    """The file's size, a mark of its version, and whether the server serves ranges."""

    def attempt() -> tuple[int, str | None, bool]:
        with _get(url, 0, 1) as response:
            if response.status == 206:
                return int(response.headers["Content-Range"].rpartition("/")[2]), _version(response), True
            length = response.headers["Content-Length"]
            size = int(length) if length else sum(map(len, iter(lambda: response.read(1 << 20), b"")))
            return size, _version(response), False

    def or_empty() -> tuple[int, str | None, bool]:
        try:
            return attempt()
        except urllib.error.HTTPError as error:
            if error.code == 416:
                return 0, None, True
            raise

    return with_retries(url, or_empty)


def _get(url: str, start: int, end: int) -> Any:
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-{end - 1}", "User-Agent": "trainer"})
    return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)


def _version(response: Any) -> str | None:
    return response.headers["ETag"] or response.headers["Last-Modified"]


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int, version: str | None) -> None:
        self._url, self._size, self._version = url, size, version
        self._response: Any = None
        self._at, self._span, self._response_end = 0, _FIRST_SPAN, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._at, self._size)[whence]
        if target != self._at:
            self._hang_up()
            self._at, self._span = target, _FIRST_SPAN
        return target

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size or not len(buffer):
            return 0
        data = with_retries(self._url, lambda: self._read(len(buffer)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _read(self, most: int) -> bytes:
        try:
            if self._response is None or self._at >= self._response_end:
                self._call(most)
            if not (data := self._response.read(most)):
                raise ConnectionError("the connection was dropped")
            return bytes(data)
        except BaseException:
            self._hang_up()
            raise

    def _call(self, wanted: int) -> None:
        self._hang_up()
        self._response_end = min(self._size, self._at + max(wanted, self._span))
        self._span = min(self._span * 4, _LARGEST_SPAN)
        response = self._response = _get(self._url, self._at, self._response_end)
        if _version(response) != self._version:
            raise InputError(f"{shown(self._url)} changed on the server while it was being read. Serve a fixed copy")
        if response.status != 206:  # the server sends it all, so read up to our place
            self._response_end, ahead = self._size, self._at
            while ahead:
                if not (passed := len(response.read(min(ahead, 1 << 20)))):
                    raise ConnectionError("the connection was dropped")
                ahead -= passed

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def close(self) -> None:
        self._hang_up()
        super().close()
