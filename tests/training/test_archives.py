"""`.keras` files of models with tables, whose weights are read and written inside the archive."""

import io
import zipfile

import h5py
import keras
import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.training import archives
from tests.memory import peak_bytes

WEIGHTS = "model.weights.h5"


def model_with(size, dim=4, **options):
    model = keras.Sequential([keras.Input((), dtype="int64"), kv.KvEmbedding(dim, **options)])
    model.layers[0].table.upsert(np.arange(size), np.arange(size, dtype="float32")[:, None].repeat(dim, 1))
    return model


def assert_holds(model, size):
    table = model.layers[0].table
    assert len(table) == size
    assert (table.lookup(np.arange(size)) == np.arange(size)[:, None]).all()


def test_no_route_holds_the_file_in_memory(tmp_path):
    model, fresh, path = model_with(130_000, 256), model_with(0, 256), tmp_path / "my [é] model.keras"
    assert peak_bytes(lambda: model.save(path)) < path.stat().st_size / 2
    assert peak_bytes(lambda: keras.models.load_model(path)) < path.stat().st_size / 2
    assert peak_bytes(lambda: fresh.load_weights(path)) < path.stat().st_size / 2
    assert_holds(fresh, 130_000)


def test_the_archive_is_an_ordinary_one_and_loads_when_packed_anew(tmp_path):
    model_with(1000).save(tmp_path / "model.keras")
    with (
        zipfile.ZipFile(tmp_path / "model.keras") as archive,
        zipfile.ZipFile(tmp_path / "packed.keras", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        with h5py.File(io.BytesIO(archive.read(WEIGHTS))) as weights:
            assert weights["layers/kv_embedding/vars/rows-0-values"].shape == (1, 1000, 4)
        for name in archive.namelist():
            packed.writestr(name, archive.read(name))
    assert_holds(keras.models.load_model(tmp_path / "packed.keras"), 1000)


def test_assets_come_along(tmp_path):
    words = keras.layers.StringLookup()
    words.adapt(["a", "a", "b"])
    model = keras.Sequential([keras.Input((), dtype="string"), words, model_with(3).layers[0]])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded(keras.ops.array(["b", "a"]))[:, 0].numpy().tolist() == [2, 1]


def test_a_flipped_bit_is_found_before_any_row_is_replaced(tmp_path):
    model_with(50_000).save(path := tmp_path / "model.keras")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    model = model_with(3)
    for load in (keras.models.load_model, model.load_weights):
        with pytest.raises(zipfile.BadZipFile, match="CRC"):
            load(path)
    assert_holds(model, 3)


@pytest.mark.parametrize("error", [OSError("No space left"), KeyboardInterrupt()], ids=["disk", "ctrl-c"])
def test_a_failed_save_raises_its_cause_and_leaves_nothing_that_loads(tmp_path, monkeypatch, error):
    def write(window, buffer):
        if len(buffer) > 100_000:
            raise error
        return stock(window, buffer)

    model, path, stock = model_with(50_000), tmp_path / "model.keras", archives._Window.write
    with monkeypatch.context() as patch:
        patch.setattr(archives._Window, "write", write)
        with pytest.raises(type(error)) as caught:
            model.save(path)
    assert caught.value is error
    with pytest.raises(OSError, match="open file"):
        keras.models.load_model(path)
    model.save(path)
    assert_holds(keras.models.load_model(path), 50_000)


def test_models_without_tables_go_the_way_of_keras(tmp_path, monkeypatch):
    model_with(3).save(path := tmp_path / "model.keras")
    for name in ("_reading", "_writing"):
        monkeypatch.setattr(archives, name, lambda *arguments: opened.append(arguments))
    model, opened = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), []
    model.save(path)
    model.load_weights(path)
    assert (keras.models.load_model(path).get_weights()[0] == model.get_weights()[0]).all()
    assert not opened
