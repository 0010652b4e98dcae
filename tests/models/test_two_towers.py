"""Retrieval with a subclassed model: the other films in a batch are the negatives."""

import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.models.lifecycle import assert_copies_train_alike, assert_export_predicts_alike, batches, fit


@keras.saving.register_keras_serializable("tests")
class TwoTowers(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.users, self.movies = (
            keras.Sequential(
                [keras.Input((), dtype="int64"), kv.KvEmbedding(16, name=name)], name=f"{name}_tower"
            )
            for name in ("users", "movies")
        )

    def call(self, pairs):
        """The score of each user in the batch for each film in it."""
        return tf.matmul(self.users(pairs["user"]), self.movies(pairs["movie"]), transpose_b=True)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        own_film = tf.range(tf.shape(y_pred)[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(own_film, y_pred))


def new_model():
    model = TwoTowers()
    model.compile(keras.optimizers.Adam(0.03))
    return model


def pairs_of(ratings):
    return {"user": ratings.user, "movie": ratings.movie}


def recall_in_top_tenth(model, pairs):
    """How often a user's film ranks that high among the batch's. Popularity alone scores 0.1, like chance."""
    scores = model(pairs).numpy()
    rank = (scores >= scores.diagonal()[:, None]).mean(axis=1)
    return np.mean(rank <= 0.1)


def test_two_towers(ratings, tmp_path):
    shuffled = ratings.take(np.random.default_rng(0).permutation(len(ratings.user)))
    train, more, test = (shuffled.take(part) for part in np.s_[:90_000, 90_000:97_000, 97_000:])
    model = new_model()
    assert recall_in_top_tenth(model, pairs_of(test)) < 0.12

    fit(model, batches(pairs_of(train), 256), epochs=3, callbacks=[kv.KvCheckpoint(tmp_path / "ckpt")])
    assert recall_in_top_tenth(model, pairs_of(test)) > 0.18
    tables = kv.open_checkpoint(tmp_path / "ckpt").tables
    assert (tables["users"].rows, tables["movies"].rows) == (len(set(train.user)), len(set(train.movie)))

    assert_copies_train_alike(model, new_model(), batches(pairs_of(more), 256), tmp_path)

    assert not model.users.layers[0].table.contains(test.user[:500]).all()
    assert_export_predicts_alike(model, pairs_of(test.take(slice(500))), tmp_path / "both")
    assert_export_predicts_alike(model.users, test.user[:500], tmp_path / "tower")
