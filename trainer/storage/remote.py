"""Files on servers and object stores, through fsspec."""

import urllib.parse
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import fsspec
import xxhash
from fsspec.spec import AbstractBufferedFile

from trainer.errors import DataChanged
from trainer.messages import warn
from trainer.storage.retries import with_retries

_SAMPLE_BYTES = 1 << 16
_HTTP = {
    "encoded": True,  # or aiohttp would spell a signed URL anew
    "headers": {"Accept-Encoding": "identity"},
    "client_kwargs": {
        "timeout": aiohttp.ClientTimeout(sock_connect=60, sock_read=60),
        "trust_env": True,
        "auto_decompress": False,
    },
}


@dataclass
class Remote:
    """A remote file as it was when the run first looked at it."""

    url: str
    name: str
    size: int = field(init=False)
    version: str | None = field(init=False)
    can_seek: bool = field(init=False, default=True)

    def __post_init__(self) -> None:
        size, self.version = self._look()
        self.size = with_retries(self.name, self._count_bytes) if size is None else size
        self._equals = {self.version}
        if self._is_http:
            self.can_seek = self.size < 2 or with_retries(self.name, self._serves_ranges)
        self._content = self._sample()

    @property
    def _is_http(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    def system(self) -> tuple[Any, str]:
        """It is looked up for each use, since one that was made before a fork does not work after it."""
        if self._is_http:
            return fsspec.filesystem("http", **_HTTP), urllib.parse.quote(self.url, safe="%/:=&?~#+!$,;'@()*[]")
        system, path = fsspec.url_to_fs(self.url)
        return system, path

    def _look(self) -> tuple[int | None, str | None]:
        def attempt() -> tuple[int | None, str | None]:
            system, path = self.system()
            if self._is_http:
                info = system.info(path)
                return info["size"], info.get("ETag") or info.get("Last-Modified")
            if not self.url.startswith("hf://"):  # a Hub file is pinned to its commit, and the Hub limits such calls
                system.invalidate_cache(path)
            return system.size(path), system.ukey(path)

        return with_retries(self.name, attempt)

    def connect(self) -> Any:
        system, path = self.system()
        if not self._is_http:
            return system.open(path, cache_type="none")
        return system.open(path, cache_type="none", size=self.size, block_size=None if self.can_seek else 0)

    def _count_bytes(self) -> int:
        system, path = self.system()
        with system.open(path, block_size=0) as content:
            return sum(map(len, iter(lambda: content.read(1 << 20), b"")))

    def _serves_ranges(self) -> bool:
        with self.connect() as content, suppress(ValueError):
            content.seek(1)
            return bool(content.read(1))
        return False

    def _sample(self) -> str | None:
        if not self._is_http or self.version is None:
            return None
        with RemoteFile(self, verified=False) as content:
            start = content.read(_SAMPLE_BYTES)
            content.seek(max(len(start), self.size - _SAMPLE_BYTES))
            return xxhash.xxh3_64_hexdigest(start + (content.read(_SAMPLE_BYTES) if self.can_seek else b""))

    def require_unchanged(self) -> None:
        """Replicas mark the same content with different versions, so a new mark alone is no proof."""
        size, version = self._look()
        if size in (None, self.size) and version in self._equals:
            return
        if size not in (None, self.size) or self._content is None or self._sample() != self._content:
            raise DataChanged(self.name, "changed on the server")
        if len(self._equals) == 1:
            warn(f"{self.name} comes under several ETags or dates, with the same size and ends. It is read as one file")
        self._equals.add(version)


class RemoteFile(AbstractBufferedFile):
    """Each read is retried, and then held against the file's version."""

    def __init__(self, remote: Remote, verified: bool = True) -> None:
        self._remote, self._verified = remote, verified
        self._content: Any = None
        super().__init__(*remote.system(), cache_type="none", size=remote.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        data = with_retries(self._remote.name, lambda: self._read(start, min(end, self.size)))
        if self._verified:
            self._remote.require_unchanged()
        return data

    def _read(self, start: int, end: int) -> bytes:
        """Without ranges, the file is read up to the place."""
        try:
            if self._content is not None and not self._remote.can_seek and self._content.tell() > start:
                self._hang_up()
            content = self._content = self._content or self._remote.connect()
            if self._remote.can_seek:
                content.seek(start)
            data = bytearray()
            while (at := content.tell()) < end:
                if not (part := content.read(end - at if at >= start else min(start - at, 1 << 20))):
                    raise ConnectionError("the connection was dropped")
                data += part if at >= start else b""
            return bytes(data)
        except BaseException as error:
            self._hang_up()
            if self._verified and type(error) in (ConnectionError, ValueError):  # it may be shorter now
                self._remote.require_unchanged()
            raise

    def _hang_up(self) -> None:
        content, self._content = self._content, None
        if content is not None:
            content.close()

    def close(self) -> None:
        self._hang_up()
        super().close()
