"""Times one contender on one case, and prints milliseconds per step as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow import keras  # Keras 3, or in TFRA's environment Keras 2

from benchmarks.fit.cases import CASES, OPTIMIZERS, Case

_KNOWN_SECONDS = 0.7  # fast contenders repeat more often, to be measured for this long


class NoTable(keras.layers.Layer):
    """One trainable row for all ids: what is left of a step when the table costs nothing."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        import keras_kv_ckpt as kv

        self.row = self.add_weight(name="row", shape=(dim,))
        self.unused = kv.KvEmbedding(dim, trainable=False)  # so that `fit` calls its graph as directly

    def call(self, ids):
        return tf.broadcast_to(self.row, [tf.shape(ids)[0], ids.shape[1], self.row.shape[0]])


def embed(contender: str, inputs: list, ids: np.ndarray, dim: int, prefix: str) -> list:
    """The rows of each input. The peers are told how many keys will come, and `IntegerLookup` which."""
    if contender == "floor":
        return list(map(NoTable(dim), inputs))
    if contender == "ours":
        import keras_kv_ckpt as kv

        return [kv.KvEmbedding(dim)(column) for column in inputs]
    rows = []
    for position, column in enumerate(inputs):
        keys = np.unique(ids[position])
        if contender == "hashing":
            rows.append(keras.layers.Embedding(len(keys), dim)(keras.layers.Hashing(len(keys))(column)))
        elif contender == "lookup":
            indices = keras.layers.IntegerLookup(vocabulary=keys)(column)
            rows.append(keras.layers.Embedding(len(keys) + 1, dim)(indices))
        else:
            rows.append(tfra_layer(contender, dim, len(keys), f"{prefix}_{position}")(column))
    return rows


def tfra_layer(contender: str, dim: int, keys: int, name: str):
    """`with_unique` stays on: without it, a repeated id keeps only one of its gradients."""
    from tensorflow_recommenders_addons import dynamic_embedding

    return dynamic_embedding.keras.layers.Embedding(
        dim,
        name=name,
        initializer=keras.initializers.RandomUniform(),
        init_capacity=0 if contender == "tfra-growing" else 2 * keys,
        bp_v2=contender == "tfra-bp-v2",
        devices=["CPU:0"] * (2 if contender == "tfra-two-shards" else 1),
    )


def optimizer_for(contender: str, name: str):
    if not contender.startswith("tfra"):
        return getattr(keras.optimizers, OPTIMIZERS[name])()
    from tensorflow_recommenders_addons import dynamic_embedding

    family = keras.optimizers if contender == "tfra-new-optimizer" else keras.optimizers.legacy
    return dynamic_embedding.DynamicEmbeddingOptimizer(getattr(family, OPTIMIZERS[name])())


def build(contender: str, case: Case, optimizer: str, ids: np.ndarray):
    inputs = [keras.Input((case.ids_per_example,), dtype="int64") for _ in range(case.tables)]
    rows = [keras.layers.Flatten()(x) for x in embed(contender, inputs, ids, case.dim, optimizer)]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.concatenate(rows) if case.tables > 1 else rows[0])
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile(optimizer_for(contender, optimizer), "mse", jit_compile=False)
    return model


class EpochTimer(keras.callbacks.Callback):
    """Times epochs, and stops once the data, of `new_epochs` epochs, has been repeated for long enough."""

    def __init__(self, new_epochs: int) -> None:
        super().__init__()
        self.new_epochs, self.seconds = new_epochs, []

    def on_epoch_begin(self, epoch, logs=None):
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(time.perf_counter() - self.began)
        if not np.isfinite(logs["loss"]):
            raise ArithmeticError("The loss is not finite, so these timings mean nothing")
        if epoch == 0 and os.environ.get("KV_BENCHMARK_RECYCLE"):
            np.ones(1 << 30, np.uint8)  # freed at once, and the next to be handed out
        known = self.seconds[self.new_epochs :]
        self.model.stop_training = len(known) >= self.new_epochs - 1 and sum(known) > _KNOWN_SECONDS


def time_fit(model, batches: tf.data.Dataset, steps: int) -> dict[str, list[float]]:
    timer = EpochTimer(len(batches) // steps)
    model.fit(
        batches.repeat(), epochs=10**6, steps_per_epoch=steps, callbacks=[timer], shuffle=False, verbose=0
    )
    per_step = [1000 * seconds / steps for seconds in timer.seconds]
    return {"new": per_step[1 : timer.new_epochs], "known": per_step[timer.new_epochs :]}  # the first traces


class BatchTimer(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.ends = []

    def on_test_batch_end(self, batch, logs=None):
        self.ends.append(time.perf_counter())

    on_predict_batch_end = on_test_batch_end


def time_pass(method: Callable, batches: tf.data.Dataset, repeats: int) -> list[float]:
    """From the first batch's end to the last's. Closing a dataset waits for a timer, which would blur it."""
    timers = [BatchTimer() for _ in range(repeats)]
    for timer in timers:
        method(batches, callbacks=[timer], verbose=0)
    return [1000 * (timer.ends[-1] - timer.ends[0]) / (len(timer.ends) - 1) for timer in timers]


def main(contender: str, case_name: str, data_file: str, *optimizers: str) -> None:
    case = CASES[case_name]
    with np.load(data_file) as data:
        ids, labels = data["ids"], data["labels"]
    batches = tf.data.Dataset.from_tensor_slices((tuple(ids), labels))
    results, models = {}, []  # models stay alive, so that none grows into memory that another has touched
    for optimizer in optimizers:
        models.append(build(contender, case, optimizer, ids))
        for phase, times in time_fit(models[-1], batches, case.steps).items():
            results[f"{optimizer} {phase}"] = times
    repeats = len(batches) // case.steps - 1
    results["evaluate"] = time_pass(models[0].evaluate, batches, repeats)
    results["predict"] = time_pass(models[0].predict, batches, repeats)
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
