"""The model, the data and the clocks that the feature benchmarks share."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv
from benchmarks.fit.cases import zipf_ids
from benchmarks.fit.contender import time_fit

LARGE, SMALL = (4096, 26), (64, 26)


class Result(NamedTuple):
    what: str
    ours: float
    beside: str
    theirs: float
    unit: str = "ms"


def milliseconds(action: Callable[[], object], repeats: int = 5) -> float:
    """The median time, after one call to warm up if there are several."""
    times = []
    for _ in range(repeats + (repeats > 1)):
        began = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[-repeats:])


def model_with(layer: keras.Layer, optimizer: Any = "adam", ids: Any = None) -> keras.Model:
    ids = keras.Input((26,), dtype="int64") if ids is None else ids
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Flatten()(layer(ids)))
    model = keras.Model(ids, keras.layers.Dense(1)(hidden))
    model.compile(optimizer, "mse")
    return model


def stream(shape: tuple[int, int] = LARGE) -> np.ndarray:
    """Batches of ids for three epochs: one to warm up, and two to time."""
    return zipf_ids((24 if shape == LARGE else 150, *shape))


def batches_of(ids: Any) -> tf.data.Dataset:
    labels = np.random.default_rng(0).random((ids.shape[0], ids[0].shape[0], 1), np.float32)
    return tf.data.Dataset.from_tensor_slices((ids, labels))


def step(model: keras.Model, ids: Any, phase: str = "known") -> float:
    """Milliseconds per step of `fit`, on `"new"` or `"known"` ids."""
    return statistics.median(time_fit(model, batches_of(ids), ids.shape[0] // 3)[phase])


def numbered(numbers: np.ndarray) -> np.ndarray:
    """A distinct key from anywhere in the int64 range for each number."""
    return (numbers.astype(np.uint64) * np.uint64(0xD6E8FEB86659FD93)).view(np.int64)


def trained(size: int, **options: Any) -> tuple[keras.Model, kv.KvTable]:
    """A model whose table has the keys `numbered(range(size))`, with dim 16 and Adam's slots."""
    model = model_with(layer := kv.KvEmbedding(16, **options))
    model.train_on_batch(numbered(np.arange(26))[None], np.ones((1, 1)))
    rows = np.random.default_rng(0).standard_normal((100_000, 16), np.float32) / 20
    for start in range(0, size, len(rows)):
        layer.table.upsert(numbered(np.arange(start, start + len(rows))), rows)
    return model, layer.table


def known_ids(size: int, shape: tuple[int, ...]) -> np.ndarray:
    """Zipf(1.1) over the keys of `trained(size)`, with the frequent ones spread over its rows."""
    return numbered(np.random.default_rng(0).zipf(1.1, shape) % size * 7919 % size)
