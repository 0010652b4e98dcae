"""A click model: a ragged history that shares the films' table, string genres and a custom `train_step`."""

from collections import defaultdict

import keras
import numpy as np
import tensorflow as tf

import keras_kv_ckpt as kv
from examples.ratings import load_movies
from tests.models.lifecycle import assert_copies_train_alike, assert_export_predicts_alike, batches, fit

HISTORY = 10


@keras.saving.register_keras_serializable("tests")
class Clicks(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.movies = kv.KvEmbedding(8, name="movies")
        self.genres = kv.KvEmbedding(4, combiner="mean", name="genres")
        self.hidden, self.logit = keras.layers.Dense(16, "relu"), keras.layers.Dense(1)

    def call(self, features):
        history = tf.reduce_sum(self.movies(features["history"]), axis=1) / HISTORY
        parts = [self.movies(features["movie"]), history, self.genres(features["genres"])]
        return self.logit(self.hidden(tf.concat(parts, axis=1)))

    def train_step(self, data):
        features, clicks = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=clicks, y_pred=self(features, training=True))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss}


def new_model():
    model = Clicks()
    model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def ragged(lists, dtype):
    values = tf.constant([value for each in lists for value in each], dtype)
    return tf.RaggedTensor.from_row_lengths(values, [len(each) for each in lists])


def examples_of(ratings):
    """A click is a rating of 8 or more. The history is what the user has clicked before, if anything."""
    movies, clicks, clicked, histories = load_movies(), ratings.rating >= 8, defaultdict(list), []
    for user, movie, click in zip(ratings.user.tolist(), ratings.movie.tolist(), clicks, strict=True):
        histories.append(clicked[user][-HISTORY:])
        if click:
            clicked[user].append(movie)
    features = {
        "movie": tf.constant(ratings.movie),
        "history": ragged(histories, tf.int64),
        "genres": ragged([movies[movie].genres for movie in ratings.movie.tolist()], tf.string),
    }
    return features, clicks.astype(np.float32)


def part_of(examples, start, stop):
    return tf.nest.map_structure(lambda column: column[start:stop], examples)


def auc(model, features, clicks):
    return float(keras.metrics.AUC(from_logits=True)(clicks, model(features)))


def test_clicks(ratings, tmp_path):
    examples = examples_of(ratings)
    train, more = part_of(examples, 0, 80_000), part_of(examples, 80_000, 85_000)
    features, clicks = part_of(examples, 85_000, None)
    model = new_model()
    fit(model, batches(train), callbacks=[kv.KvCheckpoint(tmp_path / "ckpt")])

    no_history = features | {"history": features["history"][:, :0]}
    assert auc(model, features, clicks) > 0.68
    assert auc(model, features, clicks) > auc(model, no_history, clicks) + 0.005

    both_uses = np.concatenate([train[0]["movie"], train[0]["history"].values])
    movies, counts = np.unique(both_uses, return_counts=True)
    np.testing.assert_array_equal(model.movies.table.counts(movies), counts)
    assert len(model.genres.table) == len(set(train[0]["genres"].values.numpy()))
    assert model.genres.table.contains(["Film-Noir", "Opera"]).tolist() == [True, False]

    untrained = new_model()
    untrained(features)  # builds it
    assert_copies_train_alike(model, untrained, batches(more), tmp_path)

    assert not model.movies.table.contains(features["movie"]).all()
    assert (
        min(features["history"].row_lengths().numpy()) == min(features["genres"].row_lengths().numpy()) == 0
    )
    assert_export_predicts_alike(model, features, tmp_path)
