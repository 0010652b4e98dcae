import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.training.reference import KEYS, fit, model_around, state_of, twins

MODES = pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])


def stepper(layer):
    """Makes steps of SGD at rate 1 on the sum of the output."""
    optimizer = keras.optimizers.SGD(1.0)

    def step(*inputs):
        with tf.GradientTape() as tape:
            output = layer(*inputs)
            loss = tf.reduce_sum(output)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return output

    return step


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_every_integer_type_keeps_its_value(dtype):
    ids, layer = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype), kv.KvEmbedding(3)
    before = layer.table.lookup(ids)
    assert (stepper(layer)(ids).numpy() == before).all()
    assert sorted(layer.table.keys()) == sorted(ids.astype("int64"))


@pytest.mark.parametrize("shape", [(), (0,), (4,), (2, 0), (2, 3, 4)])
@MODES
def test_ids_of_any_shape(shape, wrap):
    layer = kv.KvEmbedding(3)
    assert wrap(stepper(layer))(tf.ones(shape, tf.int64)).shape == (*shape, 3)
    assert layer.table.counts(1) == np.prod(shape)


@MODES
def test_strings_of_any_bytes_are_the_keys_that_the_table_knows(wrap):
    words, layer = [b"", b"a", b"a\0", b"\xff\xfe", "é".encode(), b"x" * 500], kv.KvEmbedding(3)
    wrap(stepper(layer))(tf.constant(words))
    assert layer.table.counts(words).tolist() == [1] * 6
    assert set(layer.table.keys()) == set(tf.strings.to_hash_bucket_fast(words, 2**63 - 1).numpy())


LISTS, WEIGHTS = [[], [9, 9, 4], [], [-1], []], [[], [1.0, 2.0, 0.5], [], [3.0], []]
FORMS = {
    "ragged": lambda lists, dtype: tf.ragged.constant(lists, dtype),
    "sparse": lambda lists, dtype: tf.ragged.constant(lists, dtype).to_sparse(),
    "padded": lambda lists, dtype: tf.ragged.constant(lists, dtype).to_tensor(),
}


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("form", FORMS)
@MODES
def test_pooling_and_its_gradient(combiner, weighted, form, wrap):
    layer = kv.KvEmbedding(3, combiner=combiner, mask_zero=form == "padded")
    before = layer.table.lookup([9, 4, -1])
    shares = np.zeros((5, 3))
    for i, (ids, weights) in enumerate(zip(LISTS, WEIGHTS, strict=True)):
        weights = np.array(weights) if weighted else np.ones(len(ids))
        divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}[combiner]
        for key, weight in zip(ids, weights, strict=True):
            shares[i, [9, 4, -1].index(key)] += weight / divisor
    weights = FORMS[form](WEIGHTS, tf.float32) if weighted else None
    output = wrap(stepper(layer))(FORMS[form](LISTS, tf.int64), weights)
    np.testing.assert_allclose(output, shares @ before, atol=1e-6)
    np.testing.assert_allclose(layer.table.lookup([9, 4, -1]), before - shares.sum(0)[:, None], atol=1e-6)
    assert layer.table.counts([9, 4, -1, 0]).tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_only_empty_lists_give_zeros_and_finite_gradients(combiner):
    layer, weights = kv.KvEmbedding(3, combiner=combiner, mask_zero=True), tf.ones((2, 2))
    assert not layer(tf.ragged.constant([[], []], tf.int64)).numpy().any()
    with tf.GradientTape() as tape:
        tape.watch(weights)
        output = layer(tf.constant([[0, 0], [0, 0]]), weights)
    assert not output.numpy().any()
    assert np.isfinite(tape.gradient(output, weights)).all()


def test_ragged_and_sparse_ids_keep_their_structure():
    ids, layer = tf.ragged.constant([[[1, 2], []], [[3]]], tf.int64), kv.KvEmbedding(2)
    one, two, three = layer.table.lookup([1, 2, 3]).tolist()
    assert layer(ids).to_list() == [[[one, two], []], [[three]]]
    assert layer(ids[0].to_sparse()).numpy().tolist() == [[one, two], [[0, 0], [0, 0]]]
    pooling = kv.KvEmbedding(2, combiner="sum", embeddings_initializer="ones")
    assert pooling(ids).to_list() == [[[2, 2], [0, 0]], [[1, 1]]]
    assert pooling(ids.to_sparse()).numpy().tolist() == [[[2, 2], [0, 0]], [[1, 1], [0, 0]]]


@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_ragged_and_sparse_inputs_in_fit(form):
    ids, layer = keras.Input((None,), dtype="int64", **{form: True}), kv.KvEmbedding(2, combiner="mean")
    model = keras.Model(ids, keras.layers.Dense(1)(layer(ids)))
    model.compile("adam", "mse")
    model.fit(FORMS[form](LISTS, tf.int64), np.ones(5), batch_size=2, verbose=0)
    assert layer.table.counts([9, 4, -1, 0]).tolist() == [2, 1, 1, 0]


def test_weights_that_do_not_fit_raise():
    ids = tf.ragged.constant([[1], [2, 3]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="one weight for each id"):
        kv.KvEmbedding(2, combiner="sum")(ids, tf.ragged.constant([[1.0, 1.0], [1.0]]))
    with pytest.raises(TypeError, match="must be ragged"):
        kv.KvEmbedding(2, combiner="sum")(ids, tf.ones((2, 2)))
    with pytest.raises(ValueError, match="needs a `combiner`"):
        kv.KvEmbedding(2)(ids, ids)


@pytest.mark.parametrize(("dtype", "ids"), [("int64", [[7, 0, 0]]), ("string", [["a", "", ""]])])
def test_the_mask_reaches_later_layers(dtype, ids):
    layer = kv.KvEmbedding(2, mask_zero=True)
    model = keras.Sequential([keras.Input((3,), dtype=dtype), layer, keras.layers.GlobalAveragePooling1D()])
    model.compile("sgd", "mse")
    model.train_on_batch(tf.constant(ids, dtype), np.ones((1, 2)))
    assert len(layer.table) == 1
    assert (model.predict(tf.constant(ids, dtype), verbose=0) == layer.table.lookup(ids[0][:1])).all()


def test_float_ids_pass_only_while_they_are_exact():
    layer = kv.KvEmbedding(2)
    model = keras.Sequential([layer])  # which adds a float32 input
    model.compile("sgd", "mse")
    model.fit(np.array([2**24 - 1]), np.ones((1, 2)), verbose=0)
    for bad in (2**24 + 1, -(2**24), 1.5, np.nan):
        with pytest.raises(ValueError, match='dtype="int64"'):
            model.fit(np.array([bad]), np.ones((1, 2)), verbose=0)
    assert layer.table.keys().tolist() == [2**24 - 1]
    assert (layer(np.array([2.0**52])).numpy() == layer.table.lookup([2**52])).all()
    for dtype in (tf.float16, tf.bfloat16):
        with pytest.raises(ValueError, match="may have lost digits"):
            layer(tf.constant([1.0], dtype))


@pytest.mark.parametrize(
    ("declared", "good", "bad"),
    [
        ("int64", np.array([1.0, 2**24 - 1]), np.array([1.0, 2**24 + 1])),
        ("int64", np.array([1.0, 2**24 - 1], "float32"), np.array([1.5, 2], "float32")),
        ("int64", np.array([1.0, 2**24 - 1]), np.array([1, np.nan])),
        ("int32", np.array([1, 2**24 - 1]), np.array([1, 2**32 + 1])),
        ("int32", np.array([1, 2**24 - 1], "uint32"), np.array([1, 2**31], "uint32")),
    ],
)
def test_ids_that_their_input_would_change_raise(declared, good, bad):
    ids, age = keras.Input((), dtype=declared, name="user"), keras.Input((), dtype="int32")
    layer = kv.KvEmbedding(1)
    rows = layer(keras.layers.Reshape((1,))(ids))
    model = keras.Model([age, ids], rows[:, 0, 0] + keras.ops.cast(age, "float32"))
    model.compile("sgd", "mse")
    ages = np.array([0.5, 1.5])  # no ids, so Keras may round them
    with pytest.raises(ValueError, match=f"'user' takes {declared} ids"):
        model.fit([ages, bad], np.ones(2), verbose=0)
    assert not len(layer.table)
    model.fit([ages, good], np.ones(2), verbose=0)
    assert sorted(layer.table.keys()) == [1, 2**24 - 1]


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse", "made dense"])
def test_a_call_checks_the_cast_of_any_kind_of_ids(form):
    ids = keras.Input((None,), dtype="int32", ragged=form == "ragged", sparse=form == "sparse")
    layer = kv.KvEmbedding(2, combiner="sum")
    model = keras.Sequential([ids, layer])
    make = {"dense": np.array, "ragged": tf.RaggedTensor.from_tensor}.get(form, tf.sparse.from_dense)
    np.testing.assert_array_equal(model(make(np.array([[7], [8]]))), layer.table.lookup([7, 8]))
    with pytest.raises(ValueError, match="do not fit"):
        model(make(np.array([[2**32 + 7]])))


def test_ids_that_the_model_casts_from_floats_raise_once_they_are_too_large():
    features, layer = keras.Input((2,)), kv.KvEmbedding(1)
    model = keras.Model(features, layer(keras.ops.cast(features, "int64")[:, 0]))
    model.compile("sgd", "mse")
    model.fit(np.array([[2.5, 1e9], [2**24 - 1, 0]]), np.ones(2), verbose=0)
    with pytest.raises(ValueError, match="have passed through float32"):
        model.fit(np.array([[2**24, 0], [2**24 + 1, 0]]), np.ones(2), verbose=0)
    assert sorted(layer.table.keys()) == [2, 2**24 - 1]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        layer, reference = twins()
        for model in (model_around(layer), model_around(reference)):
            model.compile(keras.optimizers.SGD(0.1), "mse")
            fit(model)
    finally:
        keras.config.set_dtype_policy("float32")
    assert layer(KEYS).dtype == policy.removeprefix("mixed_")
    assert layer.table.clock > 0
    np.testing.assert_allclose(layer.table.lookup(KEYS), reference.embeddings, atol=1e-5)


def test_evaluation_and_prediction_change_nothing():
    layer, _ = twins(min_count=2, max_rows=10)
    model = model_around(layer)
    model.compile("adam", "mse")
    unseen = [np.arange(30).reshape(10, 3), np.arange(10)]
    fit(model, validation_data=(unseen, np.ones(10)))
    before, mark = state_of(layer.table), layer.table.mark()
    assert sorted(layer.table.keys()) == sorted(KEYS)
    model.evaluate(unseen, np.ones(10), verbose=0)
    np.testing.assert_allclose(model.predict(unseen, verbose=0), model(unseen, training=True), atol=1e-6)
    assert state_of(layer.table) == before
    assert layer.table.changed_rows(mark) == 0


def test_counts_are_occurrences_and_admit_keys():
    layer = kv.KvEmbedding(2, min_count=3)
    stepper(layer)(np.array([5, 5, 6, 5, 5]))
    assert layer.table.counts([5, 6]).tolist() == [4, 1]
    assert layer.table.keys().tolist() == [5]


def test_strings_into_an_undeclared_input_name_the_way_out():
    model = keras.Sequential([kv.KvEmbedding(2)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match='dtype="string"'):
        model.fit(tf.constant(["a"]), np.ones((1, 2)), verbose=0)
