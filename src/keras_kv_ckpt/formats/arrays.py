"""Bare arrays in files, and the parts of a table that are made of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.storage import Location, bytes_of
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError
from keras_kv_ckpt.formats.bundle.index import masked
from keras_kv_ckpt.table.rows import MAX_DIM, Floats, Ints, Keys, Rows

KEY_DTYPES = ("int64", "int32")
VALUE_DTYPES = ("float32", "float16", "bfloat16", "float64")


class UnreadableTableError(CheckpointError):
    """One table cannot be read as things stand, which says nothing against the others."""


def storage_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


@dataclass(frozen=True)
class Array:
    """A little-endian, row-major array somewhere in a file.

    Attributes:
        checksum: The masked CRC32C of its bytes, if the format has one.
        entry: Its name, if the file holds several arrays.
    """

    file: Location
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    checksum: int | None = None
    entry: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.file.url} ({self.entry})" if self.entry else self.file.url

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.rows * self.width * storage_dtype(self.dtype).itemsize

    def chunks(self, size: int) -> Iterator[NDArray[Any]]:
        """Yields `size` flattened rows at a time. The checksum is compared before the last chunk."""
        offset, crc = self.offset, 0
        for start in range(0, self.rows, size):
            chunk = np.empty((min(size, self.rows - start), self.width), storage_dtype(self.dtype))
            self.file.read_into(offset, [bytes_of(chunk)])
            offset += chunk.nbytes
            if self.checksum is not None:
                crc = google_crc32c.extend(crc, bytes_of(chunk))
                if start + size >= self.rows and masked(crc) != self.checksum:
                    raise DamagedCheckpointError(f"{self} fails its checksum.")
            yield chunk

    def ints(self, size: int) -> Iterator[Ints]:
        return (chunk.reshape(-1).astype(np.int64, copy=False) for chunk in self.chunks(size))

    def floats(self, size: int) -> Iterator[Floats]:
        for chunk in self.chunks(size):
            if self.dtype == "bfloat16":  # the upper half of a float32
                yield (chunk.astype(np.uint32) << 16).view(np.float32)
            else:
                yield chunk.astype(np.float32, copy=False)


class Part(ABC):
    """Rows that were saved together: one worker's file, or one partition."""

    name: str
    url: str
    size: int
    nbytes: int

    @abstractmethod
    def read_keys(self, size: int) -> Iterator[Keys]:
        """Yields the keys in their saved order, `size` at a time."""

    @abstractmethod
    def read_rows(self, size: int) -> Iterator[Rows]:
        """Yields the rows in their saved order, `size` at a time."""

    def read_values(self, size: int) -> Iterator[Floats]:
        return (rows.values for rows in self.read_rows(size))


class ArrayPart(Part):
    """Row `i` of `values` belongs to key `i`. `keys` is a range where they follow from the position."""

    def __init__(self, keys: Array | range, values: Array) -> None:
        self.keys, self.values, self.url = keys, values, values.file.url
        self.name, self.size, self.nbytes = str(values), values.rows, values.nbytes
        if not values.shape:
            raise DamagedCheckpointError(f"{values} is a scalar, where rows are expected.")
        if isinstance(keys, Array):
            self.name, self.nbytes = str(keys), keys.nbytes + values.nbytes
            if keys.dtype not in KEY_DTYPES:
                raise UnreadableTableError(f"{keys} holds {keys.dtype} keys; only integers can be read.")
            if keys.shape != (values.rows,):
                raise DamagedCheckpointError(
                    f"{keys} has the shape {keys.shape}, but {values} has {values.rows} rows."
                )
        if values.dtype not in VALUE_DTYPES:
            raise UnreadableTableError(f"{values} holds {values.dtype} values; only floats can be read.")
        if not 1 <= values.width <= MAX_DIM:
            raise UnreadableTableError(
                f"{values} has rows of {values.width:,} numbers; the limits are 1 and {MAX_DIM:,}."
            )

    def read_keys(self, size: int) -> Iterator[Keys]:
        if isinstance(self.keys, Array):
            return self.keys.ints(size)
        runs = (self.keys[start : start + size] for start in range(0, self.size, size))
        return (np.arange(run.start, run.stop, run.step, dtype=np.int64) for run in runs)

    def read_rows(self, size: int) -> Iterator[Rows]:
        return map(Rows, self.read_keys(size), self.read_values(size))

    def read_values(self, size: int) -> Iterator[Floats]:
        return self.values.floats(size)
