"""Lookups and gradients that travel to the owners of their keys. All tables share each exchange."""

import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_kv_ckpt.distribute.workers import Words, Workers
from keras_kv_ckpt.table.aligned import aligned_empty
from keras_kv_ckpt.table.gradient import Distinct, Gradient
from keras_kv_ckpt.table.kernels.duplicates import order_by_owner
from keras_kv_ckpt.table.rows import Floats, Ints, Keys
from keras_kv_ckpt.table.table import KvTable


class _Parcel(NamedTuple):
    """`items[bounds[i]:bounds[i + 1]]` are for, or from, worker `i`."""

    items: NDArray[Any]
    bounds: list[int]


def fetch_from_owners(workers: Workers, tables: Sequence[KvTable], ids: Sequence[Keys]) -> list[Floats]:
    """The rows of `ids[i]` in `tables[i]`. Each distinct key travels once."""
    questions, positions = [], []
    for keys in ids:
        distinct = Distinct.of(keys.reshape(-1))
        order, places, bounds = _route(distinct.keys, workers.count)
        questions.append(_Parcel(distinct.keys[order], bounds))
        positions.append(places[distinct.places])
    asked = _deliver(workers, "keys", questions)
    answers = [
        _Parcel(table.gather(keys), bounds) for table, (keys, bounds) in zip(tables, asked, strict=True)
    ]
    results = []
    for (rows, _), keys, position in zip(_deliver(workers, "rows", answers), ids, positions, strict=True):
        out = aligned_empty((len(position), rows.shape[1]))
        results.append(rows.take(position, 0, out, "clip").reshape(*keys.shape, rows.shape[1]))
    return results


def send_to_owners(workers: Workers, gradients: Sequence[Gradient]) -> list[Gradient]:
    """The gradients of this worker's keys, summed over all workers."""
    parcels = []
    for gradient in gradients:
        order, _, bounds = _route(gradient.keys, workers.count)
        routed = gradient.select(order)
        parcels += [
            _Parcel(part, bounds) for part in (routed.keys, routed.sums(), routed.counts.astype(np.int32))
        ]
    received = [parcel.items for parcel in _deliver(workers, "gradients", parcels)]
    merged = []
    for keys, sums, counts in zip(received[::3], received[1::3], received[2::3], strict=True):
        distinct = Distinct.of(keys)
        totals = np.bincount(distinct.places, counts).astype(np.int64)
        merged.append(Gradient.of(distinct, sums)._replace(counts=totals))
    return merged


def _route(keys: Keys, count: int) -> tuple[Ints, Ints, list[int]]:
    """The order that groups `keys` by owner, its inverse, and where each owner's group begins."""
    order, places, bounds = (
        np.empty(len(keys), np.int64),
        np.empty(len(keys), np.int64),
        np.zeros(count + 2, np.int64),
    )
    order_by_owner(keys, order, places, bounds)
    return order, places, bounds[:-1].tolist()


def _deliver(workers: Workers, purpose: str, parcels: Sequence[_Parcel]) -> list[_Parcel]:
    widths = [math.prod(items.shape[1:]) * items.itemsize // 4 for items, _ in parcels]
    words = [items.reshape(-1).view(np.int32) for items, _ in parcels]
    sizes = np.diff([bounds for _, bounds in parcels]).T.astype(np.int32)
    messages = [
        [
            sizes[worker],
            *(
                flat[bounds[worker] * width : bounds[worker + 1] * width]
                for flat, (_, bounds), width in zip(words, parcels, widths, strict=True)
            ),
        ]
        for worker in range(workers.count)
    ]
    inbox = workers.exchange(zlib.crc32(f"{purpose}{widths}".encode()) >> 1, messages)

    sizes = np.stack([message[: len(parcels)] for message in inbox])
    pieces = [
        _split(message[len(parcels) :], lengths)
        for message, lengths in zip(inbox, (sizes * widths).tolist(), strict=True)
    ]
    ends = np.cumsum(sizes, axis=0).T.tolist()
    return [
        _Parcel(np.concatenate(parts).view(items.dtype).reshape(-1, *items.shape[1:]), [0, *end])
        for (items, _), parts, end in zip(parcels, zip(*pieces, strict=True), ends, strict=True)
    ]


def _split(words: Words, lengths: list[int]) -> list[Words]:
    return [
        words[end - length : end] for end, length in zip(itertools.accumulate(lengths), lengths, strict=True)
    ]
