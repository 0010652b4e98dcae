"""Large tables, and the methods of `KvTable`."""

import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil
import tensorflow as tf

import keras_kv_ckpt as kv
from benchmarks.each_feature.measuring import (
    LARGE,
    Result,
    known_ids,
    milliseconds,
    model_with,
    numbered,
    step,
    trained,
)


def scale() -> Iterator[Result]:
    subjects = [(trained(size)[0], known_ids(size, (24, *LARGE))) for size in (10**6, 10**7)]
    small, large = np.median([[step(*subject) for subject in subjects] for _ in range(5)], axis=0)  # in turns
    yield Result("step, 10 M keys", large, "1 M keys", small)


def growth() -> Iterator[Result]:
    """A quarter of each batch is new, until the table has 10 M keys."""
    size, new = 10**7, LARGE[0] * LARGE[1] // 4
    model = model_with(layer := kv.KvEmbedding(16))
    ids, labels, times = known_ids(new, LARGE), np.ones((LARGE[0], 1), np.float32), []
    for _ in range(3):
        model.train_on_batch(ids, labels)
    before = psutil.Process().memory_info().rss
    for start in range(new, size, new):
        ids.reshape(-1)[::4] = numbered(np.arange(start, start + new))
        times.append(milliseconds(partial(model.train_on_batch, ids, labels), 1))
    per_key = (psutil.Process().memory_info().rss - before) / len(layer.table)
    yield Result(
        "slowest step while growing to 10 M keys", max(times), "median step", statistics.median(times)
    )
    yield Result("resident memory per key, dim 16, Adam", per_key, "key, row and slots", 8 + 3 * 64, "bytes")


def methods() -> Iterator[Result]:
    size = 2 * 10**6
    table, matrix = trained(size, min_norm=1e-9)[1], np.ones((size, 16), np.float32)
    for count in (100, 10**6):
        numbers = np.random.default_rng(0).choice(size, count, replace=False)
        keys, rows, repeats = numbered(numbers), matrix[:count].copy(), 3 if count > 100 else 200
        take = milliseconds(partial(matrix.take, numbers, axis=0), repeats)
        for name in ("lookup", "contains", "counts"):
            ours = milliseconds(partial(getattr(table, name), keys), repeats)
            yield Result(f"`{name}`, {count:,} keys", ours, "`matrix.take`", take)
        put = milliseconds(partial(matrix.__setitem__, numbers, rows), repeats)
        ours = milliseconds(partial(table.upsert, keys, rows), repeats)
        yield Result(f"`upsert`, {count:,} keys", ours, "`matrix[i] = rows`", put)

    words = [f"user-{number}" for number in range(10**6)]
    hashing = milliseconds(lambda: tf.strings.to_hash_bucket_fast(words, size), 3)
    yield Result(
        "`contains`, 1 M strings",
        milliseconds(lambda: table.contains(words), 3),
        "TensorFlow's hashing",
        hashing,
    )
    copy, copy_keys = milliseconds(matrix.copy), milliseconds(np.arange(size).copy)
    for name, action, beside, limit in [
        ("keys", table.keys, "copying the keys", copy_keys),
        ("items", lambda: sum(map(len, table.items())), "copying the rows 3 times", 3 * copy),
        ("evict", table.evict, "copying the rows", copy),
    ]:
        yield Result(f"`{name}`, 2 M keys", milliseconds(action), beside, limit)
    table.remove(keys[:1])  # loads the kernel
    yield Result("`remove`, 1 M keys", milliseconds(lambda: table.remove(keys), 1), "`matrix[i] = rows`", put)
