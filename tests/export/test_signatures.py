import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.export.exporting import EDGES, assert_close, exported, fill, lookup_model


@keras.saving.register_keras_serializable("tests")
class Tower(keras.Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.items = fill(kv.KvEmbedding(3), EDGES)

    def call(self, ids):
        return self.items(ids)


class Ranker(keras.Model):
    def __init__(self):
        super().__init__()
        self.tower, self.tags = Tower(), kv.KvEmbedding(3, combiner="sum")

    def call(self, features):
        return keras.ops.sum(self.tower(features["user"]) * self.tags(features["tags"]), 1) + features["age"]


def inputs_of(served):
    specs = served.signatures["serving_default"].structured_input_signature[1]
    return {name: (spec.dtype.name, spec.shape.as_list()) for name, spec in specs.items()}


def test_a_subclassed_model_and_its_parts_keep_the_inputs_that_they_trained_on(tmp_path):
    model, tags = Ranker(), tf.ragged.constant([["a", "b"], [], ["a"], ["c"]] * 2)
    features = {"user": tf.constant(EDGES), "tags": tags, "age": tf.range(8.0)}
    model.compile("sgd", "mse")
    model.fit(
        tf.data.Dataset.from_tensor_slices((features, np.ones(8))).batch(4, True), shuffle=False, verbose=0
    )
    served = exported(model, tmp_path)
    assert inputs_of(served) == {
        "user": ("int64", [None]),
        "tags_values": ("string", [None]),
        "tags_row_lengths": ("int64", [None]),
        "age": ("float32", [None]),
    }
    assert inputs_of(exported(model.tower, tmp_path)) == {"ids": ("int64", [None])}
    assert_close(served.serve(features), model(features))


def test_placeholders_from_loading_are_not_taken_for_the_inputs(tmp_path):
    model = Tower()
    model(EDGES)
    model.save(tmp_path / "tower.keras")
    loaded = keras.saving.load_model(tmp_path / "tower.keras")
    with pytest.raises(ValueError, match="input_signature"):
        kv.export(loaded, tmp_path / "export")
    for signature in (
        [keras.InputSpec("int64", (None,), name="item")],
        tf.TensorSpec([None], tf.int64, "item"),
    ):
        served = exported(loaded, tmp_path, input_signature=signature)
        assert inputs_of(served) == {"item": ("int64", [None])}
        assert_close(served.serve(EDGES), model(EDGES))


def test_an_input_that_was_given_ragged_data_stays_ragged(tmp_path):
    ids = keras.Input((None,), dtype="int64", name="history")
    model = keras.Model({"history": ids}, kv.KvEmbedding(2, combiner="sum")(ids))
    batch = {"history": tf.ragged.constant([[1, 2], []], tf.int64)}
    expected = model(batch)
    served = exported(model, tmp_path)
    assert_close(served.serve(batch), expected)


def test_nested_ragged_tensors_travel_as_dense_ones(tmp_path):
    model, ids = Tower(), tf.ragged.constant([[[1, 2], []], [[7]]], tf.int64)
    expected = model(ids)
    function = exported(model, tmp_path).signatures["serving_default"]
    outer, inner = ids.nested_row_lengths()
    assert_close(
        function(ids_values=ids.flat_values, ids_row_lengths=outer, ids_row_lengths_1=inner),
        {
            "output_0_values": expected.flat_values,
            "output_0_row_lengths": outer,
            "output_0_row_lengths_1": inner,
        },
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(ids_values=ids.flat_values[1:], ids_row_lengths=outer, ids_row_lengths_1=inner)


def test_sparse_tensors_travel_as_dense_ones(tmp_path):
    ids = keras.Input((None,), dtype="int64", sparse=True, name="tags")
    model = keras.Model(ids, kv.KvEmbedding(2, combiner="sum")(ids))
    function = exported(model, tmp_path).signatures["serving_default"]
    tags = tf.ragged.constant([[1, 2], [3]], tf.int64).to_sparse()
    parts = {"tags_indices": tags.indices, "tags_values": tags.values}
    assert_close(function(**parts, tags_dense_shape=tags.dense_shape)["output_0"], model(tags))
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
        function(**parts, tags_dense_shape=tf.constant([2, 1], tf.int64))


def test_names_change_only_where_tensorflow_cannot_hold_them(tmp_path):
    names = ["UserId", "item-id", "7 days", "größe"]
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in names}
    layer = kv.KvEmbedding(2)
    model = keras.Model(inputs, {name: layer(ids) for name, ids in inputs.items()})
    kv.export(model, tmp_path)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path)).signature_def[
            "serving_default"
        ]
        served_as = ["UserId", "item-id", "7_days", "gr__e"]
        feeds = {signature.inputs[name].name: [i] for i, name in enumerate(served_as)}
        rows = session.run([signature.outputs[name].name for name in names], feeds)
    np.testing.assert_array_equal(np.concatenate(rows), layer.table.lookup(range(len(names))))


@pytest.mark.parametrize(
    ("signature", "error", "message"),
    [
        ([np.zeros(3)], TypeError, "must hold"),
        ([keras.InputSpec(shape=(None,))], TypeError, "and a dtype"),
        ([], ValueError, "one entry for each argument"),
        ([tf.TensorSpec([None], tf.int64)] * 2, ValueError, "one entry for each argument"),
    ],
)
def test_a_wrong_signature_is_explained(tmp_path, signature, error, message):
    with pytest.raises(error, match=message):
        kv.export(lookup_model(), tmp_path, input_signature=signature)


def test_a_model_without_weights_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no weights yet"):
        kv.export(Tower(), tmp_path, input_signature=[tf.TensorSpec([None], tf.int64)])


def test_a_model_that_calls_python_is_refused(tmp_path):
    ids = keras.Input((), dtype="int64")
    doubled = keras.layers.Lambda(
        lambda x: tf.numpy_function(lambda x: 2 * x, [x], tf.int64), (), dtype="int64"
    )(ids)
    with pytest.raises(ValueError, match="calls Python"):
        kv.export(keras.Model(ids, kv.KvEmbedding(2)(doubled)), tmp_path)


def test_names_that_tensorflow_would_confuse_are_refused(tmp_path):
    inputs = [keras.Input((), dtype="int64", name=name) for name in ("User", "user")]
    with pytest.raises(ValueError, match="served as 'user'"):
        kv.export(keras.Model(inputs, list(map(kv.KvEmbedding(2), inputs))), tmp_path)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_call_with_small_numbers_does_not_narrow_the_ids(tmp_path, dtype):
    class Rows(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = kv.KvEmbedding(2)

        def call(self, ids):
            return self.rows(ids)

    model = Rows()
    model.compile("sgd", "mse")
    model.fit(np.array([2**40, 5]), np.ones((2, 2)), verbose=0)
    model(tf.ones(3, dtype))
    served = exported(model, tmp_path)
    assert_close(served.serve(np.array([2**40])), model.rows.table.lookup([2**40]))


def test_exporting_inside_a_strategys_scope_is_refused(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), kv.KvEmbedding(2)])
    with tf.distribute.OneDeviceStrategy("CPU:0").scope(), pytest.raises(ValueError, match="outside"):
        kv.export(model, tmp_path / "served")
