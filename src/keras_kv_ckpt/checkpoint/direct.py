"""Writes and reads large local files past the page cache, where the system allows that.

A table may fill most of its machine's memory. Caching a second copy of it would push out the training
data, and finding the pages for that copy takes more time than a fast disk does.
"""

import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.aligned import PAGE, disk_buffer

SMALL_BYTES = 8 << 20  # the start of a file, and so all of a small one, is written as usual
_STAGE_BYTES = 4 << 20
_SMALL_READ = 1 << 20
_MAX_BUFFERS = 1024  # in one system call

Buffer = bytes | memoryview


class Appender:
    """Writes a new file. Data that is not in whole, aligned pages goes through a buffer that is."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._staged = self._written = 0
        self._direct = False

    def write(self, *buffers: Buffer) -> None:
        if self._direct and not self._staged and all(map(_fills_pages, buffers)):
            self._write_all(buffers)
            return
        for buffer in (memoryview(each) for each in buffers):
            if self._written < SMALL_BYTES:
                head, buffer = buffer[: SMALL_BYTES - self._written], buffer[SMALL_BYTES - self._written :]
                self._write_all([head])
                self._direct = self._written == SMALL_BYTES and _bypass_cache(self._file, True)
            if self._direct and not self._staged and _fills_pages(buffer):
                self._write_all([buffer])
            else:
                self._write_through_stage(buffer)

    def sync(self) -> None:
        if self._staged:
            self._direct = _bypass_cache(self._file, False)  # the end is not aligned
            self._write_all([self._stage[: self._staged].data])
        os.fsync(self._file.fileno())

    @cached_property
    def _stage(self) -> NDArray[np.uint8]:
        return disk_buffer(_STAGE_BYTES)

    def _write_through_stage(self, buffer: memoryview) -> None:
        rest = np.frombuffer(buffer, np.uint8)  # numpy copies without the GIL
        while len(rest):
            part, rest = rest[: _STAGE_BYTES - self._staged], rest[_STAGE_BYTES - self._staged :]
            self._stage[self._staged : self._staged + len(part)] = part
            self._staged = (self._staged + len(part)) % _STAGE_BYTES
            if not self._staged:
                self._write_all([self._stage.data])

    def _write_all(self, buffers: Sequence[Buffer]) -> None:
        self._written += _transfer(self._write_some, buffers)

    def _write_some(self, buffers: Sequence[memoryview]) -> int:
        if self._direct:
            try:
                return os.writev(self._file.fileno(), buffers)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = _bypass_cache(self._file, False)  # it wants another alignment
        return self._file.write(buffers[0])


def read(file: io.FileIO, offset: int, buffers: Sequence[memoryview]) -> int:
    """Fills `buffers` from `offset` on, and returns how many bytes there were.

    The disk itself fills whole, aligned pages, unless the cache has their content already.
    """
    size = sum(map(len, buffers))
    is_large_and_aligned = size >= _SMALL_READ and not offset % PAGE and all(map(_fills_pages, buffers))
    file.seek(offset)
    if is_large_and_aligned and _cache_lacks(file, offset) and _bypass_cache(file, True):
        try:
            return _transfer(lambda rest: os.readv(file.fileno(), rest), buffers)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            _bypass_cache(file, False)  # it wants another alignment
            file.seek(offset)
        finally:
            _forget_page(file, offset)
    if sys.platform == "win32":
        return _transfer(lambda rest: file.readinto(rest[0]), buffers)
    return _transfer(lambda rest: os.readv(file.fileno(), rest), buffers)


def _transfer(move_some: Callable[[Sequence[memoryview]], int], buffers: Sequence[Buffer]) -> int:
    """Repeats a system call until it has been through `buffers`, or moves nothing. Returns the bytes."""
    rest, total = [memoryview(buffer) for buffer in buffers if len(buffer)], 0
    while rest and (count := move_some(rest[:_MAX_BUFFERS])):
        total += count
        while rest and count >= len(rest[0]):
            count -= len(rest.pop(0))
        if count:
            rest[0] = rest[0][count:]
    return total


def _fills_pages(buffer: Buffer) -> bool:
    return not len(buffer) % PAGE and not np.frombuffer(buffer, np.uint8).ctypes.data % PAGE


def _cache_lacks(file: io.FileIO, offset: int) -> bool:
    """Whether reading there would have to wait for the disk. Asking may fetch that one page."""
    if sys.platform == "linux" and hasattr(os, "RWF_NOWAIT"):  # conda-forge's Python is built without it
        try:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
        except OSError as error:  # any other comes from a file system that cannot tell
            return error.errno == errno.EAGAIN
        finally:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_NORMAL)
    return False


def _forget_page(file: io.FileIO, offset: int) -> None:
    """Drops the page that `_cache_lacks` has fetched, which would mislead it the next time."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), offset, PAGE, os.POSIX_FADV_DONTNEED)


def _bypass_cache(file: io.FileIO, bypass: bool) -> bool:
    """Returns whether the cache is now bypassed."""
    if sys.platform == "linux":
        import fcntl

        flags = fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_DIRECT
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, flags | (os.O_DIRECT if bypass else 0))
        except OSError:  # this file system has no such thing
            return False
        return bypass
    return False
