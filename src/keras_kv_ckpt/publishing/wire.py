"""Rows as Redis sends them. redis-py makes a Python object of each argument, which is too slow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.rows import Floats, Keys, Mask

Word = str | bytes | int
Reply = list[bytes | None]

_BLOCK_ROWS, _BLOCK_BYTES = 2048, 1 << 20


def block_rows(dim: int) -> int:
    """How many rows go in one command. Redis answers nobody else meanwhile, so about a millisecond."""
    return max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // (4 * dim)))


def command(*words: Word, keys: Keys | None = None, values: Floats | None = None) -> bytes:
    """The command `words`, followed by each key, or by each key and its row, in little-endian bytes."""
    texts = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    columns: list[NDArray[Any]] = []
    if keys is not None:
        columns.append(np.ascontiguousarray(keys, "<i8")[:, None])
    if values is not None:
        columns.append(np.ascontiguousarray(values, "<f4"))
    parts = [b"*%d\r\n" % (len(texts) + sum(map(len, columns))), *map(_bulk_string, texts)]
    return b"".join([*parts, _interleave(columns).data] if columns else parts)


def decode_rows(values: Reply, dim: int) -> tuple[Mask, Floats]:
    """Which of `values` are rows, as opposed to absent or empty, and those rows."""
    found = np.fromiter(map(bool, values), bool, len(values))
    return found, np.frombuffer(b"".join(filter(None, values)), "<f4").reshape(-1, dim)


def _bulk_string(text: bytes) -> bytes:
    return b"$%d\r\n%s\r\n" % (len(text), text)


def _interleave(columns: list[NDArray[Any]]) -> NDArray[np.uint8]:
    """All rows have the same framing, so a template is repeated and the data is copied into its gaps."""
    template, gaps = b"", []
    for column in columns:
        size = column.shape[1] * column.itemsize
        template += _bulk_string(bytes(size))
        gaps.append(slice(len(template) - 2 - size, len(template) - 2))
    encoded = np.tile(np.frombuffer(template, np.uint8), (len(columns[0]), 1))
    for column, gap in zip(columns, gaps, strict=True):
        encoded[:, gap] = column.view(np.uint8)
    return encoded.reshape(-1)
