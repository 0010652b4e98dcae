import gc
import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.export.exporting import EDGES, UNSEEN, assert_close, exported, fill, lookup_model
from tests.processes import run_python


@pytest.mark.parametrize(
    ("keys", "dim", "mask_zero"),
    [(EDGES, 1, False), (EDGES, 100, True), (EDGES[1:], 3, False), ([], 5, False), ([], 5, True)],
)
def test_rows_are_those_of_the_table(tmp_path, keys, dim, mask_zero):
    model = lookup_model(keys, dim, mask_zero=mask_zero)
    served = exported(model, tmp_path)
    for ids in (np.concatenate([EDGES, UNSEEN, EDGES]), EDGES, UNSEEN, EDGES[:0]):
        np.testing.assert_array_equal(served.serve(ids), model.get_layer("items").table.lookup(ids))


def test_many_chunks_with_holes_are_served_to_concurrent_callers(tmp_path):
    keys = np.arange(50_000) << 20
    model = lookup_model(keys, 64)
    table = model.get_layer("items").table
    table.remove(keys[::3])
    served = exported(model, tmp_path)
    batches = np.split(keys, 50)
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_array_equal(
            np.concatenate(list(threads.map(served.serve, batches))), table.lookup(keys)
        )


def test_spare_places_match_no_key(tmp_path):
    model, ids = lookup_model([5, 6]), np.arange(-300, 300).repeat(2)
    served = exported(model, tmp_path)
    np.testing.assert_array_equal(served.serve(ids), model.get_layer("items").table.lookup(ids))


def test_exports_keep_their_own_rows(tmp_path):
    model = lookup_model()
    table, first = model.get_layer("items").table, exported(model, tmp_path)
    twin, before = tf.saved_model.load(str(tmp_path / "export")), table.lookup(EDGES)
    table.remove(EDGES[:3])
    second = exported(model, tmp_path)
    del first
    np.testing.assert_array_equal(twin.serve(EDGES), before)
    np.testing.assert_array_equal(second.serve(EDGES), table.lookup(EDGES))


def test_a_trained_model_serves_without_this_package_or_its_training_state(tmp_path):
    (vocabulary := tmp_path / "countries.txt").write_text("de\nfr\n")
    user, genre, country = (
        keras.Input((), dtype=d, name=n)
        for n, d in [("userId", "int64"), ("genre", "string"), ("country", "string")]
    )
    history = keras.Input((None,), dtype="int64", ragged=True, name="history")
    features = [
        kv.KvEmbedding(7, embeddings_regularizer="l2")(user),
        kv.KvEmbedding(7, mask_zero=True)(genre),
        kv.KvEmbedding(7, combiner="mean")(history),
        keras.layers.StringLookup(vocabulary=str(vocabulary), output_mode="one_hot", dtype="float32")(
            country
        ),
    ]
    hidden = keras.layers.Concatenate()([keras.ops.cast(x, "float32") for x in features])
    score = keras.layers.Dense(1)(keras.layers.Dropout(0.5)(hidden))
    model = keras.Model([user, genre, history, country], {"score": score})
    model.compile("adam", "mse")
    request = {"userId": [2**62 + 1, 5, -9], "genre": ["é", "", "new"], "country": ["fr", "us", "de"]}
    request |= {"history_values": [3, 4, 3], "history_row_lengths": [2, 0, 1]}
    batch = [tf.constant(request["userId"]), tf.constant(request["genre"])]
    batch += [tf.ragged.constant([[3, 4], [], [3]], tf.int64), tf.constant(request["country"])]
    model.train_on_batch([x[:2] for x in batch], {"score": np.ones((2, 1))})
    expected = model(batch)["score"]

    kv.export(model, tmp_path / "export")
    vocabulary.unlink()
    printed = run_python(
        """
        import json, sys
        sys.modules["keras_kv_ckpt"] = sys.modules["numba"] = None
        import tensorflow as tf
        path, request = sys.argv[1], json.loads(sys.argv[2])
        served = tf.saved_model.load(path)
        function = served.signatures["serving_default"]
        specs = function.structured_input_signature[1]
        eager = function(**{name: tf.constant(request[name], specs[name].dtype) for name in request})
        # TensorFlow Serving's way: a session, the restore op, the init op, and tensors by name.
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
            signature = graph.signature_def["serving_default"]
            feeds = {signature.inputs[name].name: value for name, value in request.items()}
            by_name = session.run(signature.outputs["score"].name, feeds)
        print(json.dumps([eager["score"].numpy().tolist(), by_name.tolist()]))
        """,
        tmp_path / "export",
        json.dumps(request),
    )
    np.testing.assert_allclose(json.loads(printed), [expected] * 2, atol=1e-6)

    saved = tf.train.list_variables(str(tmp_path / "export/variables/variables"))
    matrices = sorted(shape for _, shape in saved if len(shape) == 2)
    assert (
        matrices == [[10, 7]] * 3 + [[24, 1]] + [[2340, 7]] * 3
    )  # 2 rows and 8 spare, the dense kernel and pools
    assert len(saved) == 1 + 2 + 3 * 4  # TensorFlow's own entry, the dense layer and the tables


class Pooled(keras.Model):
    def __init__(self):
        super().__init__()
        self.mean = fill(kv.KvEmbedding(3, combiner="mean", mask_zero=True), [1, 2])
        self.each = fill(kv.KvEmbedding(3), [1, 2])

    def call(self, ids, weights):
        return self.mean(ids), self.mean(ids, weights), self.each(ids)


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse"])
def test_lists_and_weights(tmp_path, form):
    def lists(rows):
        ids = tf.ragged.constant(rows, tf.int64)
        convert = {
            "dense": lambda x: x.to_tensor(),
            "ragged": lambda x: x,
            "sparse": lambda x: x.to_sparse(),
        }[form]
        return convert(ids), convert(tf.cast(ids, tf.float32) + 0.5)

    model = Pooled()
    model(*lists([[1, 2]]))
    model(*lists([[1], [2]]))
    batch = lists([[1, 0, 9, 1], [], [2]])
    served = exported(model, tmp_path)
    assert_close(served.serve(*batch), model(*batch))


def test_masks_and_mixed_precision(tmp_path):
    embedding = fill(kv.KvEmbedding(4, mask_zero=True, dtype="mixed_float16"), [1, 2])
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, keras.layers.GlobalAveragePooling1D()]
    )
    ids = np.array([[1, 0, 0], [2, 7, 0]], np.int32)
    served = exported(model, tmp_path)
    assert_close(served.serve(ids), model(ids))


def test_float_ids_that_may_have_lost_digits_fail_the_request(tmp_path):
    model = keras.Sequential([keras.Input(()), fill(kv.KvEmbedding(2), [3])])
    served = exported(model, tmp_path)
    assert_close(served.serve([3.0]), model(np.array([3.0])))
    with pytest.raises(tf.errors.InvalidArgumentError, match="lost digits"):
        served.serve([2.0**24])


def test_a_tf_function_in_the_model_goes_on_seeing_the_live_table(tmp_path):
    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.items = fill(kv.KvEmbedding(2), [1])

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
        def call(self, ids):
            if tf.size(ids) > 1:
                return self.items(ids)
            return -self.items(ids)

    model, ids = Branching(), tf.constant([1, 2], tf.int64)
    for value in (3.0, 4.0):
        model.items.table.upsert([1], [[value, value]])
        np.testing.assert_array_equal(model(ids)[0], [value, value])
        served = exported(model, tmp_path)
        assert_close(served.serve(ids), model(ids))


def test_tables_and_random_state_of_other_layers_come_along(tmp_path):
    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.items, self.unused = kv.KvEmbedding(50), fill(kv.KvEmbedding(9), EDGES)
            self.dropout = keras.layers.Dropout(0.5)
            self.renumber = {"ids": [keras.layers.IntegerLookup(vocabulary=[10, 20])]}

        def call(self, ids):
            return self.dropout(self.items(self.renumber["ids"][0](ids)), training=True)

    model = Noisy()
    model(np.array([20]))
    served = exported(model, tmp_path)
    first, second = served.serve([20])[0].numpy(), served.serve([20])[0].numpy()
    np.testing.assert_allclose(first[first != 0], 2 * model.items.table.lookup(2)[first != 0])
    assert (first != second).any()
    assert all(variable.shape[-1] != 9 for variable in served.variables if variable.dtype == tf.float32)


def test_keras_loads_an_export_as_a_layer(tmp_path):
    model = lookup_model()
    kv.export(model, tmp_path)
    assert_close(keras.layers.TFSMLayer(str(tmp_path))(tf.constant(EDGES)), model(EDGES))


def test_the_signature_outlives_the_object_that_it_was_loaded_with(tmp_path):
    model = lookup_model()
    signature = exported(model, tmp_path).signatures["serving_default"]
    gc.collect()
    assert_close(signature(ids=EDGES)["output_0"], model(EDGES))
