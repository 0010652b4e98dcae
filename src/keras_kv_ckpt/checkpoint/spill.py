"""Groups rows by bucket in bounded memory, whatever their order: an external sort with one temporary file."""

import itertools
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.storage import bytes_of
from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.table.keys import BUCKETS, buckets_of
from keras_kv_ckpt.table.rows import Ints, Keys, Rows

RUN_BYTES = 24 << 20
WINDOW_BYTES = 16 << 20

BucketRule = Callable[[Keys], Ints]


def bucket_order(keys: Keys, rule: BucketRule = buckets_of) -> NDArray[np.intp]:
    return np.argsort(rule(keys).astype(np.uint16), kind="stable")  # on 16 bits, a radix sort


def first_duplicate(keys: Keys) -> int | None:
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeated[0]) if len(repeated) else None


class Spill:
    """Takes rows in any order, and gives back those of any run of buckets.

    ```python
    with Spill(checkpoint.read("users"), Layout(dim=16)) as spill:
        for buckets in windows(range(BUCKETS), spill.nbytes, WINDOW_BYTES):
            rows = spill.read(buckets)
    ```

    Less than `RUN_BYTES` stays in memory. Counts and ages that the rows lack read back as 0. Rows of
    one bucket keep their order. `bucket_rule` may be any function from keys to `range(BUCKETS)`.
    """

    def __init__(self, chunks: Iterable[Rows], layout: Layout, bucket_rule: BucketRule = buckets_of) -> None:
        self.layout, self.rows, self._buckets_of = layout, 0, bucket_rule
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(RUN_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._runs_written: list[tuple[int, NDArray[np.int32]]] = []  # where each begins, and its buckets
        columns = [column for column in layout.columns(layout.empty(1)) if column.size]
        self._record = np.dtype([("", f"V{column.nbytes}") for column in columns])
        try:
            for records, sizes in ordered_map(self._sorted, self._runs(chunks), threads=2):
                self._write(records, sizes)
        except BaseException:
            self._file.close()
            raise

    @property
    def nbytes(self) -> int:
        return self.rows * self.layout.row_bytes

    def read(self, buckets: range) -> Rows:
        """The rows of `buckets`, in bucket order. Any number of threads may call it."""
        spans = [
            (first + int(starts[buckets.start]), first + int(starts[buckets.stop]))
            for first, starts in self._runs_written
        ]
        records = np.empty(sum(stop - start for start, stop in spans), self._record)
        room, size = bytes_of(records), self._record.itemsize
        with self._lock:
            for start, stop in spans:
                self._file.seek(start * size)
                self._file.readinto(room[: (stop - start) * size])  # type: ignore[attr-defined]
                room = room[(stop - start) * size :]
        order = bucket_order(records["f0"].copy().view(np.int64), self._buckets_of)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        rows = self.layout.empty(len(records))
        for name, column in self._fields(rows):
            column[places] = records[name]
        return rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _fields(self, rows: Rows) -> Iterator[tuple[str, NDArray[Any]]]:
        """Each column with one item per row, which numpy moves much faster than the rows of a matrix."""
        columns = [column for column in self.layout.columns(rows) if column.size]
        for number, column in enumerate(columns):
            yield f"f{number}", column.reshape(-1).view(self._record[number])

    def _runs(self, chunks: Iterable[Rows]) -> Iterator[list[Rows]]:
        run, size = [], 0
        for rows in chunks:
            run.append(self.layout.conform(rows))
            size += len(rows) * self.layout.row_bytes
            if size >= RUN_BYTES:
                yield run
                run, size = [], 0
        if size:
            yield run

    def _sorted(self, run: list[Rows]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        buckets = np.concatenate([self._buckets_of(rows.keys).astype(np.uint16) for rows in run])
        places = np.empty(len(buckets), np.intp)
        places[np.argsort(buckets, kind="stable")] = np.arange(len(buckets))
        records = np.empty(len(buckets), self._record)
        for rows, stop in zip(run, itertools.accumulate(map(len, run)), strict=True):
            for name, column in self._fields(rows):
                records[name][places[stop - len(rows) : stop]] = column
        return records, np.bincount(buckets, minlength=BUCKETS)

    def _write(self, records: NDArray[Any], sizes: NDArray[np.int64]) -> None:
        try:
            self._file.write(bytes_of(records))
            self._file.flush()
        except OSError as error:
            raise CheckpointError(
                f"Cannot sort rows in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder "
                "with room for the largest table."
            ) from error
        self._runs_written.append((self.rows, np.cumsum(np.append(0, sizes), dtype=np.int32)))
        self.rows += len(records)
