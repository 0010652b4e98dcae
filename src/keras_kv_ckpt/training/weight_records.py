"""A table as one array of records, which is what `get_weights` gives and `set_weights` takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.table.rows import Keys, Rows, chunk_rows
from keras_kv_ckpt.table.table import KvTable


def _record_type(dim: int) -> np.dtype[np.void]:
    return np.dtype([("key", "<i8"), ("count", "<i8"), ("age", "<i8"), ("values", "<f4", (dim,))])


def to_records(table: KvTable) -> NDArray[np.void]:
    records, size = np.empty(len(table), _record_type(table.dim)), 0
    for rows in table.chunks("rows", slots=False):
        if size + len(rows) > len(records):  # another thread is inserting
            records = np.resize(records, size + len(rows))
        part, size = records[size : size + len(rows)], size + len(rows)
        part["key"], part["count"], part["age"], part["values"] = (
            rows.keys,
            rows.counts,
            rows.ages,
            rows.values,
        )
    return records[:size]


def check_records(table: KvTable, records: Any) -> None:
    if not (
        isinstance(records, np.ndarray) and records.dtype == _record_type(table.dim) and records.ndim == 1
    ):
        raise ValueError(
            f"A table can only be set to the records that `get_weights` gave for a table of {table.dim} "
            "columns. To set rows from a matrix, call `layer.table.upsert(keys, matrix)`."
        )


def _missing_from(wanted: Keys, keys: Keys) -> Keys:
    # Rows keep their order, so as a rule these are just the ones that have come since `to_records`.
    if np.array_equal(wanted, keys[: len(wanted)]):
        return keys[len(wanted) :]
    return keys.compress(~np.isin(keys, wanted, assume_unique=True))


def from_records(table: KvTable, records: Any) -> None:
    check_records(table, records)
    if table.fault is None:
        keys, loading = table.keys(), table.loading(clear=False)
        stale = _missing_from(records["key"], keys)
    else:
        stale, loading = np.empty(0, np.int64), table.loading(table.clock, table.slots)
    with loading:
        table.unload(stale)
        step = chunk_rows(table.dim)
        for start in range(0, len(records), step):
            part = records[start : start + step]
            table.load(Rows(part["key"], part["values"], {}, part["count"], part["age"]))
