import keras
import numpy as np
import pytest

import keras_kv_ckpt as kv
from tests.checkpointing.models import X, Y, damage, make_model, sorted_rows, table_of

KEYS = np.unique(X)


def new(optimizer="adam", **args):
    return make_model(optimizer, run_eagerly=True, **args)


def rows_of(model, name="ids"):
    return sorted_rows(table_of(model, name).items())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = new()
    for _ in range(3):
        model.train_on_batch(X, Y)
    return model, kv.save(model, tmp_path_factory.mktemp("source")).directory


def test_rows_slots_counts_weights_and_unseen_rows_are_taken_over(source):
    old, path = source
    model = new(keras.optimizers.Adam(amsgrad=True))
    table_of(model).upsert([5], np.ones((1, 4)))
    report = kv.warm_start(model, path)
    np.testing.assert_equal(rows_of(model), rows_of(old) | {"velocity_hat": np.zeros((len(KEYS), 4))})
    np.testing.assert_array_equal(model(np.append(X, 5)), old(np.append(X, 5)))
    assert (report.rows, report.missing, report.unused) == ({"ids": len(KEYS)}, ("ids:velocity_hat",), ())
    assert f"loaded:  ids ({len(KEYS)} rows), ids:momentum, ids:velocity, weights/dense" in str(report)
    assert int(model.optimizer.iterations) == 0

    model.train_on_batch(np.array([5]), np.zeros(1))
    kept = rows_of(model)
    np.testing.assert_array_equal(kept["momentum"][kept["keys"] != 5], rows_of(old)["momentum"])


@pytest.mark.parametrize(
    ("optimizer", "slots"),
    [
        (keras.optimizers.Adagrad, {"accumulator": 0.1}),
        (lambda: keras.optimizers.SGD(momentum=0.9), {"momentum": 0}),
    ],
)
def test_another_optimizer_starts_with_its_own_slots(source, optimizer, slots):
    model = new(optimizer())
    assert kv.warm_start(model, source[1]).unused == ("ids:momentum", "ids:velocity")
    assert list(table_of(model).slots) == list(slots)
    for slot, initial in slots.items():
        assert (rows_of(model)[slot] == np.float32(initial)).all()


def test_warm_started_slots_survive_a_save_before_the_first_step(source, tmp_path):
    model, other = new(), new()
    kv.warm_start(model, source[1])
    kv.save(model, tmp_path)
    kv.restore(other, tmp_path)
    np.testing.assert_equal(rows_of(other), rows_of(source[0]))


def two_tables():
    ids = keras.Input((), dtype="int64")
    rows = [kv.KvEmbedding(4, name="users")(ids), kv.KvEmbedding(2, name="ids")(ids)]
    return keras.Model(ids, keras.layers.Dense(1, name="head")(keras.layers.concatenate(rows)))


def test_tables_are_renamed_and_the_rest_is_reported(source, caplog):
    model = two_tables()
    report = kv.warm_start(model, source[1], tables={"users": "ids"})
    np.testing.assert_array_equal(table_of(model, "users").lookup(KEYS), table_of(source[0]).lookup(KEYS))
    assert (report.loaded, report.missing) == (
        ("users",),
        ("ids", "weights/head/kernel", "weights/head/bias"),
    )
    assert "no table of the same name and dim for ids" in caplog.text


def test_a_named_layer_is_found_at_another_depth(tmp_path):
    old, inner, ids = two_tables(), two_tables(), keras.Input((), dtype="int64")
    kv.save(old, tmp_path)
    model = keras.Model(ids, inner(ids) * 2)
    assert kv.warm_start(model, tmp_path).missing == ()
    np.testing.assert_array_equal(model(X), old(X) * 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, kv.CheckpointError, "Nothing in .* matches"),
        ({"tables": {"users": "absent"}}, kv.CheckpointError, r"no table 'absent'. Its tables: \['ids'\]"),
        ({"tables": {"absent": "ids"}}, ValueError, "among the model's tables"),
        ({"tables": {"users": "ids"}, "key_map": 3}, ValueError, "must be a function"),
        ({"tables": {"users": "ids"}, "key_map": lambda keys: keys[1:]}, ValueError, "one key for each"),
        ({"tables": {"users": "ids"}, "key_map": np.abs}, kv.CheckpointError, "maps several keys"),
        (
            {"tables": {"users": "ids"}, "key_map": np.abs, "clear": False},
            kv.CheckpointError,
            "maps several keys",
        ),
    ],
)
def test_a_mistake_raises_and_leaves_the_table_as_it_was(source, arguments, error, message):
    model = make_model(name="users")
    table_of(model, "users").upsert([5], np.ones((1, 4)))
    with pytest.raises(error, match=message):
        kv.warm_start(model, source[1], **arguments)
    assert table_of(model, "users").keys().tolist() == [5]


def test_mapped_keys_are_merged_into_the_live_rows_as_just_updated(source):
    model = new()
    model.train_on_batch(np.array([5, KEYS[0] + 1]), np.ones(2))
    model.train_on_batch(np.array([6]), np.ones(1))
    before, unseen = table_of(model).lookup([5, 6]), table_of(model).lookup([9])
    kv.warm_start(model, source[1], key_map={"ids": lambda keys: keys + 1}, clear=False)
    table, rows = table_of(model), rows_of(model)
    assert (len(table), table.clock, rows["ages"].sum()) == (len(KEYS) + 2, 2, 1)
    np.testing.assert_array_equal(table.lookup([5, 6, 9]), np.concatenate([before, unseen]))
    merged = np.isin(rows["keys"], KEYS + 1)
    for column in "values", "momentum", "counts":
        np.testing.assert_array_equal(rows[column][merged], rows_of(source[0])[column])


def test_waiting_keys_keep_their_counts(tmp_path):
    old, model = (new(table={"min_count": 3}) for _ in range(2))
    old.train_on_batch(np.array([7, 7]), np.ones(2))
    kv.save(old, tmp_path)
    kv.warm_start(model, tmp_path)
    assert (len(table_of(model)), table_of(model).counts([7]).tolist()) == (0, [2])


@pytest.mark.parametrize("format", ["tfra", "parquet"])
def test_a_foreign_checkpoint(source, tmp_path, format):
    kv.write_checkpoint(kv.open_checkpoint(source[1]), tmp_path / "foreign", format)
    model = new()
    assert kv.warm_start(model, tmp_path / "foreign").loaded == ("ids", "ids:momentum", "ids:velocity")
    for column in "keys", "values", "velocity":
        np.testing.assert_array_equal(rows_of(model)[column], rows_of(source[0])[column])


def test_damage_leaves_the_table_unusable(source, tmp_path):
    file, model = damage(kv.save(source[0], tmp_path)), new()
    with pytest.raises(kv.CheckpointError, match=file.name):
        kv.warm_start(model, tmp_path)
    with pytest.raises(kv.CheckpointError, match="unusable"):
        model(X)


def test_a_model_that_is_not_built_is_not_left_without_its_dense_weights(source):
    model = keras.Sequential([kv.KvEmbedding(4, name="ids"), keras.layers.Dense(1)])
    with pytest.raises(ValueError, match="Call it on a batch first"):
        kv.warm_start(model, source[1])
