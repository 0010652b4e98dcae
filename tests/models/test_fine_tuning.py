"""Tables trained on ratings, frozen under a new head that predicts likes."""

import keras
import numpy as np

import keras_kv_ckpt as kv
from tests.models.lifecycle import (
    assert_copies_train_alike,
    assert_export_predicts_alike,
    batches,
    fit,
    state_of,
)


def ids_and_rows(**options):
    ids = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "movie")}
    rows = [kv.KvEmbedding(4, name=f"{name}s", **options)(column) for name, column in ids.items()]
    return ids, keras.layers.Concatenate()(rows)


def pairs_of(ratings):
    return {"user": ratings.user, "movie": ratings.movie}


def pretrain(ratings, directory):
    ids, rows = ids_and_rows()
    model = keras.Model(ids, keras.layers.Dense(1, name="stars")(rows))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    data = batches((pairs_of(ratings), ratings.rating - ratings.rating.mean()))
    fit(model, data, epochs=2, callbacks=[kv.KvCheckpoint(directory)])
    return model


def new_classifier():
    ids, rows = ids_and_rows(trainable=False, ttl_steps=1)
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid", name="like")(rows))
    model.compile(
        keras.optimizers.RMSprop(0.05), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")]
    )
    return model


def likes(ratings):
    return batches((pairs_of(ratings), (ratings.rating >= 8).astype(np.float32)))


def test_fine_tuning(ratings, tmp_path):
    old, new, more, test = (
        ratings.take(part) for part in np.s_[:70_000, 70_000:85_000, 85_000:90_000, 90_000:]
    )
    pretrained = pretrain(old, tmp_path / "pretrained")

    cold, model = new_classifier(), new_classifier()
    report = kv.warm_start(model, tmp_path / "pretrained")
    assert report.rows == {"users": len(set(old.user)), "movies": len(set(old.movie))}
    assert "weights/like/kernel" in report.missing
    assert "weights/stars/kernel" in report.unused

    fit(cold, likes(new), epochs=3)
    fit(model, likes(new), epochs=3, callbacks=[kv.KvCheckpoint(tmp_path / "ckpt")])
    cold_auc, warm_auc = (each.evaluate(likes(test), verbose=0)[1] for each in (cold, model))
    assert cold_auc < 0.6
    assert warm_auc > 0.7

    assert_copies_train_alike(model, new_classifier(), likes(more), tmp_path)
    assert_export_predicts_alike(model, pairs_of(test), tmp_path)

    # Frozen rows have neither moved nor expired, and the new ids have got none.
    for name in ("users", "movies"):
        keys, _, values, *_ = state_of(pretrained.get_layer(name))
        frozen = model.get_layer(name).table
        assert len(frozen) == len(keys)
        np.testing.assert_array_equal(frozen.lookup(keys), values)
