"""The weights file inside a `.keras` archive, read and written where it lies.

Keras holds that file in memory or copies it to disk, and judges which by variables that hold no rows.
"""

import contextlib
import io
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

from keras_kv_ckpt.table.rows import CHUNK_BYTES

_BLOCK = CHUNK_BYTES // 8  # stays in the processor's cache from the read to the checksum
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field, which follow


def open_member(archive: zipfile.ZipFile, name: str) -> contextlib.AbstractContextManager[Any]:
    """A member as a file with random access. A new one stays empty if the block raises."""
    return _reading(archive, name) if archive.mode == "r" else _writing(archive, name)


@contextlib.contextmanager
def _reading(archive: zipfile.ZipFile, name: str) -> Iterator[Any]:
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED:  # someone has packed the archive anew
        with tempfile.TemporaryFile() as unpacked, archive.open(info) as member:
            shutil.copyfileobj(member, unpacked, _BLOCK)
            yield unpacked
        return
    with archive.open(info) as member:
        while member.read(_BLOCK):  # the last read checks the CRC
            pass
    header = _Window(archive.fp, info.header_offset).read(_LOCAL_HEADER.size)
    start = info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    yield _Window(archive.fp, start, info.compress_size)


@contextlib.contextmanager
def _writing(archive: zipfile.ZipFile, name: str) -> Iterator[Any]:
    assert archive.fp is not None
    with archive.open(name, "w", force_zip64=True) as member, contextlib.ExitStack() as stack:
        file: Any = io.BytesIO()
        if archive.filename is not None and os.path.isfile(archive.filename):
            file = _Window(stack.enter_context(open(archive.filename, "r+b")), archive.fp.tell())
        try:
            yield file
        except BaseException:
            file.truncate(0)
            raise
        # `zipfile` must see the bytes, for the size and the CRC. It writes them over themselves.
        file.seek(0)
        shutil.copyfileobj(file, member, _BLOCK)


class _Window(io.RawIOBase):
    """`size` bytes of a file from `start` on, or all that follow. Others may move the file's position."""

    def __init__(self, file: Any, start: int, size: int | None = None) -> None:
        self._file, self._start, self._fixed_size, self._position = file, start, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size())[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._size() - self._position, 0)]
        self._file.seek(self._start + self._position)
        return self._advance(self._file.readinto(room))

    def write(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        return self._advance(self._file.write(buffer))

    def truncate(self, size: int | None = None) -> int:
        return (
            int(self._file.truncate(self._start + (self._position if size is None else size))) - self._start
        )

    def _advance(self, count: int) -> int:
        self._position += count
        return count

    def _size(self) -> int:
        if self._fixed_size is not None:
            return self._fixed_size
        return max(int(self._file.seek(0, os.SEEK_END)) - self._start, 0)
