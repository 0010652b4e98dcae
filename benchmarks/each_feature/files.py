"""The ways in and out of a model, other than the checkpoints that `benchmarks.checkpoints` times."""

import gc
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import fsspec
import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv
from benchmarks.each_feature.measuring import (
    LARGE,
    Result,
    batches_of,
    known_ids,
    milliseconds,
    model_with,
    numbered,
    trained,
)

SIZE = 2 * 10**6


def _stock(size: int) -> keras.Model:
    model = model_with(keras.layers.Embedding(size, 16))
    model.optimizer.build(model.trainable_weights)
    return model


def background() -> Iterator[Result]:
    """Epochs of two steps, told apart by whether the first save has begun, and whether it has ended."""
    model, began, times = trained(3 * SIZE)[0], [], {"before": [], "during": []}
    with tempfile.TemporaryDirectory() as folder:

        def note(epoch: int, logs: dict) -> None:
            times["before" if epoch < 30 else "during"].append(500 * (time.perf_counter() - began[-1]))
            model.stop_training = any(Path(folder).glob("*/manifest.json"))  # `list_checkpoints` would wait

        timer = keras.callbacks.LambdaCallback(lambda *_: began.append(time.perf_counter()), note)
        callbacks = [timer, kv.KvCheckpoint(folder, save_freq=60)]
        batches = batches_of(known_ids(3 * SIZE, (24, *LARGE))).repeat()
        model.fit(batches, epochs=59, steps_per_epoch=2, callbacks=callbacks, shuffle=False, verbose=0)
    during, before = statistics.mean(times["during"]), statistics.mean(times["before"][12:-1])
    yield Result("step during a background save of 6 M keys", during, "no save", before)


def _best_in_turns(actions: Sequence[Callable[[], object]], turns: int) -> list[float]:
    """Whoever is first to touch fresh memory pays for it, so each takes turns and keeps its best."""
    times = []
    for _ in range(turns):
        for action in actions:
            gc.collect()  # the model that the last one loaded
            times.append(milliseconds(action, 1))
    return [min(times[i :: len(actions)]) for i in range(len(actions))]


def _keras_routes(model: keras.Model, stem: Path) -> dict[str, Callable[[], object]]:
    archive, weights = stem.with_suffix(".keras"), stem.with_suffix(".weights.h5")
    return {
        "`model.save`": partial(model.save, archive),
        "`load_model`": partial(keras.saving.load_model, archive),
        "`save_weights`": partial(model.save_weights, weights),
        "`load_weights`": partial(model.load_weights, weights),
        "`get_weights`": model.get_weights,
        "`set_weights`": partial(model.set_weights, model.get_weights()),
    }


def keras_files() -> Iterator[Result]:
    """Both sides carry Adam's slots in their files. Only ours has keys, counts and ages too."""
    with tempfile.TemporaryDirectory() as folder:
        ours = _keras_routes(trained(SIZE)[0], Path(folder, "ours"))
        stock = _keras_routes(_stock(SIZE), Path(folder, "stock"))
        for name in ours:
            mine, theirs = _best_in_turns([ours[name], stock[name]], 3)
            yield Result(f"{name}, 2 M keys", mine, "`Embedding`", theirs)
        mine, theirs = (Path(folder, f"{name}.keras").stat().st_size / 1e6 for name in ("ours", "stock"))
        yield Result("that `.keras` file", mine, "`Embedding`", theirs, "MB")


def _latency(served: object, requests: np.ndarray) -> float:
    return statistics.median(milliseconds(partial(served.serve, tf.constant(ids)), 1) for ids in requests)


def export() -> Iterator[Result]:
    """The peer is what stock Keras needs for the same job: a vocabulary in front of a matrix.

    It gives all unseen ids one row, where we compute a row for each.
    """
    size, peer = 10**7, "`IntegerLookup` + `Embedding`"
    vocabulary = keras.layers.IntegerLookup(vocabulary=numbered(np.arange(1, size)), oov_token=0)
    stock, model = (
        model_with(keras.Sequential([vocabulary, keras.layers.Embedding(size, 16)])),
        trained(size)[0],
    )
    with tempfile.TemporaryDirectory() as folder:
        paths, served = [f"{folder}/ours", f"{folder}/stock"], []
        exports = partial(kv.export, model, paths[0]), partial(stock.export, paths[1], verbose=False)
        ours, theirs = _best_in_turns(exports, 2)
        yield Result("export, 10 M keys", ours, peer, theirs)
        ours, theirs = (
            milliseconds(lambda p=path: served.append(tf.saved_model.load(p)), 1) for path in paths
        )
        yield Result("loading that export", ours, peer, theirs)
    for batch in (1, 64, 4096):
        known = known_ids(size, (300 if batch < 4096 else 30, batch, 26))
        for name, requests in {"known": known, "unseen": known + 1}.items():
            ours, theirs = (_latency(each, requests) for each in served)
            yield Result(f"serving {batch} x 26 {name} ids", ours, peer, theirs)


def s3() -> Iterator[Result]:
    model = trained(SIZE)[0]
    url = f"{os.environ['KV_BENCHMARK_S3_URL'].rstrip('/')}/{uuid.uuid4().hex}"
    store = fsspec.filesystem("s3", use_listings_cache=False)
    try:
        save = min(milliseconds(partial(kv.save, model, f"{url}/checkpoints"), 1) for _ in range(2))
        restore = milliseconds(partial(kv.restore, model, f"{url}/checkpoints"), 2)
        content = np.random.default_rng(0).bytes(kv.open_checkpoint(f"{url}/checkpoints").nbytes)
        put = min(milliseconds(partial(store.pipe_file, f"{url}/plain", content), 1) for _ in range(2))
        yield Result("`save` to S3, 2 M keys", save, "one object of that size", put)
        get = milliseconds(partial(store.cat_file, f"{url}/plain"), 2)
        yield Result("`restore` from S3, 2 M keys", restore, "one object of that size", get)
    finally:
        for path in store.find(url):
            store.rm_file(path)
