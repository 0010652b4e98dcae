import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint.base import Share, TableInfo
from keras_kv_ckpt.checkpoint.directory import is_native, list_checkpoints, open_native
from keras_kv_ckpt.checkpoint.load import load_table
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.table.table import KvTable
from tests.checkpoint.helpers import ADAM, DIM, files, load, new_table, records, save, state, train

BLOCK = Layout(DIM, tuple(ADAM.slots)).block_rows(1)


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + 1])
def test_every_key_gets_its_own_row_back(tmp_path, size):
    table = new_table(range(size))
    save(Writer(tmp_path), table, step=7, metadata={"day": "lundi é", "rate": np.float32(0.5)})
    checkpoint = open_native(tmp_path)
    assert (checkpoint.step, checkpoint.metadata) == (7, {"day": "lundi é", "rate": 0.5})
    assert checkpoint.tables == {"t": TableInfo(size, DIM, tuple(ADAM.slots))}
    assert records(checkpoint.read("t")) == state(table)["rows"]
    assert state(load(checkpoint)) == state(table)
    np.testing.assert_array_equal(checkpoint.pool("t"), table.pool)


def test_extreme_keys_are_five_rows(tmp_path):
    table = new_table([-2, -1, 0, -(2**63), 2**63 - 1])
    loaded = load(save(Writer(tmp_path), table))
    assert len(loaded) == 5
    assert state(loaded) == state(table)


def test_waiting_keys_and_pending_gradients_are_saved(tmp_path):
    table = new_table([1, 1, 1, 2, 2, 3], min_count=3, mask_zero=True)
    table.accumulate(table.gradient(np.array([1, 9]), np.ones((2, DIM), np.float32)))
    checkpoint = save(Writer(tmp_path), table)
    assert [set(state(table)[section]) for section in ("rows", "waiting", "pending")] == [{1}, {2, 3}, {1, 9}]
    assert state(load(checkpoint)) == state(table)
    assert records(checkpoint.read_waiting("t", Share())) == state(table)["waiting"]
    assert checkpoint.tables["t"].mask_zero


def test_empty_sections_cost_no_file(tmp_path):
    checkpoint = save(Writer(tmp_path), {"empty": new_table(), "one": new_table([1])})
    assert files(Path(checkpoint.path)) == ["dense.bin", "manifest.json", "table-1.rows.worker-0.bin"]
    on_disk = sum(file.stat().st_size for file in Path(checkpoint.path).glob("*.bin"))
    assert checkpoint.nbytes == checkpoint.verify() == on_disk


def test_dense_arrays_keep_their_type_shape_and_order(tmp_path):
    dense = {
        "z/kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "half": np.array([1.5, -2], ml_dtypes.bfloat16),
        "eighth": np.array([1.5], ml_dtypes.float8_e4m3fn),
        "iterations": np.array(2**40),
        "seed": np.array([1, 2], ">u4"),
        "flag": np.array([True]),
        "nothing": np.empty((0, 3), np.float16),
        "metric": np.array(np.nan),
    }
    save(Writer(tmp_path), {}, dense=dense, trainable=["z/kernel", "half"])
    loaded = open_native(tmp_path).dense()
    assert list(loaded) == list(dense)
    for name, array in dense.items():
        assert (loaded[name].dtype.name, loaded[name].shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(loaded[name], array)


def test_a_table_takes_only_the_slots_that_it_asks_for(tmp_path):
    saved = new_table(range(1000))
    checkpoint, table = save(Writer(tmp_path), saved), KvTable(DIM)
    load_table(table, checkpoint, "t", slots={})
    assert table.slots == {}
    np.testing.assert_array_equal(table.lookup(range(1000)), saved.lookup(range(1000)))
    load_table(table, checkpoint, "t", slots={"accumulator": 0.25, "velocity": 0.0})
    for key, (_, slots, _, _) in records(table.items()).items():
        assert slots["accumulator"] == np.full(DIM, 0.25, np.float32).tobytes()
        if key < 3:
            assert slots["velocity"] == state(saved)["rows"][key][1]["velocity"]


def test_a_wrong_dim_or_name_leaves_the_table_alone(tmp_path):
    checkpoint, table = save(Writer(tmp_path), new_table([1])), new_table([5], dim=3)
    with pytest.raises(CheckpointError, match=r"has dim 4.*dim 3"):
        load_table(table, checkpoint, "t", slots={})
    with pytest.raises(CheckpointError, match=r"no table 'u'. Its tables: \['t'\]"):
        load_table(table, checkpoint, "u", slots={})
    assert table.keys().tolist() == [5]


def test_every_spelling_of_a_path_is_one_directory(tmp_path, monkeypatch):
    name = "modèle [v1] *"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(name)
    spellings = [name, f"./{name}/", f"~/{name}", tmp_path / name, f"file://{tmp_path}/{name}/", "link"]
    for step, spelling in enumerate(spellings):
        checkpoint = save(Writer(spelling), new_table([step]), step=step)
    for spelling in spellings:
        assert is_native(spelling)
        assert [each.step for each in list_checkpoints(spelling)] == list(range(len(spellings)))
        assert open_native(spelling).path == checkpoint.path
    for spelling in (checkpoint.path + "/", checkpoint.path + "/manifest.json"):
        assert is_native(spelling)
        assert open_native(spelling).id == checkpoint.id


def test_a_table_name_is_never_a_file_name(tmp_path):
    names = ["../../out", "/etc/x", "a\0b", "é/[*]", ""]
    tables = {name: new_table([number]) for number, name in enumerate(names)}
    checkpoint = save(Writer(tmp_path / "a" / "b"), tables)
    assert {str(file.parent) for file in tmp_path.rglob("*") if file.is_file()} == {checkpoint.path}
    reopened = open_native(checkpoint.path)
    assert [list(records(reopened.read(name))) for name in reopened.tables] == [[0], [1], [2], [3], [4]]


def test_a_full_checkpoint_can_be_renamed(tmp_path):
    table = new_table([1, 2])
    os.rename(save(Writer(tmp_path / "ckpt"), table).path, tmp_path / "release")
    assert is_native(tmp_path / "release")
    assert state(load(open_native(tmp_path / "release"))) == state(table)


def test_what_is_no_checkpoint(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    for path in (tmp_path, tmp_path / "absent", tmp_path / "manifest.json"):
        assert not is_native(path)
        assert list_checkpoints(path) == []
        with pytest.raises(CheckpointError, match="There is no checkpoint in"):
            open_native(path)
    with pytest.raises(CheckpointError, match=r"Cannot write .*manifest.json/ckpt-.*Not a directory"):
        save(Writer(tmp_path / "manifest.json"), new_table([1]))
    with pytest.raises(CheckpointError, match="Cannot open nonsense://x"):
        open_native("nonsense://x")


def test_step_is_a_label(tmp_path):
    writer, table = Writer(tmp_path), new_table([1])
    saved = [save(writer, table, step=step) for step in (5, 9, 5, 2)]
    assert open_native(tmp_path).id == saved[3].id
    assert open_native(tmp_path, step=5).id == saved[2].id
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 3. Its steps: \[5, 9, 5, 2\]"):
        open_native(tmp_path, step=3)


@pytest.mark.parametrize("metadata", [{"x": float("nan")}, {"x": object()}, [1]])
def test_metadata_must_be_json(tmp_path, metadata):
    with pytest.raises(ValueError, match="`metadata`"):
        save(Writer(tmp_path), new_table([1]), metadata=metadata)
    assert files(tmp_path) == []


def test_a_state_that_is_not_finite_is_never_committed(tmp_path):
    writer, table = Writer(tmp_path), new_table(range(2000))
    good = save(writer, table)
    with pytest.raises(CheckpointError, match="'kernel' holds NaN"):
        save(writer, table, dense={"kernel": np.array([np.inf], ml_dtypes.bfloat16)}, trainable=["kernel"])
    table.update([77], np.full((1, DIM), np.nan), ADAM)
    for incremental in (True, False):
        with pytest.raises(CheckpointError, match=r"Table 't' .* key 77 holds NaN"):
            save(writer, table, incremental)
    assert files(tmp_path) == [good.id]
    train(table, [1])  # its snapshot is closed


def test_reading_needs_neither_tensorflow_nor_numba(tmp_path):
    save(Writer(tmp_path), new_table([1, 2]), dense={"w": np.ones(3, ml_dtypes.bfloat16)})
    script = """
import sys
from keras_kv_ckpt.checkpoint.directory import open_native
from keras_kv_ckpt.checkpoint.rewrite import rewrite
copy = rewrite(open_native(sys.argv[1]), sys.argv[1])
heavy = {"numba", "tensorflow", "keras"} & set(sys.modules)
print(sum(map(len, copy.read("t"))), copy.dense()["w"].dtype, heavy)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "2 bfloat16 set()\n"
    )


@pytest.mark.parametrize("name", ["my ckpt", "modèle::[1] #?", "a%20b"])
def test_a_file_url_is_decoded(tmp_path, name):
    save(Writer((tmp_path / name).as_uri()), new_table([1]))
    assert [folder.name for folder in tmp_path.iterdir()] == [name]


def test_a_file_url_that_also_names_a_folder_as_it_stands_is_refused(tmp_path):
    save(Writer(tmp_path / "my%20runs" / "a"), new_table([1]))
    for run in ("a", "b"):
        with pytest.raises(CheckpointError, match="my%20runs exists"):
            Writer((tmp_path / "my runs" / run).as_uri())
