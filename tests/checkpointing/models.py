"""Small models and data, and the comparison of whole states."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.rows import Rows

BATCH, BATCHES = 8, 6

_random = np.random.default_rng(0)
X = _random.integers(-30, 30, BATCH * BATCHES) * 2**40
Y = _random.normal(size=len(X)).astype("float32")


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)


def make_model(optimizer="adam", *, name="ids", dim=4, dropout=0.0, table=None, **compile_args):
    """Initial values are random, so two models are equal only if one was restored from the other."""
    ids = keras.Input((), dtype="int64")
    rows = kv.KvEmbedding(dim, name=name, **table or {})(ids)
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dropout(dropout)(rows)))
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_args)
    return model


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.ids, self.other = kv.KvEmbedding(4), kv.KvEmbedding(4, optimizer="adagrad")
        self.norm, self.dropout = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        self.out = keras.layers.Dense(1)

    def call(self, ids, training=False):
        rows = self.norm(self.ids(ids) + self.other(ids // 2**42), training=training)
        return self.out(self.dropout(rows, training=training))


def fit(model, *callbacks, data=None, **args):
    arrays = {"x": X, "y": Y, "batch_size": BATCH} if data is None else {"x": data}
    return model.fit(**arrays, callbacks=list(callbacks), **{"verbose": 0, "shuffle": False} | args)


def table_of(model, name="ids"):
    return model.get_layer(name).table


def sorted_rows(chunks):
    rows = Rows.concatenate(list(chunks) or [Rows.empty(0, 0)])
    rows = rows[np.argsort(rows.keys)]
    return {"keys": rows.keys, "values": rows.values, "counts": rows.counts, "ages": rows.ages, **rows.slots}


def state_of(model):
    layers = [layer for layer in model.layers if isinstance(layer, kv.KvEmbedding)]
    optimizers = [each.optimizer for each in (model, *layers) if getattr(each, "optimizer", None)]
    variables = [*model.variables, *(variable for each in optimizers for variable in each.variables)]
    return {
        "tables": [sorted_rows(layer.table.items()) | {"clock": layer.table.clock} for layer in layers],
        "dense": [variable.numpy() for variable in variables if not isinstance(variable, kv.KvVariable)],
    }


def assert_same(model, other):
    np.testing.assert_equal(state_of(model), other if isinstance(other, dict) else state_of(other))


def steps_in(directory):
    return [checkpoint.step for checkpoint in kv.list_checkpoints(directory)]


def damage(checkpoint, pattern="table-*.bin"):
    file = max(Path(checkpoint.path).glob(pattern))
    file.write_bytes(file.read_bytes()[:-5])
    return file


class Crash(Exception):
    pass


class Steps(keras.callbacks.Callback):
    """Counts the executions of one `fit`, and calls `action(model)` after the one numbered `at`."""

    def __init__(self, at=None, action=None):
        super().__init__()
        self.at, self.action, self.count = at, action, 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += 1
        if self.count == self.at:
            self.action(self.model)


class Scores(keras.callbacks.Callback):
    def __init__(self, *scores, name="val_loss"):
        super().__init__()
        self.scores, self.name = scores, name

    def on_epoch_end(self, epoch, logs=None):
        logs[self.name] = self.scores[epoch]


def crash(model):
    raise Crash


def stop(model):
    model.stop_training = True
