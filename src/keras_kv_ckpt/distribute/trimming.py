"""Keeping to `max_rows` over all workers, by dropping the rows that one process would."""

from collections.abc import Sequence

import numpy as np

from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.table.table import KvTable

_TOPIC = 1


def trim(workers: Workers, tables: Sequence[KvTable]) -> None:
    """Takes one exchange to count, and then mostly one more, in which each worker offers its oldest."""
    bounded = [(table, section, *bound) for table in tables for section, bound in table.bounds().items()]
    if not bounded:
        return
    totals = np.sum(workers.gather([size for _, _, size, _ in bounded]), axis=0)
    excess = np.maximum(totals - [limit for _, _, _, limit in bounded], 0)
    while excess.any():
        sizes = np.minimum(excess, 3 * excess // (2 * workers.count) + 64)
        offers = np.full((sizes.sum(), 2), np.iinfo(np.int64).max)  # a worker with too few pads its offer
        parts = [slice(stop - size, stop) for stop, size in zip(np.cumsum(sizes), sizes, strict=True)]
        for (table, section, _, _), part, size in zip(bounded, parts, sizes.tolist(), strict=True):
            oldest = table.oldest(section, size)
            offers[part][: len(oldest)] = oldest
        inbox = workers.exchange(_TOPIC, [[offers.reshape(-1).view(np.int32)]] * workers.count)
        everyones = np.stack(inbox).view(np.int64).reshape(workers.count, -1, 2)
        for i in np.flatnonzero(excess):
            clocks, ties = everyones[:, parts[i]].reshape(-1, 2).T
            owners, positions = np.divmod(np.lexsort((ties, clocks)), sizes[i])
            # Once an offer has run out, its worker may have older rows than the others' next.
            chosen = owners[: min(excess[i], np.argmax(positions == sizes[i] - 1) + 1)]
            bounded[i][0].drop_oldest(bounded[i][1], int((chosen == workers.index).sum()))
            excess[i] -= len(chosen)
