"""Files on any store that fsspec reaches."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from keras_kv_ckpt.checkpoint.storage import ABSENT, UNFINISHED, Location, Write, locate
from keras_kv_ckpt.errors import CheckpointError, missing_extra

_UP_TO_FIRST_ESCAPED_NAME = re.compile(r".*?%[0-9A-Fa-f]{2}[^/]*")


class RemoteLocation(Location):
    """Uses only those methods of fsspec that expand no wildcards. Its backends raise errors of any class."""

    threads = 8

    def __init__(self, filesystem: Any, path: str, url: str) -> None:
        self._filesystem, self._path, self.url = filesystem, path, url

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> "RemoteLocation":
        return RemoteLocation(self._filesystem, posixpath.dirname(self._path), self.url.rpartition("/")[0])

    def __truediv__(self, name: str) -> "RemoteLocation":
        return RemoteLocation(self._filesystem, posixpath.join(self._path, name), f"{self.url}/{name}")

    def entries(self) -> dict[str, int | None]:
        with self._trying("list", Exception), suppress(*ABSENT):
            return {
                posixpath.basename(path): None if entry["type"] == "directory" else int(entry["size"] or 0)
                for entry in self._uncached().ls(self._path, detail=True)
                if (path := entry["name"].rstrip("/")) != self._path
            }
        return {}

    def size(self) -> int:
        with self._trying("read", Exception):
            return int(self._uncached().size(self._path))

    def read(self) -> bytes:
        with self._trying("read", Exception):
            return bytes(self._uncached().cat_file(self._path))

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if not (size := sum(map(len, buffers))):
            return
        with self._trying("read", Exception):
            data = memoryview(self._filesystem.cat_file(self._path, start=offset, end=offset + size))
        if len(data) != size:
            raise self._cut_short()
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    @contextmanager
    def create(self) -> Iterator[Write]:
        def write(*buffers: bytes | memoryview) -> None:
            with self._trying("write", Exception):
                for buffer in buffers:
                    file.write(buffer)

        with self._trying("write", Exception):
            try:
                file = self._filesystem.open(self._path, "wb")
            except FileNotFoundError:  # Only now: on an object store, `makedirs` creates a mistyped bucket.
                self._filesystem.makedirs(self.parent._path, exist_ok=True)
                file = self._filesystem.open(self._path, "wb")
        try:
            yield write
        finally:
            with self._trying("write", Exception):
                file.close()

    def publish(self, content: bytes) -> None:
        if self._renames():
            unfinished = self.parent / (self.name + UNFINISHED)
            with unfinished.create() as write:
                write(content)
            unfinished.move_to(self)
        else:
            with self._trying("write", Exception):
                self._filesystem.pipe_file(self._path, content)

    def move_to(self, target: Location) -> None:
        assert isinstance(target, RemoteLocation)
        with target._trying("write", Exception):
            if self._renames():
                if target.parent._path != self.parent._path:
                    self._filesystem.makedirs(target.parent._path, exist_ok=True)
                self._filesystem.mv(self._path, target._path)
            else:
                self._uncached().cp_file(self._path, target._path)
                self._filesystem.rm_file(self._path)

    def remove(self) -> None:
        with self._trying("remove", Exception), suppress(*ABSENT):
            self._filesystem.rm_file(self._path)

    def remove_if_empty(self) -> None:
        if not self.names():
            with suppress(Exception):  # most object stores have no folders to remove
                self._filesystem.rmdir(self._path)

    def _renames(self) -> bool:
        """A file system has a rename of its own. An object store has none, but its uploads are atomic."""
        return not self._filesystem.async_impl and type(self._filesystem).mv is not AbstractFileSystem.mv

    def _uncached(self) -> Any:
        self._filesystem.invalidate_cache(self._path)
        return self._filesystem


def locate_url(url: str) -> Location:
    if url.startswith("file://"):
        return _locate_file_url(url)
    try:
        filesystem, path = url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        lacks_s3fs = isinstance(error, ImportError) and url.startswith(("s3://", "s3a://"))
        cause = missing_extra("s3", "s3fs") if lacks_s3fs else error
        raise CheckpointError(f"Cannot open {url}: {cause}") from error
    if isinstance(filesystem, LocalFileSystem):
        return locate(path)
    return RemoteLocation(filesystem, path.rstrip("/"), url.rstrip("/"))


def _locate_file_url(url: str) -> Location:
    """Decodes what `Path.as_uri` encodes. fsspec does not, so the URL may be meant as it stands."""

    def local(url: str) -> Location:
        return locate(LocalFileSystem._strip_protocol(url))

    decoded = local(unquote(url, errors="surrogateescape"))
    if (escaped := _UP_TO_FIRST_ESCAPED_NAME.match(url)) and (literal := local(escaped[0])).exists():
        raise CheckpointError(
            f"{url} stands for {decoded}, but with its `%` taken literally, {literal} exists. "
            "Pass the one that you mean as a plain path, without `file://`."
        )
    return decoded
