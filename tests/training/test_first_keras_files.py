"""`keras-files-1/`, which the first release wrote through Keras's own saving, loads whole for good."""

from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.rows import Rows
from tests.training.reference import KEYS, state_of

FOLDER = Path(__file__).parent / "keras-files-1"


def compiled():
    ids = keras.Input((), dtype="int64", name="ids")
    layer = kv.KvEmbedding(3, min_count=9, name="table")
    model = keras.Model(ids, keras.layers.Dense(1, name="dense")(layer(ids)))
    model.compile(keras.optimizers.Adam(0.05, gradient_accumulation_steps=2), "mse")
    model.optimizer.build(model.trainable_weights)
    return model


def sample_rows(keys, dim=3, slots=()):
    keys = np.array(keys, np.int64)
    values = np.add.outer(keys % 1000, np.arange(dim) / 4).astype(np.float32)
    slots = {name: values * factor for factor, name in enumerate(slots, 2)}
    return Rows(keys, values, slots, keys % 5 + 1, keys % 3)


def sample_model():
    model, slots = compiled(), {"momentum": 0.0, "velocity": 0.0}
    layer = model.get_layer("table")
    layer.pool.assign(np.arange(4096 * 3).reshape(-1, 3))
    with layer.table.loading(clock=10, slots=slots):
        layer.table.load(sample_rows([*KEYS, *range(1, 20)], slots=slots))
        layer.table.load(sample_rows([500, 501], dim=0), "waiting")
        layer.table.load(sample_rows([-1, 7, 500]), "pending")
    layer.table.upsert(["é"], [[1, 2, 3]])
    layer.table.remove([3, 4])
    model.get_layer("dense").kernel.assign([[0.5], [-0.25], [0.125]])
    model.optimizer.variables[0].assign(21)  # batches so far
    return model


def write_sample(folder):
    """How `keras-files-1/` was made. Never write it again: a new format gets a folder of its own."""
    with mock.patch("keras_kv_ckpt.table.rows.CHUNK_BYTES", 600):  # several chunks in a small file
        sample_model().save(folder / "model.keras")
        sample_model().save_weights(folder / "model.weights.h5")


def with_weights(path):
    model = compiled()
    model.load_weights(path)
    return model


@pytest.mark.parametrize(
    ("load", "name"),
    [
        (keras.models.load_model, "model.keras"),
        (with_weights, "model.keras"),
        (with_weights, "model.weights.h5"),
    ],
)
def test_the_first_files_still_load(load, name):
    models = load(FOLDER / name), sample_model()
    loaded, expected = (model.get_layer("table").table for model in models)
    assert (len(loaded), loaded.clock, loaded.min_count) == (24, 10, 9)
    assert loaded.lookup(["é", "unseen"]).tolist() == [[1, 2, 3], [11319, 1891, 1523]]
    assert state_of(loaded) == state_of(expected)
    for model in models:
        model.train_on_batch(KEYS, np.ones(6))
    assert state_of(loaded) == state_of(expected)
