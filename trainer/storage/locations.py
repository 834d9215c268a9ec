"""A URL and a local folder share one small path interface. This module does not import torch."""

import atexit
import fnmatch
import io
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainer.errors import InputError, require
from trainer.storage.connection import Connection
from trainer.storage.retries import diagnose
from trainer.storage.shared_disk import flush_to_disk

# These have no folders, and an object appears whole or not at all.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}
_RANGE_BYTES = 16 << 20
_WEIGHTS = (
    *(f"{stem}{shard}.safetensors" for stem in ("model", "diffusion_pytorch_model") for shard in ("", "-*-of-*")),
    *("adapter_model.safetensors", "other_models/*"),
)


@dataclass(frozen=True)
class RemotePath:
    """As much of a `Path` as a run folder needs."""

    url: str
    key: str = field(compare=False)
    connection: Connection = field(compare=False)
    before_writing: Callable[[], None] = field(default=lambda: None, compare=False)
    """It may raise, and is called before every attempt to change something."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, url=f"{self.url}/{name}", key=f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "RemotePath":
        return replace(self, url=posixpath.dirname(self.url), key=posixpath.dirname(self.key))

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def resolve(self) -> "RemotePath":
        return self

    absolute = resolve

    @property
    def _system(self) -> Any:
        return self.connection.system

    def _ask(self, method: str, **options: Any) -> Any:
        return self.connection.call(self.url, partial(getattr(self._system, method), self.key, **options))

    def _change(self, work: Callable[[], Any]) -> None:
        def attempt() -> None:
            self.before_writing()
            work()

        self.connection.call(self.url, attempt)

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def _kind(self) -> str | None:
        """fsspec's own `exists` takes any failure for a missing file."""
        try:
            return str(self._ask("info", **self.connection.time_limit)["type"])
        except FileNotFoundError:
            return None

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._ask("info", **self.connection.time_limit)["size"])

    def entries(self) -> dict[str, int | None]:
        """Each file's size by its name, and None for a folder."""
        try:
            found = self._ask("ls", detail=True, **self.connection.time_limit)
        except FileNotFoundError:
            return {}
        listed = [entry for entry in found if entry["name"].strip("/") != self.key.strip("/")]
        sizes = {entry["name"]: None if entry["type"] == "directory" else entry["size"] for entry in listed}
        return {posixpath.basename(name.rstrip("/")): size for name, size in sizes.items()}

    def iterdir(self) -> list["RemotePath"]:
        return [self / name for name in self.entries()]

    def glob(self, pattern: str) -> list["RemotePath"]:
        """Of the names in this folder."""
        return [self / name for name in fnmatch.filter(self.entries(), pattern)]

    def files(self) -> Iterator[tuple[str, int]]:
        """The relative path and the size of every file below this folder."""
        for name, size in self.entries().items():
            if name in (".", ".."):  # a key may be anything, and these would lead out of a local copy
                continue
            if size is None:
                yield from ((f"{name}/{inner}", size) for inner, size in (self / name).files())
            else:
                yield name, size

    def read_bytes(self) -> bytes:
        return bytes(self._ask("cat_file"))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def open(self, mode: str = "rb") -> "_Ranges":
        return _Ranges(lambda start, end: self._ask("cat_file", start=start, end=end))

    def download(self, path: Path) -> None:
        size = self.stat().st_size
        with path.open("wb") as file:
            for start in range(0, size, _RANGE_BYTES):
                file.write(self._ask("cat_file", start=start, end=min(size, start + _RANGE_BYTES)))

    def write_bytes(self, content: bytes) -> None:
        self._put(lambda key: self._system.pipe_file(key, content))

    def touch(self) -> None:
        self.write_bytes(b"")

    def create(self, content: bytes) -> None:
        """Raises FileExistsError if another was first."""

        def create() -> None:
            try:
                self._system.pipe_file(self.key, content, mode="create")
            except OSError as error:  # s3fs knows the refusal only as AWS words it
                if self.exists():
                    raise FileExistsError(self.url) from None
                if diagnose(error).status not in (400, 501):  # as stores without conditional writes answer
                    raise
                self._system.pipe_file(self.key, content)

        self._make_folder()
        self._change(create)

    def require_its_bucket(self) -> None:
        """Some servers would make a missing one at the first write, and so hide a mistyped name."""
        if "s3" in self.connection.protocols:
            self.connection.call(
                self.url, lambda: self._system.call_s3("list_objects_v2", **self._s3_prefix, MaxKeys=1)
            )

    @property
    def _s3_prefix(self) -> dict[str, str]:
        bucket, _, prefix = f"{self.key}/".partition("/")
        return {"Bucket": bucket, "Prefix": prefix}

    def upload(self, path: Path) -> None:
        def put(key: str) -> None:
            self._system.put_file(str(path), key)
            if (size := self._system.info(key)["size"]) != path.stat().st_size:
                raise OSError(f"{size:,} of {path.stat().st_size:,} bytes have arrived")

        self._put(put)

    def _put(self, put: Callable[[str], None]) -> None:
        def by_renaming() -> None:
            put(scratch := self.with_name(f".scratch-{uuid.uuid4().hex}").key)
            self._flush(scratch)
            self._system.mv(scratch, self.key)
            for folder in (self.parent, self.parent.parent):  # the first may be new too
                self._flush(folder.key)

        self._make_folder()
        self._change(partial(put, self.key) if self.connection.protocols & _OBJECT_STORES else by_renaming)

    def on_this_machine(self) -> Path | None:
        """If the store is a mounted folder."""
        return Path(self.key) if "file" in self.connection.protocols else None

    def _flush(self, key: str) -> None:
        if self.on_this_machine():
            flush_to_disk(Path(key))

    def _make_folder(self) -> None:
        if not self.connection.protocols & _OBJECT_STORES:  # where this would make a missing bucket
            self.parent._ask("makedirs", exist_ok=True)

    def copy_to(self, other: "RemotePath") -> None:
        other._put(lambda key: self._system.cp_file(self.key, key))

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self._change(partial(self._system.rm_file, self.key))

    def remove_tree(self) -> None:
        """Not by fsspec's recursive `rm`, which would take a name with brackets for a pattern."""
        for name, size in self.entries().items():
            (self / name).remove_tree() if size is None else (self / name).unlink()
        if not self.connection.protocols & _OBJECT_STORES:
            with suppress(OSError):
                self._system.rmdir(self.key)

    def abort_uploads(self) -> None:
        """S3 keeps, and charges for, the parts of an upload that never ended. No listing of files shows them."""
        if "s3" not in self.connection.protocols:
            return
        bucket, prefix = self._s3_prefix.values()

        def abort() -> None:
            with suppress(PermissionError, FileNotFoundError):  # it is a right of its own, which the run can do without
                listed = self._system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for upload in (upload for upload in listed.get("Uploads", ()) if upload["Key"].startswith(prefix)):
                    where = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                    self._system.call_s3("abort_multipart_upload", **where)

        self._change(abort)


class _Ranges(io.RawIOBase):
    """A remote file, of which each read is one request."""

    def __init__(self, fetch: Callable[[int, int], bytes]) -> None:
        self._fetch, self._position = fetch, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        content = self._fetch(self._position, self._position + len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


Location = Path | RemotePath


def location(where: str | os.PathLike[str] | Location) -> Location:
    """Also of a URL that has been through `Path`, which makes one slash of its two."""
    if isinstance(where, RemotePath):
        return where
    if not (match := re.match(r"([a-z][a-z0-9+]+):/+(.*)", os.fspath(where))) or Path(where).exists():
        return Path(where)
    return Path("/", match[2]) if match[1] == "file" else remote(f"{match[1]}://{match[2]}")


def remote(url: str) -> RemotePath:
    import fsspec

    if re.search(r"//[^/]*:[^/]*@|\?", url):
        raise InputError(
            "a store's URL must hold no password and no query, since it is written into the run's files. Give those "
            "through the environment, as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", "s3", "a run on S3")
    try:
        system, key = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot open {url}: {error}. Give a URL such as s3://bucket/run") from error
    if url.startswith(("s3://", "s3a://")):
        system.retries = 1  # s3fs would multiply botocore's attempts by five, and ours come on top
    return RemotePath(url.rstrip("/"), key.rstrip("/"), Connection(system))


def local_copy(folder: Location) -> Path:
    """Of a model's assets, for libraries that read only from a disk. It lasts as long as this process."""
    if isinstance(folder, Path):
        return folder
    atexit.register(shutil.rmtree, copy := Path(tempfile.mkdtemp(prefix="trainer-")), ignore_errors=True)
    for name, _ in folder.files():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in _WEIGHTS):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).download(copy / name)
    return copy
