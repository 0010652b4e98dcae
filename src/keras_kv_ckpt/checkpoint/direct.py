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

SMALL_BYTES = 8 << 20  # the start of a file, and so all of a small one, is written as usual
_STAGE_BYTES = 2 << 20


_ALIGNMENT = 4096


def _new_stage() -> NDArray[np.uint8]:
    raw = np.empty(_STAGE_BYTES + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:_STAGE_BYTES]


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
    """Writes a new file through an aligned buffer."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._stage = file, _new_stage()
        self._staged = self._written = 0
        self._direct = False

    def write(self, data: bytes | memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)  # numpy copies without the GIL
        while len(rest):
            part, rest = rest[: _STAGE_BYTES - self._staged], rest[_STAGE_BYTES - self._staged :]
            self._stage[self._staged : self._staged + len(part)] = part
            self._staged += len(part)
            if self._staged == _STAGE_BYTES:
                self._drain()
                if self._written == SMALL_BYTES:
                    self._direct = _bypass_cache(self._file, True)

    def sync(self) -> None:
        if self._direct:
            self._direct = _bypass_cache(self._file, False)  # the end is not aligned
        self._drain()
        os.fsync(self._file.fileno())

    def _drain(self) -> None:
        rest = self._stage[: self._staged].data
        while len(rest):
            try:
                rest = rest[self._file.write(rest) :]
            except OSError as error:
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._direct = _bypass_cache(self._file, False)  # it wants another alignment
        self._written += self._staged
        self._staged = 0
