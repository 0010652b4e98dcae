"""The few file operations that checkpoints need, on local disks and on any fsspec URL.

Names are always taken literally, listings are never cached, and every failure is a `CheckpointError`.
"""

import errno
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint import direct
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError

PathLike = str | os.PathLike[str]

UNFINISHED = ".tmp"
ABSENT = (FileNotFoundError, NotADirectoryError)


class Write(Protocol):
    """Appends to a file. The buffers may be used again once it returns."""

    def __call__(self, *buffers: bytes | memoryview) -> None: ...


class MissingFileError(DamagedCheckpointError):
    """A file that was to be read is not there."""


def bytes_of(array: NDArray[Any]) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


class Location(ABC):
    """A file or a folder, which need not exist."""

    url: str
    threads: int
    """How many reads to have under way at once."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @abstractmethod
    def entries(self) -> dict[str, int | None]:
        """The size of each file in this folder, and `None` for each folder. Empty if it does not exist."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fills `buffers` with consecutive bytes, from `offset` on."""

    @abstractmethod
    def create(self) -> AbstractContextManager[Write]:
        """Gives a function that appends to a new file. When the block ends, its content is durable."""

    @abstractmethod
    def publish(self, content: bytes) -> None:
        """Makes this file appear whole or not at all, and after the files already in its folder."""

    @abstractmethod
    def move_to(self, target: "Location") -> None:
        """Moves this file within its store, over whatever is at `target`."""

    @abstractmethod
    def remove(self) -> None:
        """Removes this file, if it is there."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Removes this folder, unless something is in it."""

    def names(self) -> list[str]:
        return list(self.entries())

    def exists(self) -> bool:
        try:
            self.size()
        except MissingFileError:
            return False
        return True

    def __str__(self) -> str:
        return self.url

    @contextmanager
    def _trying(self, verb: str, errors: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except errors as error:
            if verb == "read" and isinstance(error, ABSENT):
                raise MissingFileError(f"{self} is missing.") from error
            bad_sector = verb == "read" and getattr(error, "errno", None) == errno.EIO and self._is_disk
            kind = DamagedCheckpointError if bad_sector else CheckpointError
            raise kind(f"Cannot {verb} {self}: {getattr(error, 'strerror', None) or repr(error)}") from error

    _is_disk = False  # s3fs reports a store that it cannot reach as EIO too

    def _cut_short(self) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self} is cut short.")


class LocalLocation(Location):
    """Bypasses fsspec, whose local backend never syncs, and copies what it reads."""

    threads = 4  # more would only take cores from training
    _is_disk = True

    def __init__(self, path: str) -> None:
        self.url = path

    @property
    def name(self) -> str:
        return os.path.basename(self.url)

    @property
    def parent(self) -> "LocalLocation":
        return LocalLocation(os.path.dirname(self.url))

    def __truediv__(self, name: str) -> "LocalLocation":
        return LocalLocation(os.path.join(self.url, name))

    def entries(self) -> dict[str, int | None]:
        entries = {}
        for name in self.names():
            with self._trying("list"), suppress(*ABSENT):
                status = os.stat(os.path.join(self.url, name))
                entries[name] = None if stat.S_ISDIR(status.st_mode) else status.st_size
        return entries

    def names(self) -> list[str]:
        with self._trying("list"), suppress(*ABSENT):
            return os.listdir(self.url)
        return []

    def size(self) -> int:
        with self._trying("read"):
            return os.stat(self.url).st_size

    def read(self) -> bytes:
        with self._trying("read"), open(self.url, "rb") as file:
            return file.read()

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._trying("read"), open(self.url, "rb", buffering=0) as file:
            if direct.read(file, offset, buffers) < sum(map(len, buffers)):
                raise self._cut_short()

    @contextmanager
    def create(self) -> Iterator[Write]:
        with self._trying("write"):
            self.parent._make_folder()
            with open(self.url, "wb", buffering=0) as file:
                appender = direct.Appender(file)
                yield appender.write
                appender.sync()

    def publish(self, content: bytes) -> None:
        unfinished = LocalLocation(self.url + UNFINISHED)
        with unfinished.create() as write:
            write(content)
        with self._trying("write"):
            self.parent._sync_folder()
        unfinished.move_to(self)

    def move_to(self, target: Location) -> None:
        folder = LocalLocation(target.parent.url)
        with target._trying("write"):
            folder._make_folder()
            os.replace(self.url, target.url)
            folder._sync_folder()

    def remove(self) -> None:
        with self._trying("remove"), suppress(*ABSENT):
            os.remove(self.url)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.url)

    def _make_folder(self) -> None:
        if not os.path.exists(self.url) and self.name:
            self.parent._make_folder()
            with suppress(FileExistsError):
                os.mkdir(self.url)
            self.parent._sync_folder()

    def _sync_folder(self) -> None:
        if os.name == "nt":  # it cannot open a folder, and journals their changes itself
            return
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # from mounts that have no such thing
                raise
        finally:
            os.close(descriptor)


def locate(path: PathLike | Location) -> Location:
    """The location of a path or URL as a user types it. Its `url` is the same for every spelling."""
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if not text:
        raise ValueError('A checkpoint\'s path cannot be empty. For the current directory, pass ".".')
    if "://" in text:
        from keras_kv_ckpt.checkpoint.remote import locate_url  # plain paths are spared importing fsspec

        return locate_url(text)
    if re.match(r"[a-z][a-z0-9]+:[/\\]", text):
        raise ValueError(f"{text!r} is a URL that has lost a slash, as in a `Path`. Pass it as a string.")
    return LocalLocation(os.path.realpath(os.path.expanduser(text)))
