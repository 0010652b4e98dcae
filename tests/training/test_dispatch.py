"""Calling a step's graph directly gives what Keras's own way gives."""

import collections
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv

Pair = collections.namedtuple("Pair", "user item")
STRUCTURES = {
    "tuple": lambda user, item: (user, item),
    "dict": lambda user, item: {"user": user, "item": item},
    "ordered": lambda user, item: collections.OrderedDict(user=user, item=item),
    "named": Pair,
    "with none": lambda user, item: {"user": user, "item": item, "extra": None},
}


class Model(keras.Model):
    """Treats its two inputs differently, although they have one shape and type."""

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.users, self.items = kv.KvEmbedding(3), kv.KvEmbedding(3, combiner="mean")
        self.python_calls = 0

    def call(self, inputs):
        self.python_calls += 1
        user, item = (inputs["user"], inputs["item"]) if isinstance(inputs, dict) else inputs
        return keras.ops.sum(self.users(user)[:, 0] + 2 * self.items(item), axis=1)


def batches(structure=STRUCTURES["dict"], size=4, ragged=False):
    users, items = np.random.default_rng(0).integers(0, 30, (2, 102, 1))
    items = tf.RaggedTensor.from_tensor(items + 100) if ragged else items + 100
    labels = np.linspace(0, 1, 102, dtype=np.float32)
    return tf.data.Dataset.from_tensor_slices((structure(users, items), labels)).batch(size)


def compiled():
    model = Model()
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def assert_same_as_batch_by_batch(datasets):
    model, reference = compiled(), compiled()
    for data in datasets:
        model.fit(data, epochs=2, shuffle=False, verbose=0)
        for x, y in data.repeat(2):
            reference.train_on_batch(x, y)
        expected = np.concatenate([reference.predict_on_batch(x) for x, _ in data])
        np.testing.assert_allclose(model.predict(data, verbose=0), expected, atol=1e-6)
        labels = np.concatenate([y for _, y in data])
        assert model.evaluate(data, verbose=0) == pytest.approx(np.mean((expected - labels) ** 2), rel=1e-4)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_each_input_reaches_its_own_place(structure):
    assert_same_as_batch_by_batch([batches(STRUCTURES[structure])])


def test_ragged_batches():
    assert_same_as_batch_by_batch([batches(ragged=True)])


def test_other_sizes_and_structures_on_one_model():
    assert_same_as_batch_by_batch([batches(), batches(size=6), batches(STRUCTURES["tuple"], size=6)])


def test_keras_looks_for_the_graph_only_while_shapes_are_new(monkeypatch):
    model, data, searches = compiled(), batches(), []
    methods = functools.partial(model.fit, shuffle=False), model.evaluate, model.predict
    for method in methods:
        method(data, verbose=0)
    kind = type(tf.function(lambda: None))
    stock = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *args: searches.append(1) or stock(*args))
    for method in methods:
        method(data, verbose=0)
    assert len(searches) == 3  # the short last batch of each


def test_running_functions_eagerly_still_works():
    model, data = compiled(), batches()
    model.fit(data, shuffle=False, verbose=0)
    before = model.python_calls
    tf.config.run_functions_eagerly(True)
    try:
        model.fit(data, shuffle=False, verbose=0)
    finally:
        tf.config.run_functions_eagerly(False)
    assert model.python_calls == before + len(data)


def test_steps_per_execution_may_change_without_compiling_again():
    model, data = compiled(), batches()
    model.fit(data, shuffle=False, verbose=0)
    model.steps_per_execution = 4
    model.fit(data, shuffle=False, verbose=0)
    assert model.optimizer.iterations == 2 * len(data)
