"""What a table must equal: a dense matrix behind a one-hot product."""

import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv

KEYS = np.array([-(2**63), -2, -1, 0, 2**40, 2**63 - 1])
DIM = 5


class OneHotEmbedding(keras.Layer):
    """Unlike `Embedding`, it sums duplicates before the optimizer sees them."""

    def __init__(self, rows, regularizer=None, **layer_args):
        super().__init__(**layer_args)
        initializer = keras.initializers.Constant(rows)
        self.embeddings = self.add_weight(
            shape=rows.shape,
            initializer=initializer,
            regularizer=regularizer,
            name="embeddings",
            autocast=False,
        )

    def call(self, ids):
        chosen = tf.cast(ids[..., None] == KEYS, tf.float32)
        return tf.cast(tf.einsum("...k,kd->...d", chosen, self.embeddings.value), self.compute_dtype)


def model_around(embedding):
    """Calls the layer twice."""
    many, one = keras.Input((3,), dtype="int64"), keras.Input((), dtype="int64")
    rows = keras.layers.Concatenate()([keras.layers.Flatten()(embedding(many)), embedding(one)])
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(1), name="dense")
    return keras.Model([many, one], dense(rows))


def twins(regularizer=None, **layer_args):
    """A table and a dense matrix that start alike."""
    initializer = keras.initializers.RandomNormal(stddev=0.5, seed=0)
    layer = kv.KvEmbedding(
        DIM,
        embeddings_initializer=initializer,
        embeddings_regularizer=regularizer,
        name="table",
        **layer_args,
    )
    return layer, OneHotEmbedding(layer.table.lookup(KEYS), regularizer, name="table")


def batches(steps, seed=0):
    """Batches of 4 that each hold every key, some several times."""
    rng = np.random.default_rng(seed)
    ids = np.concatenate(
        [rng.permutation(np.append(KEYS, rng.choice(KEYS, 10))).reshape(4, 4) for _ in range(steps)]
    )
    return [ids[:, :3], ids[:, 3]], rng.normal(size=(len(ids), 1)).astype("float32")


def fit(model, steps=6, seed=0, **options):
    return model.fit(*batches(steps, seed), batch_size=4, shuffle=False, verbose=0, **options)


def state_of(table):
    """Everything about each key, in a form that `==` compares exactly."""
    return {
        (section, int(key)): (
            rows.values[i].tolist(),
            {name: slot[i].tolist() for name, slot in rows.slots.items()},
            int(rows.counts[i]),
            int(rows.ages[i]),
        )
        for section in ("rows", "waiting", "pending")
        for rows in table.chunks(section)
        for i, key in enumerate(rows.keys)
    }
