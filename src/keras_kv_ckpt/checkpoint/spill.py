"""Sorts rows by hash, and so by bucket, in bounded memory: an external sort with one temporary file."""

import itertools
import math
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.storage import bytes_of
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.table.aligned import aligned_empty
from keras_kv_ckpt.table.keys import BUCKETS, Hashes, bucket_of_hash, hashes_of
from keras_kv_ckpt.table.rows import Floats, Keys, Rows

RUN_BYTES = 24 << 20
WINDOW_BYTES = 16 << 20


def stable_order(hashes: Hashes) -> NDArray[np.int64]:
    """A stable `argsort`, many times faster: it sorts the hashes with their positions as their low bits."""
    low = np.uint64((1 << len(hashes).bit_length()) - 1)
    marked = hashes & ~low | np.arange(len(hashes), dtype=np.uint64)
    marked.sort()
    order = (marked & low).view(np.int64)
    ordered = hashes.take(order)
    if (ordered[1:] < ordered[:-1]).any():  # some differ in those bits alone
        return order.take(np.argsort(ordered, kind="stable"))
    return order


def first_repeat(keys: Keys) -> int | None:
    """The first key that is the same as its neighbour."""
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    return int(keys[repeats[0]]) if len(repeats) else None


class _Run(NamedTuple):
    """Rows in bucket order: the row at which each bucket begins, and the byte at which each column does."""

    starts: NDArray[np.int32]
    offsets: dict[str, int]


class Spill:
    """Takes rows in any order, and gives back those of any run of buckets.

    ```python
    with Spill(checkpoint.read("users"), Layout(dim=16)) as spill:
        for buckets in windows(range(BUCKETS), spill.nbytes, WINDOW_BYTES):
            rows = spill.read(buckets)
    ```

    Less than `RUN_BYTES` stays in memory. Counts and ages that only some rows have are 0 for the others.
    Another `hash_keys` gives other buckets, and another order.
    """

    def __init__(
        self, chunks: Iterable[Rows], layout: Layout, hash_keys: Callable[[Keys], Hashes] = hashes_of
    ) -> None:
        self.layout, self.rows, self._hash_keys = layout, 0, hash_keys
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(RUN_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._runs: list[_Run] = []
        try:
            for columns, starts in ordered_map(self._sorted, self._batches(chunks), threads=2):
                self._runs.append(_Run(starts, {name: self._write(each) for name, each in columns.items()}))
                self.rows += int(starts[-1])
        except BaseException:
            self._file.close()
            raise

    @property
    def nbytes(self) -> int:
        return self.rows * self.layout.row_bytes

    @property
    def bucket_sizes(self) -> NDArray[np.int64]:
        return np.diff(sum((run.starts for run in self._runs), np.zeros(BUCKETS + 1, np.int64)))

    def read(self, buckets: range) -> Rows:
        """The rows of `buckets` by hash, and those of one key as they came. Any thread may call it."""
        keys = self._read("keys", buckets, np.int64)
        order, dim, slots = stable_order(self._hash_keys(keys)), self.layout.dim, self.layout.slots
        counts, ages = (
            self._read(name, buckets, np.int64).take(order)
            if any(name in run.offsets for run in self._runs)
            else None
            for name in ("counts", "ages")
        )
        width = 1 + len(slots)
        floats = self._read("floats", buckets, np.float32, (width, dim)).reshape(len(keys) * width, dim)
        values, *others = (floats.take(order * width + column, axis=0) for column in range(width))
        return Rows(keys.take(order), values, dict(zip(slots, others, strict=True)), counts, ages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _batches(self, chunks: Iterable[Rows]) -> Iterator[list[Rows]]:
        batch, size = [], 0
        for rows in filter(len, chunks):
            batch.append(rows)
            size += len(rows) * self.layout.row_bytes
            if size >= RUN_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _sorted(self, batch: list[Rows]) -> tuple[dict[str, NDArray[Any]], NDArray[np.int32]]:
        """The columns of a run, and where its buckets start."""
        columns: dict[str, NDArray[Any]] = {}
        for name in ("keys", "counts", "ages"):
            if any(getattr(rows, name) is not None for rows in batch):
                columns[name] = np.concatenate([_or_zeros(getattr(rows, name), len(rows)) for rows in batch])
        buckets = bucket_of_hash(self._hash_keys(columns["keys"])).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")  # on 16 bits, a radix sort
        columns = {name: column.take(order) for name, column in columns.items()}
        if self.layout.dim:
            columns["floats"] = self._scattered(batch, order)
        return columns, np.cumsum(np.append(0, np.bincount(buckets, minlength=BUCKETS)), dtype=np.int32)

    def _scattered(self, batch: list[Rows], order: NDArray[np.intp]) -> Floats:
        """Each row's values beside its slots. Writing to random places is faster than reading from them."""
        width, places = 1 + len(self.layout.slots), np.empty_like(order)
        places[order] = np.arange(0, len(order) * width, width)
        floats: Floats = aligned_empty((len(order) * width, self.layout.dim))
        for rows, stop in zip(batch, itertools.accumulate(map(len, batch)), strict=True):
            for column, source in enumerate([rows.values, *(rows.slots[name] for name in self.layout.slots)]):
                _whole_rows(floats).put(places[stop - len(rows) : stop] + column, _whole_rows(source))
        return floats

    def _write(self, column: NDArray[Any]) -> int:
        offset = self._file.tell()
        try:
            self._file.write(bytes_of(column))
            self._file.flush()
        except OSError as error:
            raise CheckpointError(
                f"Cannot sort rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder "
                "with room for the largest table."
            ) from error
        return offset

    def _read(self, name: str, buckets: range, dtype: type, row_shape: tuple[int, ...] = ()) -> NDArray[Any]:
        """One column of `buckets`, run after run."""
        spans = [(int(run.starts[buckets.start]), int(run.starts[buckets.stop])) for run in self._runs]
        column = aligned_empty((sum(stop - start for start, stop in spans), *row_shape), dtype)
        rest, row_bytes = bytes_of(column), column.itemsize * math.prod(row_shape)
        with self._lock:
            for run, (start, stop) in zip(self._runs, spans, strict=True):
                room, rest = rest[: (stop - start) * row_bytes], rest[(stop - start) * row_bytes :]
                if name in run.offsets:
                    self._file.seek(run.offsets[name] + start * row_bytes)
                    self._file.readinto(room)  # type: ignore[attr-defined]
                else:
                    room[:] = bytes(len(room))
        return column


def _or_zeros(column: NDArray[Any] | None, size: int) -> NDArray[np.int64]:
    return np.zeros(size, np.int64) if column is None else column.astype(np.int64, copy=False)


def _whole_rows(matrix: Floats) -> NDArray[np.void]:
    """With one item for each row, which is what `put` moves."""
    return np.ascontiguousarray(matrix, np.float32).reshape(-1).view(f"V{4 * matrix.shape[1]}")
