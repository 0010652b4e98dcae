import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.keys import as_keys
from tests.formats.builders import SAMPLES, assert_rows, load, read_all, rows_of

SOURCE = SAMPLES / "tfra-fs-adam"


def write(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return path


def test_pyarrow_reads_what_we_write(tmp_path):
    kv.write_checkpoint(kv.open_checkpoint(SOURCE), tmp_path, "parquet", shards=3)
    table, rows = pq.read_table(tmp_path / "user_emb").sort_by("key"), load(SOURCE, "user_emb")
    assert table.column_names == ["key", "vector", "slot_momentum", "slot_velocity"]
    assert table["vector"].type.list_size == 8
    assert (table["key"].to_pylist(), table["vector"].to_pylist()) == (
        rows.keys.tolist(),
        rows.values.tolist(),
    )


def test_one_table_can_be_one_file(tmp_path):
    source, file = kv.open_checkpoint(SOURCE), tmp_path / "vectors.parquet"
    (tmp_path / "other.txt").touch()
    kv.write_checkpoint(source, file, "parquet", tables=["user_emb"])
    with pytest.raises(FileExistsError):
        kv.write_checkpoint(source, file, "parquet", tables=["user_emb_2"])
    written = kv.write_checkpoint(source, file, "parquet", tables=["user_emb_2"], overwrite=True)
    assert (list(written.tables), written.step) == (["user_emb_2"], 4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other.txt", "vectors.parquet"]


def test_overwriting_spares_other_parquet_files(tmp_path):
    clicks = write(tmp_path / "clicks.parquet", user=[1], item=[2])
    written = kv.write_checkpoint(kv.open_checkpoint(SOURCE), tmp_path, "parquet", overwrite=True)
    assert list(written.tables) == ["user_emb", "user_emb_2"]
    assert pq.read_table(clicks).to_pydict() == {"user": [1], "item": [2]}


def test_a_file_is_not_replaced_by_some_of_its_columns(tmp_path):
    file = write(tmp_path / "items.parquet", id=[1], embedding=[[1.0]], title=["a"])
    with pytest.raises(kv.CheckpointError, match="holds the source"):
        kv.write_checkpoint(kv.open_checkpoint(file), file, "parquet", overwrite=True)
    assert "title" in pq.read_schema(file).names


def test_a_frame_of_ids_and_lists_is_a_table(tmp_path):
    write(
        tmp_path / "items.parquet",
        item_id=pa.array([3, 1, 2], pa.int32()),
        factors=rows_of([3, 1, 2]).tolist(),
    )
    assert_rows(load(tmp_path / "items.parquet", "items"), [1, 2, 3])


def test_string_ids_become_the_keys_that_the_layer_makes(tmp_path):
    rows = load(write(tmp_path / "t.parquet", id=["é"], title=["x"], embedding=[[1.0, 2.0]]), "t")
    assert (rows.keys.tolist(), rows.values.tolist()) == (as_keys(["é"]).tolist(), [[1, 2]])


def test_a_folder_of_parts_is_one_table(tmp_path):
    for number, keys in enumerate(([1, 2], [3])):
        write(
            tmp_path / "users.parquet" / f"part-0000{number}-c000.snappy.parquet",
            id=keys,
            v=rows_of(keys).tolist(),
        )
    (tmp_path / "users.parquet" / "_SUCCESS").touch()
    for path in (tmp_path, tmp_path / "users.parquet"):
        assert_rows(read_all(kv.open_checkpoint(path), "users"), [1, 2, 3])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1], "b": [2], "v": [[1.0]]}, "needs one column of integers or strings"),
        ({"key": [1.0], "v": [[1.0]]}, "needs one column of integers or strings"),
        ({"key": [1], "v": [1.0]}, "needs one column of lists of floats"),
        ({"key": [1, None], "v": [[1.0], [1.0]]}, "nulls in the column 'key'"),
        ({"key": [1, 2], "v": [[1.0], [None]]}, "nulls in the column 'v'"),
        ({"key": [1, 2, 3], "v": [[1.0, 2.0], [1.0], [1.0, 2.0, 3.0]]}, "a vector of 1 numbers"),
        ({"key": [1, 1], "v": [[1.0], [2.0]]}, "Key 1 is a duplicate"),
    ],
)
def test_what_is_no_table_is_refused(tmp_path, columns, message):
    with pytest.raises(kv.CheckpointError, match=message):
        load(write(tmp_path / "t.parquet", **columns), "t")


def test_damage_is_found(tmp_path):
    kv.write_checkpoint(kv.open_checkpoint(SOURCE), tmp_path, "parquet", shards=3, tables=["user_emb"])
    file = tmp_path / "user_emb" / "part-00001.parquet"
    content, row = file.read_bytes(), np.float32(pq.read_table(file)["vector"][0].as_py()).tobytes()
    for damaged in (content.replace(row, row[::-1]), content[:-1]):
        file.write_bytes(damaged)
        with pytest.raises(kv.CheckpointError, match=r"part-00001\.parquet is damaged"):
            kv.open_checkpoint(tmp_path).verify()
    file.unlink()
    with pytest.raises(kv.CheckpointError, match=r"Part 1 of the 3 .* is missing"):
        kv.open_checkpoint(tmp_path)


def test_a_persons_age_is_not_the_rows(tmp_path):
    file = write(
        tmp_path / "users.parquet", user=[1, 2], vector=[[1.0], [2.0]], age=[35, None], count=[-1, 0]
    )
    rows = load(file, "users")
    assert (rows.keys.tolist(), rows.counts, rows.ages) == ([1, 2], None, None)
