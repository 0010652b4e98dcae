import keras
import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.formats import ownership
from keras_kv_ckpt.formats.writing import FORMATS
from keras_kv_ckpt.table import rows as chunking
from keras_kv_ckpt.table.rows import Rows
from tests.formats.builders import (
    SAMPLES,
    BundleBuilder,
    Source,
    assert_rows,
    easyrec_fixed,
    load,
    rows_of,
    shuffled,
    tfra_pair,
)

KEYS = range(0, 900, 7)


def model_of(name, optimizer="adam", dim=4, **options):
    layer = kv.KvEmbedding(dim, name=name, **options)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(optimizer, "mse")
    return model, layer.table


def rows_in(table):
    rows = Rows.concatenate(list(table.items()))
    return rows[np.argsort(rows.keys)]


@pytest.mark.parametrize("format", FORMATS)
def test_rows_and_slots_arrive_from_each_format(tmp_path, format):
    kv.write_checkpoint(Source(users=KEYS), tmp_path, format)
    model, table = model_of("users")
    kv.warm_start(model, tmp_path)
    assert_rows(rows_in(table), KEYS, momentum=1, velocity=2)


def test_a_tfra_layer_goes_on_training_under_its_name():
    model, table = model_of("user_emb", dim=8)
    kv.warm_start(model, SAMPLES / "tfra-fs-adam")
    saved = load(SAMPLES / "tfra-fs-adam", "user_emb")
    np.testing.assert_array_equal(model(saved.keys), saved.values)
    model.train_on_batch(saved.keys[:1], saved.values[:1])  # no gradient, so the moments only decay
    np.testing.assert_allclose(
        rows_in(table).slots["momentum"][0], 0.9 * saved.slots["momentum"][0], rtol=1e-5
    )


def test_a_table_is_chosen_by_name_and_given_its_dim(tmp_path):
    easyrec_fixed(tmp_path, "input_layer__item__embedding_weights", 9)
    easyrec_fixed(tmp_path, "unwanted", 9)
    model, table = model_of("items", "sgd")
    saved = "input_layer/item/embedding_weights:0"
    kv.warm_start(model, tmp_path, tables={"items": saved}, dim={saved: 4})
    assert_rows(rows_in(table), range(9))


def test_a_key_without_a_slot_row_gets_the_optimizers_initial_value(tmp_path):
    BundleBuilder().unit("e", [1, 2], freqs=lambda keys: keys * 5).unit("e/Adagrad", [1], salt=1).save(
        tmp_path / "m"
    )
    model, table = model_of("e", keras.optimizers.Adagrad(initial_accumulator_value=0.5))
    kv.warm_start(model, tmp_path)
    assert rows_in(table).slots["accumulator"].tolist() == [rows_of([1], salt=1)[0].tolist(), [0.5] * 4]
    assert table.counts([1, 2]).tolist() == [5, 10]


@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("clear", [True, False])
def test_slots_in_another_order_find_their_rows(tmp_path, monkeypatch, clear, mask_zero):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 1000)
    tfra_pair(tmp_path, "t", shuffled(KEYS))
    tfra_pair(tmp_path, "t_Adam_m", KEYS[::-1], salt=1)
    tfra_pair(tmp_path, "t_Adam_v", range(-5, 1000), salt=2)  # with keys that the table lacks
    model, table = model_of("t", mask_zero=mask_zero)
    kv.warm_start(model, tmp_path, dim=4, clear=clear)
    assert_rows(rows_in(table), KEYS[mask_zero:], momentum=1, velocity=2)


@pytest.mark.parametrize("file", ["t", "t_Adam_v"])
@pytest.mark.parametrize("fault", ["duplicate", "NaN"])
def test_a_fault_in_rows_or_in_a_slot_leaves_the_table_unusable(tmp_path, file, fault):
    for name, keys in {"t": [1, 2, 3], "t_Adam_m": [3, 2, 1], "t_Adam_v": [2, 3, 1]}.items():
        tfra_pair(tmp_path, name, [*keys, 2] if (name, fault) == (file, "duplicate") else keys)
    if fault == "NaN":
        np.full((3, 4), np.nan, np.float32).tofile(next(tmp_path.glob(f"{file}_mht*-values")))
    model, table = model_of("t")
    with pytest.raises(kv.CheckpointError, match=fault):
        kv.warm_start(model, tmp_path, dim=4)
    with pytest.raises(kv.CheckpointError, match="unusable"):
        table.lookup([1])


def test_filtered_keys_go_on_counting(tmp_path):
    BundleBuilder().unit("e", [1], freqs=lambda keys: keys * 0 + 2, filtered=[7]).save(tmp_path / "m")
    model, table = model_of("e", "sgd", min_count=3)
    kv.warm_start(model, tmp_path)
    model.train_on_batch(np.array([7, 8]), np.ones((2, 4)))
    assert table.contains([7, 8]).tolist() == [True, False]


def test_coalesced_children_merge_into_one_table(tmp_path):
    BundleBuilder().hash_table("user", [1, 2]).hash_table("item", [2, 3]).save(tmp_path / "m")
    model, table = model_of("shared")
    for index, child in enumerate(["user", "item"]):
        kv.warm_start(
            model, tmp_path, tables={"shared": child}, key_map=ownership.coalesced(index), clear=False
        )
    rows = rows_in(table)
    assert rows.keys.tolist() == [1, 2, 2**52 + 2, 2**52 + 3]
    np.testing.assert_array_equal(rows.values, rows_of([1, 2, 2, 3]))


OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(momentum=0.9),
    "adam": keras.optimizers.Adam,
    "rmsprop": lambda: keras.optimizers.RMSprop(momentum=0.9),
    "adamax": keras.optimizers.Adamax,
    "adagrad": keras.optimizers.Adagrad,
    "ftrl": keras.optimizers.Ftrl,
    "adadelta": keras.optimizers.Adadelta,
    "lion": keras.optimizers.Lion,
}


def save_trained(optimizer, path):
    model, _ = model_of("t", OPTIMIZERS[optimizer]())
    model.train_on_batch(np.array([7, 8]), np.ones((2, 4)))
    kv.save(model, path)
    return kv.open_checkpoint(path)


@pytest.mark.parametrize("format", ["keras-kv-ckpt", "tfra", "parquet"])
@pytest.mark.parametrize(
    ("writer", "slots"),
    [
        ("sgd", ["momentum"]),
        ("adam", ["momentum", "velocity"]),
        ("rmsprop", ["velocity", "momentum"]),
        ("adamax", ["momentum", "norm"]),
        ("adagrad", ["accumulator"]),
        ("ftrl", ["accumulator", "linear"]),
        ("adadelta", ["accumulated_grad", "accumulated_delta_var"]),
    ],
)
def test_slots_without_an_owner_go_only_to_their_kind_of_optimizer(tmp_path, format, writer, slots):
    kv.write_checkpoint(Source(slots, t=[1, 2]), tmp_path, format)
    for name, optimizer in OPTIMIZERS.items():
        report = kv.warm_start(model_of("t", optimizer())[0], tmp_path)
        assert report.loaded[1:] == tuple(f"t:{slot}" for slot in slots if name == writer)


def test_unknown_slots_do_not_stand_in_the_way(tmp_path):
    kv.write_checkpoint(Source(["mine", "momentum", "velocity"], t=[1, 2]), tmp_path)
    report = kv.warm_start(model_of("t", keras.optimizers.Adam(amsgrad=True))[0], tmp_path)
    assert (report.loaded, report.unused) == (("t", "t:momentum", "t:velocity"), ("t:mine",))


def test_lions_slot_is_not_written_as_another_optimizers(tmp_path):
    lion, sgd = (save_trained(name, tmp_path / name) for name in ("lion", "sgd"))
    for format in ("tfra", "tfra-tf1", "deeprec", "easyrec"):
        with pytest.raises(kv.CheckpointError, match="`slots=False`"):
            kv.write_checkpoint(lion, tmp_path / format, format)
        kv.write_checkpoint(lion, tmp_path / format, format, slots=False)
    assert kv.write_checkpoint(sgd, tmp_path / "out", "tfra").table("t").slots == ("momentum",)
