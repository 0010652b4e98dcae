import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.processes import run_python
from tests.training.reference import KEYS, fit, model_around, twins


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_dim": 0}, "`output_dim` must be an integer from 1"),
        ({"output_dim": 2.5}, "`output_dim`"),
        ({"input_dim": 10}, "no `input_dim`"),
        ({"combiner": "max"}, "sqrtn"),
        ({"mask_zero": "yes"}, "True or False"),
        ({"min_count": 0}, "at least 1"),
        ({"ttl_steps": -1}, "`ttl_steps`"),
        ({"min_norm": float("nan")}, "positive number"),
        ({"max_rows": 0}, "`max_rows`"),
        ({"optimizer": "lamb"}, "Adagrad"),
        ({"dtype": "float64"}, "float32"),
        ({"embeddings_initializer": keras.initializers.Constant(np.ones((9, 4)))}, "upsert"),
    ],
)
def test_a_wrong_argument_fails_at_construction(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kv.KvEmbedding(**{"output_dim": 4} | arguments)


def test_the_arguments_of_embedding_say_that_there_is_no_input_dim():
    with pytest.raises(TypeError, match="no `input_dim`"):
        kv.KvEmbedding(10000, 16)


def test_another_backend_raises(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        kv.KvEmbedding(4)


def test_a_frozen_table_neither_trains_nor_ages_until_it_thaws():
    layer, _ = twins(trainable=False)
    model = model_around(layer)
    model.compile("adam", "mse")
    fit(model)
    assert (len(layer.table), layer.table.clock) == (0, 0)
    layer.trainable = True
    model.compile("adam", "mse")
    fit(model)
    assert (len(layer.table), layer.table.clock) == (6, 6)


def test_xla_stays_off():
    model = model_around(twins()[0])
    with pytest.warns(UserWarning, match="jit_compile"):
        model.compile("adam", "mse", jit_compile=True)
    assert not model.jit_compile


@pytest.mark.parametrize("symbolically", [False, True])
def test_a_layer_made_in_build_trains(symbolically):
    class Late(keras.Model):
        def build(self, shape):
            self.rows = kv.KvEmbedding(2, optimizer="adagrad")

        def call(self, ids):
            return self.rows(ids)

    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.late = Late()

        def call(self, ids):
            return self.late(ids)

    model = Outer()
    model.compile("sgd", "mse")
    if symbolically:
        model(keras.Input((), dtype="int64"))
    model.fit(KEYS, np.ones((6, 2)), batch_size=4, verbose=0)
    layer = model.late.rows
    assert sorted(layer.table.keys()) == sorted(KEYS)
    assert (layer.table.pool == layer.pool.numpy()).all()


CONTROL_FLOW = {
    "cond": lambda layer, ids: tf.cond(ids[0] > 0, lambda: layer(ids), lambda: tf.zeros((2, 2))),
    "both-branches": lambda layer, ids: tf.cond(ids[0] > 0, lambda: layer(ids), lambda: 2 * layer(ids)),
    "cond-and-plain": lambda layer, ids: (
        layer(ids) / 2 + tf.cond(ids[0] > 0, lambda: layer(ids) / 2, lambda: tf.zeros((2, 2)))
    ),
    "while": lambda layer, ids: tf.map_fn(layer, ids, fn_output_signature=tf.float32),
    "nested": lambda layer, ids: tf.function(layer)(ids),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_trains_right_or_raises(name):
    layer, optimizer = kv.KvEmbedding(2, embeddings_initializer="zeros"), keras.optimizers.SGD(1.0)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(CONTROL_FLOW[name](layer, ids))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    if name == "nested":
        step(tf.constant([2**40, 7]))
        assert layer.table.lookup([2**40, 7]).tolist() == [[-1, -1], [-1, -1]]
        assert len(layer.table) == 2
    else:
        with pytest.raises(ValueError, match=r"outside `tf\.cond`"):
            step(tf.constant([2**40, 7]))
        assert len(layer.table) == 0


def test_a_dense_gradient_is_never_applied():
    layer = kv.KvEmbedding(2)
    with pytest.raises(ValueError, match="lost its keys"):
        keras.optimizers.SGD().apply([tf.ones((1, 2))], layer.trainable_weights)


def test_lookups_and_updates_keep_their_order_across_nested_graphs():
    layer, optimizer = kv.KvEmbedding(64, embeddings_initializer="zeros"), keras.optimizers.SGD(1.0)
    optimizer.build(layer.trainable_weights)
    ids = tf.range(2000, dtype=tf.int64)
    look = tf.function(lambda: tf.reduce_mean(layer(ids)))
    update = tf.function(lambda: optimizer.apply([tf.IndexedSlices(-tf.ones((2000, 64)), ids)]))

    @tf.function
    def interleave(always):
        seen = []
        for _ in range(4):
            seen.append(look())
            tf.cond(always, update, lambda: None)
            seen.append(tf.reduce_mean(layer(ids)))
            update()
        return tf.stack(seen)

    assert np.concatenate([interleave(tf.constant(True)) for _ in range(20)]).tolist() == list(range(160))


def test_a_failed_step_shows_its_own_error_and_spoils_the_table(monkeypatch):
    layer, _ = twins()
    model = model_around(layer)
    model.compile("adam", "mse")

    def fail(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr(layer.table, "apply", fail)
    with pytest.raises(MemoryError, match=r"^no room$"):
        fit(model)
    with pytest.raises(kv.CheckpointError, match="failed half-way"):
        layer.table.snapshot()


@pytest.mark.parametrize("options", [{}, {"embeddings_regularizer": "l2", "optimizer": "adam"}])
def test_a_deleted_model_frees_its_tables(options):
    model = model_around(kv.KvEmbedding(4, name="table", **options))
    model.compile("adam", "mse")
    fit(model)
    table = weakref.ref(model.get_layer("table").table)
    del model
    gc.collect()
    assert table() is None


def test_other_threads_see_whole_rows_during_training():
    layer = kv.KvEmbedding(32, embeddings_initializer="zeros", max_rows=50_000)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("adam", "mse")
    ids, done, seen = np.random.default_rng(0).integers(0, 100_000, 200_000), threading.Event(), []

    def read():
        while not done.is_set():
            rows = layer.table.lookup(ids[:5000])
            seen.append(((rows == rows[:, :1]).all(), rows.any()))

    reader = threading.Thread(target=read)
    reader.start()
    model.fit(ids, np.ones((len(ids), 32), "float32"), batch_size=2000, verbose=0)
    done.set()
    reader.join()
    assert all(whole for whole, _ in seen)
    assert any(trained for _, trained in seen)


def test_many_small_tables_and_many_steps_take_little_memory():
    printed = run_python("""
        import keras, numpy as np, psutil, tensorflow as tf
        import keras_kv_ckpt as kv
        from keras_kv_ckpt.table import rules

        megabytes = lambda: psutil.Process().memory_info().rss / 2**20
        layer = kv.KvEmbedding(16, max_rows=1000)
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        model.compile("adam", "mse", steps_per_execution=100)
        data = tf.data.Dataset.counter().batch(32).map(lambda ids: (ids, tf.ones((32, 16))))
        marks = []
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(megabytes()))
        model.fit(data, steps_per_epoch=2000, epochs=11, callbacks=[watch], verbose=0)

        before, layers = megabytes(), [kv.KvEmbedding(16) for _ in range(300)]
        for layer in layers:
            layer.table.update(np.arange(100), np.ones((100, 16)), rules.adam(0.1))
        print(marks[-1] - marks[0], megabytes() - before)
    """)
    over_20_000_steps, for_300_tables = map(float, printed.split())
    assert over_20_000_steps < 5
    assert for_300_tables < 100


def test_the_repr_shows_rows_and_bytes():
    layer = kv.KvEmbedding(2, name="users")
    layer.table.upsert(np.arange(1200), np.ones((1200, 2)))
    assert repr(layer) == f"<KvEmbedding name=users, dim=2, rows=1,200, bytes={layer.table.nbytes:,}>"
