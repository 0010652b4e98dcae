import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.rows import chunk_rows
from tests.checkpointing.models import (
    BATCH,
    Subclassed,
    X,
    Y,
    assert_same,
    damage,
    make_model,
    sorted_rows,
    state_of,
    table_of,
)


def train(model, batches):
    for i in batches:
        part = slice(i % 6 * BATCH, (i % 6 + 1) * BATCH)
        model.train_on_batch(X[part], Y[part])
    return model


def eager_model(optimizer="adam", **args):
    return make_model(optimizer, run_eagerly=True, **args) if optimizer else make_model(None, **args)


def two_optimizers():
    by_path = keras.optimizers.OptimizerMap(
        keras.optimizers.SGD(momentum=0.9), {".*embeddings": keras.optimizers.Adam()}
    )
    return keras.optimizers.MultiOptimizer(by_path)


@pytest.mark.parametrize(
    "optimizer",
    [
        keras.optimizers.Adam,
        lambda: keras.optimizers.Nadam(keras.optimizers.schedules.CosineDecay(0.1, 10)),
        lambda: keras.optimizers.Adagrad(0.1, gradient_accumulation_steps=3),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(), dynamic_growth_steps=3),
        two_optimizers,
    ],
)
def test_training_goes_on_in_a_newly_compiled_model_as_if_unbroken(tmp_path, optimizer):
    model = train(eager_model(optimizer(), dropout=0.5), range(5))
    assert kv.save(model, tmp_path, metadata={"day": 3}).step == 5
    other = eager_model(optimizer(), dropout=0.5)
    checkpoint = kv.restore(other, tmp_path)
    assert (checkpoint.step, checkpoint.metadata) == (5, {"day": 3})
    assert_same(train(other, range(5, 10)), train(model, range(5, 10)))
    assert kv.save(other, tmp_path).step == 10


def test_an_uncompiled_model_gets_rows_without_slots_and_the_same_unseen_rows(tmp_path):
    model = train(eager_model(), range(2))
    kv.save(model, tmp_path)
    other = make_model(None)
    kv.restore(other, tmp_path)
    assert not table_of(other).slots
    ids = np.append(X, [12345, -1])
    np.testing.assert_array_equal(other(ids), model(ids))


def test_the_step_counts_on_across_compile_and_stale_slots_are_not_restored(tmp_path):
    model = train(eager_model(), range(3))
    model.compile("adam", "mse", run_eagerly=True)
    assert kv.save(model, tmp_path).step == 3
    other = eager_model()
    kv.restore(other, tmp_path)
    assert_same(train(other, range(2)), train(model, range(2)))
    assert kv.save(other, tmp_path).step == 5


def test_going_back_to_before_the_first_step_resets_the_optimizer(tmp_path):
    model = eager_model("adagrad")
    kv.save(model, tmp_path)
    expected = state_of(train(model, range(2)))
    kv.save(model, tmp_path)
    kv.restore(model, tmp_path, step=0)
    assert len(table_of(model)) == 0
    assert_same(train(model, range(2)), expected)


def test_saving_leaves_the_slots_of_a_custom_loop_alone(tmp_path):
    model, optimizer = make_model("sgd"), keras.optimizers.Adam()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        before = state_of(model)
        checkpoint = kv.save(model, tmp_path)
        assert_same(model, before)
    assert (checkpoint.step, checkpoint.tables["ids"].slots) == (2, ("momentum", "velocity"))


def test_slots_that_keras_has_loaded_are_saved_with_their_optimizer(tmp_path):
    model = train(eager_model(), range(3))
    model.save(tmp_path / "model.keras")
    kv.save(keras.saving.load_model(tmp_path / "model.keras"), tmp_path / "ckpt")
    other = eager_model()
    kv.restore(other, tmp_path / "ckpt")
    np.testing.assert_equal(state_of(other)["tables"], state_of(model)["tables"])


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.ids, self.out = kv.KvEmbedding(4), keras.layers.Dense(1)
        self.for_rows = keras.optimizers.Adam(0.1)

    def call(self, ids):
        return self.out(self.ids(ids))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0])[:, 0] - data[1]) ** 2)
        rows, dense = tape.gradient(loss, [self.ids.trainable_weights, self.out.trainable_weights])
        self.for_rows.apply(rows, self.ids.trainable_weights)
        self.optimizer.apply(dense, self.out.trainable_weights)
        return {"loss": loss}


@pytest.mark.parametrize("kind", [Subclassed, TwoOptimizers])
def test_unnamed_layers_match_by_position_and_every_optimizer_is_restored(tmp_path, kind):
    model, other = kind(), kind()
    for each in model, other:
        each.compile("rmsprop", "mse", run_eagerly=True)
    kv.save(train(model, range(3)), tmp_path)
    with pytest.raises(kv.CheckpointError, match=r"^The model is not built"):
        kv.restore(other, tmp_path)
    other(X)
    kv.restore(other, tmp_path)
    assert_same(train(other, range(2)), train(model, range(2)))


def test_tables_of_one_name_get_their_paths_and_a_shared_one_is_saved_once(tmp_path):
    def build():
        shared, ids = kv.KvEmbedding(2, name="shared"), keras.Input((), dtype="int64")
        towers = []
        for name in "left", "right":
            own = keras.Input((), dtype="int64")
            towers.append(keras.Model(own, kv.KvEmbedding(2, name="ids")(own) + shared(own), name=name))
        return keras.Model(ids, towers[0](ids) * towers[1](ids))

    model, other = build(), build()
    table_of(model.get_layer("right")).upsert([1], [[3, 4]])
    rows = {name: table.rows for name, table in kv.save(model, tmp_path).tables.items()}
    assert rows == {"left/ids": 0, "shared": 0, "right/ids": 1}
    kv.restore(other, tmp_path)
    np.testing.assert_array_equal(other(np.arange(3)), model(np.arange(3)))


def test_a_restored_normalization_layer_uses_the_saved_statistics(tmp_path):
    def build(data):
        layer = keras.layers.Normalization()
        layer.adapt(data)
        model = keras.Sequential([keras.Input((1,)), layer])
        return model, model.predict(Y[:, None], verbose=0)

    (model, expected), (other, _) = build(Y[:, None]), build(Y[:, None] * 5)
    kv.save(model, tmp_path)
    kv.restore(other, tmp_path)
    np.testing.assert_array_equal(other.predict(Y[:, None], verbose=0), expected)


def frozen_table():
    model = make_model(None, table={"trainable": False})
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_model(name="users"), "'users' was not saved; the model has no table 'ids'.*warm_start"),
        (
            lambda: make_model(dim=5),
            r"dim=5, but was saved with 4.*\(5, 1\), but was saved as float32 \(4, 1\)",
        ),
        (lambda: make_model(table={"mask_zero": True}), "mask_zero=True"),
        (lambda: make_model("adamax"), "is Adamax, but was Adam.*before `compile`"),
        (lambda: make_model(keras.optimizers.Adam(amsgrad=True)), "options have changed"),
        (frozen_table, r"trains other weights than it did: \['ids'\]"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, build, message):
    checkpoint = kv.save(train(eager_model(), range(1)), tmp_path)
    other = build()
    before = other(X)
    with pytest.raises(kv.CheckpointError, match=f"{checkpoint.id} does not fit.*{message}"):
        kv.restore(other, tmp_path)
    np.testing.assert_array_equal(other(X), before)


def test_no_checkpoint_and_a_foreign_one_are_told_apart(tmp_path):
    model = train(eager_model(), range(1))
    with pytest.raises(kv.CheckpointError, match="no checkpoint in"):
        kv.restore(model, tmp_path / "absent")
    kv.write_checkpoint(kv.save(model, tmp_path / "ours"), tmp_path / "theirs", "tfra")
    with pytest.raises(kv.CheckpointError, match=r"'tfra'\. Load it with `kv\.warm_start`"):
        kv.restore(model, tmp_path / "theirs")


def test_after_a_failed_restore_no_table_can_be_used_until_one_succeeds(tmp_path):
    model = Subclassed()
    model.compile("adam", "mse", run_eagerly=True)
    whole, expected = kv.save(train(model, range(1)), tmp_path), state_of(model)
    file = damage(kv.save(train(model, range(1)), tmp_path))  # the second table's
    with pytest.raises(kv.CheckpointError, match=file.name):
        kv.restore(model, tmp_path)
    for use in (
        lambda: model.ids.table.lookup([1]),
        lambda: train(model, [0]),
        lambda: kv.save(model, tmp_path),
    ):
        with pytest.raises(kv.CheckpointError, match=r"unusable, because restoring .* did not finish"):
            use()
    kv.restore(model, whole.path)
    assert_same(model, expected)


def test_tables_around_the_chunk_size_come_back_bit_for_bit(tmp_path):
    size, random = chunk_rows(256), np.random.default_rng(0)
    for rows in 0, 1, size - 1, size, size + 1, 2 * size + 1:
        layer, other = kv.KvEmbedding(256), kv.KvEmbedding(256)
        keys, values = np.arange(rows) - 5, random.normal(size=(rows, 256)).astype("float32")
        layer.table.upsert(keys, values)
        kv.save(layer, tmp_path / str(rows))
        kv.restore(other, tmp_path / str(rows))
        assert len(other.table) == rows
        np.testing.assert_array_equal(other.table.lookup(keys), values)


def test_extreme_ids_are_independent_rows_and_waiting_keys_keep_their_count(tmp_path):
    ids = np.array([-2, -1, 0, -(2**63), 2**63 - 1])
    model, other = (eager_model(table={"min_count": 3}) for _ in range(2))
    model.train_on_batch(np.tile(ids, 2), np.ones(10))
    kv.save(model, tmp_path)
    kv.restore(other, tmp_path)
    assert len(table_of(other)) == 0
    other.train_on_batch(ids, np.arange(5.0))
    kv.save(other, tmp_path)
    kv.restore(model, tmp_path)
    assert table_of(model).contains(ids).all()
    assert len(np.unique(table_of(model).lookup(ids), axis=0)) == 5


def large_model():
    model = eager_model()
    table_of(model).upsert(np.arange(5000), np.ones((5000, 4)))
    return model


def test_every_step_of_a_chain_restores_to_the_live_state_and_a_rollback_branches(tmp_path):
    model, states, saved = large_model(), {}, []
    for step in range(1, 14):
        model.train_on_batch(np.array([1, 2] if step == 3 else [1, 1]), np.zeros(2))
        saved.append(kv.save(model, tmp_path, incremental=True))
        states[step] = state_of(model)
    assert [len(checkpoint.chain) for checkpoint in saved] == list(range(13))
    other = eager_model()
    for step in 13, 11, 10, 4, 3, 1, 2:
        kv.restore(other, tmp_path, step=step)
        assert_same(other, states[step])
    other.train_on_batch(np.array([7]), np.zeros(1))
    assert kv.save(other, tmp_path, incremental=True).parent == saved[1].id
    kv.restore(model, tmp_path)
    assert_same(model, other)


def test_an_increment_holds_only_trained_ids_and_none_after_inference(tmp_path):
    model = large_model()
    model.train_on_batch(np.array([1]), np.zeros(1))
    first = kv.save(model, tmp_path)
    model.train_on_batch(np.array([2]), np.zeros(1))
    second = kv.save(model, tmp_path, incremental=True)
    assert sorted_rows(rows for rows, _ in second.changes("ids", since=first))["keys"].tolist() == [2]
    model.evaluate(X, Y, verbose=0)
    model.predict(np.arange(4990, 5010), verbose=0)
    third = kv.save(model, tmp_path, incremental=True)
    assert third.parent == second.id
    assert not any(len(rows) or len(removed) for rows, removed in third.changes("ids", since=second))


def test_a_non_finite_weight_and_bad_arguments_save_nothing(tmp_path):
    model = make_model()
    with pytest.raises(ValueError, match="`metadata` may hold only"):
        kv.save(model, tmp_path, metadata={"model": model})
    with pytest.raises(TypeError, match="must be a Keras model"):
        kv.save(tmp_path, model)
    model.layers[-1].bias.assign([np.nan])
    with pytest.raises(kv.CheckpointError, match="bias' holds NaN"):
        kv.save(model, tmp_path)
    assert kv.list_checkpoints(tmp_path) == []


def test_saving_and_restoring_keep_no_table_alive(tmp_path):
    model = train(eager_model(), range(1))
    kv.restore(model, kv.save(model, tmp_path).path)
    table = weakref.ref(table_of(model))
    del model
    gc.collect()
    assert table() is None
