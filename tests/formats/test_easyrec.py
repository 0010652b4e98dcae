import os

import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.storage import locate
from keras_kv_ckpt.formats.arrays import Array
from tests.formats.builders import (
    EXTREMES,
    BundleBuilder,
    assert_rows,
    easyrec_fixed,
    easyrec_table,
    easyrec_variable,
    load,
    read_all,
    rows_of,
)

USERS = "input_layer/user_id_embedding/embedding_weights"
KEYS = [*EXTREMES, *range(5, 200)]


@pytest.fixture
def parts(tmp_path):
    BundleBuilder(step=3).save(tmp_path / "model.ckpt-3")
    return tmp_path / "model.ckpt-3-embedding"


def part(parts, name):
    return parts / f"embed-t__DummyVarHandle:0-part-{name}"


@pytest.mark.parametrize("workers", [1, 3, 12])
def test_hash_tables_are_read_with_their_slots(parts, workers):
    easyrec_table(parts, USERS, KEYS, workers, dim=8)
    easyrec_table(parts, "city", [0, 3, 4], workers, slots=("Ftrl", "Ftrl_1"))  # leaves empty parts
    checkpoint = kv.open_checkpoint(parts.parent)
    assert (checkpoint.format, checkpoint.step, list(checkpoint.tables)) == ("easyrec", 3, ["city", USERS])
    assert_rows(read_all(checkpoint, USERS), KEYS, dim=8, momentum=1, velocity=2)
    assert_rows(read_all(checkpoint, "city"), [0, 3, 4], accumulator=1, linear=2)


@pytest.mark.parametrize("workers", [1, 3, 12])
def test_fixed_size_rows_get_their_ids_from_their_place(parts, workers):
    easyrec_fixed(parts, "item.id", 50, workers, slots=("Adam", "Adam_1"))
    ids = range(-(-50 // workers) * workers)
    checkpoint = kv.open_checkpoint(parts.parent, dim=4)
    assert_rows(read_all(checkpoint, "item.id"), ids, momentum=1, velocity=2)
    assert_rows(read_all(checkpoint, "item.id", 2, 7, "mod"), ids[2::7], momentum=1, velocity=2)


def test_rmsprop_is_numbered_differently_in_the_two_kinds(parts):
    easyrec_table(parts, "hashed", range(9), slots=("RMSProp", "RMSProp_1"))
    easyrec_fixed(parts, "fixed", 9, slots=("RMSProp", "RMSProp_1"))
    assert_rows(load(parts, "hashed", dim=4), range(9), velocity=2, momentum=1)
    assert_rows(load(parts, "fixed", dim=4), range(9), velocity=1, momentum=2)


def test_only_the_tables_that_are_read_need_a_dim(parts):
    easyrec_fixed(parts, "a", 9)
    easyrec_fixed(parts, "b", 9)
    with pytest.raises(kv.CheckpointError, match=r"'a'.*`dim=`"):
        kv.open_checkpoint(parts)
    checkpoint = kv.open_checkpoint(parts, dim={"b": 4})
    assert_rows(read_all(checkpoint, "b"), range(9))
    assert "a" in checkpoint.tables
    with pytest.raises(kv.CheckpointError, match=r"'a'.*`dim=`"):
        checkpoint.read("a")


def test_a_wrong_dim_is_refused(parts):
    easyrec_fixed(parts, "a", 9)
    with pytest.raises(kv.CheckpointError, match=r"part-0\.bin.*`dim=` is wrong"):
        kv.open_checkpoint(parts, dim=5)
    easyrec_table(parts, "t", KEYS)
    with pytest.raises(kv.CheckpointError, match="is wrong"):
        kv.open_checkpoint(parts, dim={"t": 8})
    with pytest.raises(kv.CheckpointError, match="has no table 'typo'"):
        kv.open_checkpoint(parts, dim={"typo": 4})


def test_only_whole_file_names_count(parts):
    easyrec_table(parts, "t", KEYS, slots=())
    easyrec_table(parts, "t.key/t-part-1", [1, 2, 3], slots=())
    for stray in ("old-embed-t__DummyVarHandle:0-part-0.key", part(parts, "0.key.tmp").name):
        (parts / stray).write_bytes(b"junk")
    assert_rows(load(parts, "t"), KEYS)
    assert_rows(load(parts, "t.key/t-part-1"), [1, 2, 3])


@pytest.mark.parametrize("name", ["a__b/c", "a/b/c", "a__b__c", "a__b/c/DummyVarHandle:0"])
def test_a_wanted_name_is_encoded(parts, name):
    easyrec_table(parts, "a__b/c", KEYS, slots=())
    assert_rows(load(parts, name), KEYS)


def test_an_unknown_table_lists_those_there_are(parts):
    easyrec_table(parts, USERS, KEYS)
    with pytest.raises(kv.CheckpointError, match=f"no table 'users'.*{USERS}"):
        kv.open_checkpoint(parts).read("users")


@pytest.mark.parametrize("files", [["1.key", "1.val"], ["2.key", "2.val"], ["0.val"]])
def test_a_missing_part_is_named(parts, files):
    easyrec_table(parts, "t", KEYS)
    for name in files:
        part(parts, name).unlink()
    with pytest.raises(kv.CheckpointError, match=f"0-part-{files[0]} is missing"):
        kv.open_checkpoint(parts)


def test_a_last_fixed_size_part_is_missed_by_comparing_variables(parts):
    easyrec_fixed(parts, "t", 50, slots=("Adagrad",))
    (parts / "embed-t:0-part-2.bin").unlink()
    with pytest.raises(kv.CheckpointError, match=r"embed-t:0-part-2\.bin is missing"):
        kv.open_checkpoint(parts, dim=4)


@pytest.mark.parametrize(("workers", "left"), [(3, 2), (4, 2), (8, 1)])
def test_last_parts_that_all_variables_lack_are_missed_by_the_keys(parts, workers, left):
    easyrec_table(parts, "t", range(1000), workers)
    for rank in range(left, workers):
        for file in list(parts.glob(f"*-part-{rank}.*")):
            file.unlink()
    with pytest.raises(kv.CheckpointError, match=rf"part-{left}\.key is missing.*split for {workers}"):
        kv.open_checkpoint(parts)


def test_a_stale_last_part_is_refused(parts):
    easyrec_table(parts, "t", range(1000, 1100), 4)
    easyrec_table(parts, "t", KEYS, 3)
    with pytest.raises(kv.CheckpointError, match=r"part-3\.key is stale"):
        kv.open_checkpoint(parts)


def test_any_split_is_read_but_no_key_twice(parts):
    parts.mkdir()
    for last, keys in ((4, [[0, 1, 2], [3, 4]]), (None, [[0, 1, 2], [3, 1]])):
        for rank, own in enumerate(keys):
            np.array(own).tofile(part(parts, f"{rank}.key"))
            rows_of(own).tofile(part(parts, f"{rank}.val"))
        if last:
            assert_rows(load(parts, "t"), range(last + 1))
    with pytest.raises(kv.CheckpointError, match=r"Key 1 is a duplicate.*part-0\.key and .*part-1\.key"):
        load(parts, "t")


@pytest.mark.parametrize(
    "sizes", [{"1.val": 40}, {"0.val": 0}, {"1.key": 12}, {"0.key": 8}, {"2.key": 0, "2.val": 0}]
)
def test_a_part_cut_short_is_named(parts, sizes):
    easyrec_table(parts, "t", KEYS)
    for name, size in sizes.items():
        os.truncate(part(parts, name), size)
    with pytest.raises(
        kv.CheckpointError, match=rf"t__DummyVarHandle:0-part-{name[0]}.*(cut short|did not finish)"
    ):
        kv.open_checkpoint(parts)


@pytest.mark.parametrize("size", [0, 32])
def test_a_fixed_size_part_cut_short_is_named(parts, size):
    easyrec_fixed(parts, "t", 50)
    os.truncate(parts / "embed-t:0-part-1.bin", size)
    with pytest.raises(kv.CheckpointError, match=r"part-1\.bin is cut short"):
        kv.open_checkpoint(parts, dim=4)


def test_sizes_and_offsets_pass_32_bits(parts):
    parts.mkdir()
    rows, file = 2**24 + 1, parts / "embed-t:0-part-0.bin"
    with file.open("wb") as sparse:
        sparse.seek((rows - 1) * 512)
        sparse.write(rows_of([7], 128).tobytes())
    assert kv.open_checkpoint(parts, dim=128).tables["t"].rows == rows
    (last,) = Array(locate(file), "float32", (1, 128), offset=(rows - 1) * 512).floats(1)
    np.testing.assert_array_equal(last, rows_of([7], 128))


def test_an_empty_table_needs_its_dim(parts):
    easyrec_table(parts, "t", [])
    with pytest.raises(kv.CheckpointError, match="`dim=`"):
        kv.open_checkpoint(parts)
    assert_rows(load(parts, "t", dim=4), [], momentum=1, velocity=2)


def test_a_folder_without_an_index_is_not_the_newest(parts):
    easyrec_table(parts, "t", [1, 2, 3], slots=())
    easyrec_table(parts.with_name("model.ckpt-9-embedding"), "t", [4, 5, 6], slots=())
    assert_rows(load(parts.parent, "t"), [1, 2, 3])
    assert_rows(load(parts.with_name("model.ckpt-9"), "t"), [4, 5, 6])


def test_slots_that_name_no_table_are_listed_on_their_own(parts):
    easyrec_table(parts, "t", KEYS, slots=())
    easyrec_variable(parts, "DynamicSlot/DummyVarHandle:0", KEYS)
    tables = kv.open_checkpoint(parts).tables
    assert {name: table.slots for name, table in tables.items()} == {"DynamicSlot": (), "t": ()}


def test_a_note_settles_keys_that_only_look_like_one_workers(parts):
    easyrec_table(parts, "t", range(0, 900, 3), workers=1)
    with pytest.raises(kv.CheckpointError, match=r"part-1\.key is missing.* 3 workers.*kv-ckpt\.json"):
        kv.open_checkpoint(parts)
    (parts / "kv-ckpt.json").write_text('{"parts": 1}')
    assert kv.open_checkpoint(parts).tables["t"].rows == 300
