import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.rows import chunk_rows
from tests.processes import run_python
from tests.training.reference import KEYS, batches, fit, model_around, state_of, twins


def compiled(**options):
    model = model_around(kv.KvEmbedding(4, name="table", **options))
    model.compile(keras.optimizers.Adam(0.05, gradient_accumulation_steps=2), "mse")
    return model


def state(model):
    table = model.get_layer("table").table
    return state_of(table), table.lookup([77]).tolist(), model.get_layer("dense").kernel.numpy().tolist()


def through_weights(name, **options):
    def route(model, folder):
        model.save_weights(folder / name, **options)
        fresh = model_around(kv.KvEmbedding.from_config(model.get_layer("table").get_config()))
        fresh.compile(keras.optimizers.Adam(0.05, gradient_accumulation_steps=2), "mse")
        fresh.optimizer.build(fresh.trainable_weights)
        fresh.load_weights(folder / name)
        return fresh

    return route


def through_archive(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


ROUTES = {
    "keras": through_archive,
    "weights": through_weights("model.weights.h5"),
    "sharded": through_weights("model.weights.json", max_shard_size=7e-5),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, _: copy.deepcopy(model),
}


@pytest.mark.parametrize(
    "options", [{"min_count": 7}, {"optimizer": "nadam"}], ids=["admission", "own-optimizer"]
)
@pytest.mark.parametrize("route", ROUTES)
def test_training_goes_on_identically(route, options, tmp_path):
    model = compiled(**options)
    fit(model, steps=3)
    loaded = ROUTES[route](model, tmp_path)
    assert state(loaded) == state(model)
    for each in (model, loaded):
        fit(each, steps=3, seed=1)
    assert state(loaded) == state(model)


def test_a_new_process_loads_what_model_checkpoint_saved(tmp_path):
    model = compiled()
    fit(model, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")])
    fit(model, seed=1)
    code = """
        import sys, keras, keras_kv_ckpt
        from tests.training.reference import KEYS, fit
        model = keras.models.load_model(sys.argv[1])
        fit(model, seed=1)
        print(model.get_layer("table").table.lookup(KEYS).tolist())
    """
    assert run_python(code, tmp_path / "model.keras").strip() == str(
        model.get_layer("table").table.lookup(KEYS).tolist()
    )


def test_a_new_process_goes_on_from_save_weights(tmp_path):
    model = compiled(min_count=7)
    fit(model, steps=3)
    model.save_weights(tmp_path / "model.weights.h5")
    fit(model, seed=1)
    code = """
        import sys
        from tests.training.test_stock_saving import compiled, fit, state
        model = compiled(min_count=7)
        model.optimizer.build(model.trainable_weights)
        model.load_weights(sys.argv[1])
        fit(model, seed=1)
        print(state(model))
    """
    assert run_python(code, tmp_path / "model.weights.h5").strip() == str(state(model))


def test_an_unbuilt_optimizer_starts_anew_for_a_table_as_for_a_matrix(tmp_path):
    """Keras skips its step count too, and old slots would not suit Adam's first steps."""
    trained, fresh = twins(), twins()
    for saved, loaded in zip(map(model_around, trained), map(model_around, fresh), strict=True):
        saved.compile(keras.optimizers.Adam(0.05), "mse")
        fit(saved)
        saved.save_weights(tmp_path / "model.weights.h5")
        loaded.compile(keras.optimizers.Adam(0.05), "mse")
        with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
            loaded.load_weights(tmp_path / "model.weights.h5")
        fit(loaded, seed=1)
    np.testing.assert_allclose(fresh[0].table.lookup(KEYS), fresh[1].embeddings.numpy(), atol=2e-5)


def test_a_key_that_came_back_during_the_save_loads_with_its_last_row():
    layer, loaded, last = kv.KvEmbedding(4), kv.KvEmbedding(4), chunk_rows(4)
    layer.table.upsert(np.arange(last + 1), np.ones((last + 1, 4)))

    class Store(dict):
        def __setitem__(self, name, value):
            super().__setitem__(name, value)
            if name == "rows-0-values":
                layer.table.remove([5])
                layer.table.upsert([-1, 5], np.full((2, 4), 2))

    layer.save_own_variables(store := Store())
    assert 5 in store["rows-0-keys"][0]
    assert 5 in store["rows-1-keys"][0]
    loaded.load_own_variables(store)
    assert (len(loaded.table), loaded.table.lookup(5).tolist()) == (last + 1, [2] * 4)


def test_a_layer_that_masks_zero_does_not_load_its_row():
    layer, masking = kv.KvEmbedding(1), kv.KvEmbedding(1, mask_zero=True)
    layer.table.upsert([0, 1], [[5], [6]])
    layer.save_own_variables(store := {})
    masking.load_own_variables(store)
    assert masking.table.keys().tolist() == [1]


@pytest.mark.parametrize("size", [0, 1, chunk_rows(4), 2 * chunk_rows(4) + 1, 1_200_000])
def test_every_key_keeps_its_own_row(size, tmp_path):
    model = model_around(kv.KvEmbedding(4, name="table"))
    values = np.arange(size * 4, dtype="float32").reshape(size, 4)
    model.get_layer("table").table.upsert(np.arange(size), values)
    table = through_archive(model, tmp_path).get_layer("table").table
    assert len(table) == size
    assert (table.lookup(np.arange(size)) == values).all()


def test_compiling_again_after_loading_starts_new_slots(tmp_path):
    model = compiled()
    fit(model)
    loaded = through_archive(model, tmp_path)
    for each in (model, loaded):
        each.compile("adam", "mse")
        each.train_on_batch([np.full((1, 3), -1), np.array([-1])], np.ones(1))
    assert state(loaded) == state(model)
    assert state(loaded)[0]["rows", 0][1]["momentum"] == [0] * 4


def test_backup_and_restore(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def start():
        return compiled(embeddings_initializer=keras.initializers.RandomNormal(seed=0))

    unbroken, resumed, backup = start(), start(), str(tmp_path / "backup")
    fit(unbroken, epochs=4)
    crashing = keras.callbacks.LambdaCallback(on_epoch_begin=crash)
    with pytest.raises(KeyboardInterrupt):
        fit(start(), epochs=4, callbacks=[keras.callbacks.BackupAndRestore(backup), crashing])
    fit(resumed, epochs=4, callbacks=[keras.callbacks.BackupAndRestore(backup)])
    assert state(resumed) == state(unbroken)


@pytest.mark.parametrize("patience", [1, 9])
def test_early_stopping_brings_back_rows_and_dense_weights_of_one_epoch(patience):
    model, seen = compiled(), []
    table = model.get_layer("table").table

    def score(epoch, logs):
        logs["score"] = abs(epoch - 1)
        seen.append((sorted(table.keys()), model.predict_on_batch(batches(1)[0]).tolist()))

    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: table.upsert([100 + epoch], np.ones((1, 4))),
            on_epoch_end=score,
        ),
        keras.callbacks.EarlyStopping("score", mode="min", patience=patience, restore_best_weights=True),
    ]
    fit(model, epochs=5, callbacks=callbacks)
    assert (sorted(table.keys()), model.predict_on_batch(batches(1)[0]).tolist()) == seen[1] != seen[-1]


def test_a_clone_takes_weights_that_went_through_a_file(tmp_path):
    model = compiled()
    fit(model)
    np.savez(tmp_path / "weights.npz", *model.get_weights())
    clone = keras.models.clone_model(model)
    with np.load(tmp_path / "weights.npz") as arrays:
        clone.set_weights(list(arrays.values()))
    ids = [np.array([[77, 78, -1]]), KEYS[:1]]
    assert clone(ids).numpy() == model(ids).numpy()
    assert (clone.get_layer("table").table.counts(KEYS) == model.get_layer("table").table.counts(KEYS)).all()


def test_a_subclassed_model_loads(tmp_path):
    class Scorer(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.rows, self.head = kv.KvEmbedding(3), keras.layers.Dense(1)

        def call(self, ids):
            return self.head(self.rows(ids))

    model = Scorer()
    model.compile("adam", "mse")
    model.fit(KEYS, np.ones(6), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", {"Scorer": Scorer})
    for each in (model, loaded):
        each.fit(KEYS, np.ones(6), shuffle=False, verbose=0)
    assert state_of(loaded.rows.table) == state_of(model.rows.table)


REFUSED = {
    "tf.train.Checkpoint": (lambda model, path: tf.train.Checkpoint(model=model).save(path), "kv.save"),
    "tf.saved_model": (lambda model, path: tf.saved_model.save(model, path), "kv.export"),
    "export": (lambda model, path: model.export(path, verbose=False), "kv.export"),
    "state tree": (lambda model, path: model.get_state_tree(), "OrbaxCheckpoint"),
    "set state tree": (lambda model, path: model.set_state_tree({}), "OrbaxCheckpoint"),
    "legacy h5": (lambda model, path: model.save(path + ".h5"), "name.keras"),
    "matrix": (lambda model, path: model.get_layer("table").set_weights([np.ones((9, 4))]), "upsert"),
}


@pytest.mark.parametrize("route", REFUSED)
def test_a_route_that_would_drop_the_rows_names_one_that_works(route, tmp_path):
    model, (call, message) = compiled(), REFUSED[route]
    fit(model, steps=2)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model, str(tmp_path / "saved"))


def test_weights_of_another_width_are_refused_and_leave_the_rows(tmp_path):
    def model(dim):
        return keras.Sequential([keras.Input((), dtype="int64"), kv.KvEmbedding(dim)])

    model(3).save_weights(tmp_path / "model.weights.h5")
    narrow = model(2)
    narrow.layers[0].table.upsert([1], [[1, 2]])
    with pytest.raises(ValueError, match="saved with 3"):
        narrow.load_weights(tmp_path / "model.weights.h5")
    assert narrow.layers[0].table.lookup(1).tolist() == [1, 2]


def test_layers_that_share_their_own_optimizer_still_do_after_loading(tmp_path):
    shared, ids = keras.optimizers.Adam(0.1), keras.Input((), dtype="int64")
    model = keras.Model(ids, keras.layers.Add()([kv.KvEmbedding(1, optimizer=shared)(ids) for _ in range(2)]))
    model.compile("sgd", "mse")
    model.train_on_batch(KEYS, np.ones(6))
    loaded = through_archive(model, tmp_path)
    for each in (model, loaded):
        each.train_on_batch(KEYS, np.ones(6))
    assert loaded.layers[1].optimizer is loaded.layers[2].optimizer is not shared
    assert state_of(loaded.layers[2].table) == state_of(model.layers[2].table)
