import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv

EDGES = np.array([0, -1, -2, 1, 2**24, 2**24 + 1, 2**63 - 1, -(2**63)])
UNSEEN = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 40)


def fill(layer, keys):
    layer.table.upsert(keys, np.random.default_rng(1).normal(size=(len(keys), layer.output_dim)))
    return layer


def lookup_model(keys=EDGES, dim=4, **options):
    ids = keras.Input((), dtype="int64", name="ids")
    return keras.Model(ids, fill(kv.KvEmbedding(dim, name="items", **options), keys)(ids))


def exported(model, folder, **options):
    kv.export(model, folder / "export", **options)
    return tf.saved_model.load(str(folder / "export"))


def assert_close(actual, expected):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for one, other in zip(
        *(tf.nest.flatten(x, expand_composites=True) for x in (actual, expected)), strict=True
    ):
        np.testing.assert_allclose(one, other, atol=1e-6)
