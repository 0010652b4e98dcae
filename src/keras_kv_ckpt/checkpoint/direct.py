"""Writes large local files past the page cache, where the system allows that.

A table may fill most of its machine's memory. Caching a second copy of it would push out the training
data, and finding the pages for that copy takes more time than a fast disk does.
"""

import errno
import io
import os
import sys

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.aligned import aligned_empty

ALIGNMENT = 4096
SMALL_BYTES = 8 << 20  # the start of a file, and so all of a small one, is written as usual
_STAGE_BYTES = 2 << 20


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


class Appender:
    """Writes a new file. Data that is not in whole, aligned pages goes through a buffer that is."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._stage = file, aligned_empty((_STAGE_BYTES,), np.uint8, ALIGNMENT)
        self._staged = self._written = 0
        self._direct = False

    def write(self, data: bytes | memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)  # numpy copies without the GIL
        if not self._staged and rest.ctypes.data % ALIGNMENT == len(rest) % ALIGNMENT == 0:
            return self._write_aligned(rest)
        while len(rest):
            part, rest = rest[: _STAGE_BYTES - self._staged], rest[_STAGE_BYTES - self._staged :]
            self._stage[self._staged : self._staged + len(part)] = part
            self._staged = (self._staged + len(part)) % _STAGE_BYTES
            if not self._staged:
                self._write_aligned(self._stage)

    def sync(self) -> None:
        if self._direct:
            self._direct = _bypass_cache(self._file, False)  # the end is not aligned
        self._write_all(self._stage[: self._staged].data)
        os.fsync(self._file.fileno())

    def _write_aligned(self, data: NDArray[np.uint8]) -> None:
        self._write_all(data.data)
        if self._written < SMALL_BYTES <= self._written + len(data):
            self._direct = _bypass_cache(self._file, True)
        self._written += len(data)

    def _write_all(self, rest: memoryview) -> None:
        while len(rest):
            try:
                rest = rest[self._file.write(rest) :]
            except OSError as error:
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._direct = _bypass_cache(self._file, False)  # it wants another alignment
