"""A table in Keras's own files: `.weights.h5`, and the one inside a `.keras` archive."""

import itertools
import json
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.errors import CheckpointError
from keras_kv_ckpt.table import parallel
from keras_kv_ckpt.table.bulk import RepeatedKeyError
from keras_kv_ckpt.table.rows import SECTIONS, Rows, Section
from keras_kv_ckpt.table.table import KvTable

_VERSION = 1


def save_to_store(table: KvTable, store: Any) -> None:
    """Writes the whole state in chunks, each an int64 and a float32 dataset."""
    chunks = dict.fromkeys(SECTIONS, 0)
    for section in SECTIONS:
        for rows in table.chunks(section):
            assert rows.counts is not None
            assert rows.ages is not None
            store[f"{section}-{chunks[section]}-keys"] = np.stack([rows.keys, rows.counts, rows.ages])
            store[f"{section}-{chunks[section]}-values"] = np.stack([rows.values, *rows.slots.values()])
            chunks[section] += 1
    header = {"version": _VERSION, "clock": table.clock, "slots": dict(table.slots), "chunks": chunks}
    store["table"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    store["pool"] = table.pool


def load_from_store(table: KvTable, store: Any, name: str) -> NDArray[np.float32]:
    """Replaces the table's state, and returns the saved pool."""
    if "table" not in store:
        raise CheckpointError(
            f"The file has no table for the layer {name!r}. To take over the matrix of an `Embedding`, "
            "call `layer.table.upsert(np.arange(len(matrix)), matrix)`."
        )
    header, pool = json.loads(store["table"].tobytes()), np.asarray(store["pool"], np.float32)
    if header["version"] > _VERSION:
        raise CheckpointError(f"The table {name!r} was saved by a newer keras-kv-ckpt. Upgrade to load it.")
    if pool.shape[1] != table.dim:
        raise CheckpointError(
            f"The table {name!r} has {table.dim} columns, but was saved with {pool.shape[1]}."
        )
    try:
        _load(table, store, header, _fill_in_bulk)
    except RepeatedKeyError:  # another thread removed a key and brought it back during the save
        _load(table, store, header, _fill_by_key)
    return pool


class _SavedSection:
    """The chunks of a section in a store. Any thread may read them."""

    def __init__(self, store: Any, name: Section, header: dict[str, Any]) -> None:
        self.name, self._store, self._slots, self._lock = name, store, header["slots"], threading.Lock()
        self.sizes = [store[f"{name}-{i}-keys"].shape[1] for i in range(header["chunks"][name])]

    def read(self, number: int) -> Rows:
        with self._lock:
            keys, counts, ages = self._store[f"{self.name}-{number}-keys"]
            values, *slots = self._store[f"{self.name}-{number}-values"]
        return Rows(keys, values, dict(zip(self._slots, slots, strict=False)), counts, ages)


def _load(
    table: KvTable, store: Any, header: dict[str, Any], fill: Callable[[KvTable, _SavedSection], None]
) -> None:
    with table.loading(header["clock"], header["slots"]):
        for section in SECTIONS:
            fill(table, _SavedSection(store, section, header))
            if table.mask_zero:
                table.unload(np.zeros(1, np.int64), section)


def _fill_in_bulk(table: KvTable, saved: _SavedSection) -> None:
    starts = [0, *itertools.accumulate(saved.sizes)]
    bulk = table.bulk(saved.name, starts[-1])
    numbers = range(len(saved.sizes))
    parallel.each(
        lambda i: bulk.copy_in(starts[i], saved.read(i)), numbers, parallel.cost(starts[-1], table.dim)
    )


def _fill_by_key(table: KvTable, saved: _SavedSection) -> None:
    for number in range(len(saved.sizes)):
        table.load(saved.read(number), saved.name)
