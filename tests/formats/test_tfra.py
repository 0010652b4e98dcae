import os

import numpy as np
import pytest

import keras_kv_ckpt as kv
from tests.formats.builders import (
    SAMPLES,
    BundleBuilder,
    assert_rows,
    load,
    read_all,
    rows_of,
    sample,
    shuffled,
    tfra_pair,
)

ADAM, ADAGRAD = {"momentum": "m", "velocity": "v"}, {"accumulator": "accumulator"}
REAL = {
    "tfra-fs-adam": (["user_emb", "user_emb_2"], ADAM),
    "tfra-fs-int32-adagrad": (["item"], ADAGRAD),
    "tfra-fs-float16": (["half"], ADAGRAD),
    "tfra-fs-ranks": (["ad"], ADAM),
    "tfra-ckpt-adam": (["tiny", "user_emb"], ADAM),
    "tfra-ckpt-newadam": (["item", "shop"], ADAM),
    "tfra-ckpt-float16": (["half"], ADAGRAD),
    "tfra-savedmodel/model": (["movie"], ADAM),
    "tfra-savedmodel-fs/model": (["movie"], ADAGRAD),
    "tfra-v1-adam": (["input_cat", "input_uid"], ADAM),
    "tfra-v1-fs-adagrad": (["input_uid"], ADAGRAD),
}
BARE = {"tfra-fs-ranks": {"dim": 4}, "tfra-v1-fs-adagrad": {"dim": 8}}


@pytest.mark.parametrize("path", REAL)
def test_real_files_equal_what_tfra_exported(path):
    names, slots = REAL[path]
    expected = np.load(SAMPLES / path.split("/")[0] / "expected.npz")
    checkpoint = kv.open_checkpoint(SAMPLES / path, **BARE.get(path, {}))
    assert (checkpoint.format, list(checkpoint.tables)) == ("tfra", names)
    assert checkpoint.step == (None if path == "tfra-fs-ranks" else 4)
    assert checkpoint.verify() == checkpoint.nbytes > 0
    for name in names:
        variable = name.replace("_", "/") if "v1" in path else f"{name}-parameter"
        rows = read_all(checkpoint, variable)
        assert checkpoint.tables[name].rows == len(rows)
        assert (rows.counts, rows.ages, list(rows.slots)) == (None, None, list(slots))
        np.testing.assert_array_equal(rows.keys, expected[f"{variable}|keys"].astype(np.int64), strict=True)
        np.testing.assert_array_equal(rows.values, expected[f"{variable}|values"].astype("f4"), strict=True)
        for slot, role in slots.items():
            (stem,) = (
                key[:-5]
                for key in expected
                if key.startswith(f"{variable}/") and key.endswith(f"/{role}|keys")
            )
            saved = np.isin(rows.keys, expected[f"{stem}|keys"])
            np.testing.assert_array_equal(rows.slots[slot][saved], expected[f"{stem}|values"])
            assert not rows.slots[slot][~saved].any()


def test_upserted_keys_without_slot_rows_are_kept():
    rows = load(SAMPLES / "tfra-ckpt-adam", "user_emb")
    assert rows.keys[~rows.slots["velocity"].any(axis=1)].tolist() == [-777777, 777777]


def test_sizes_alone_never_choose_a_layout(tmp_path):
    tfra_pair(tmp_path, "t", range(10), dim=6, key_dtype="int32")
    with pytest.raises(kv.CheckpointError, match=r"t_mht_1of1_rank0_size1-keys.*`dim=`, `key_dtype=`"):
        kv.open_checkpoint(tmp_path)
    with pytest.raises(kv.CheckpointError, match=r"several fit.*Pass `key_dtype=`, `value_dtype=`"):
        kv.open_checkpoint(tmp_path, dim=6)
    assert_rows(load(tmp_path, "t", dim=6, key_dtype="int32"), range(10), dim=6)
    assert_rows(load(tmp_path, "t", key_dtype={"t": "int32"}, value_dtype="float32"), range(10), dim=6)


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        ("float16", lambda rows: rows.astype("f2")),
        ("bfloat16", lambda rows: (rows.view("u4") >> 16).astype("u2")),
        ("float64", lambda rows: rows.astype("f8")),
    ],
)
def test_other_floats_need_their_dtype(tmp_path, dtype, form):
    tfra_pair(tmp_path, "t", range(10), form=form)
    with pytest.raises(kv.CheckpointError, match="`value_dtype=`"):
        kv.open_checkpoint(tmp_path, dim=4)
    assert_rows(load(tmp_path, "t", dim=4, value_dtype=dtype), range(10))


@pytest.mark.parametrize("dim", [2, 3, 8, 16])
def test_a_wrong_dim_is_refused(dim):
    with pytest.raises(kv.CheckpointError, match=f"dim={dim}"):
        kv.open_checkpoint(SAMPLES / "tfra-fs-ranks", dim=dim)


def test_a_dim_that_contradicts_the_bundle_is_refused():
    with pytest.raises(kv.CheckpointError, match=r"is wrong.*'user_emb': 8"):
        kv.open_checkpoint(SAMPLES / "tfra-fs-adam", dim={"user_emb": 4})


def test_every_shard_is_scanned_whatever_its_number(tmp_path):
    for shard in range(12):  # 10 sorts before 2 as text
        tfra_pair(tmp_path, f"t_mht_{shard + 1}of12_rank0_size1", range(shard * 5, shard * 5 + 5))
    checkpoint = kv.open_checkpoint(tmp_path, dim=4)
    assert np.concatenate([rows.keys for rows in checkpoint.read("t")]).tolist() == list(range(60))
    assert_rows(read_all(checkpoint, "t", 5, 12, "mod"), range(5, 60, 12))


def test_names_are_matched_whole(tmp_path):
    for name, keys in {"user": [1], "user_2": [2], "user_v": [3], "user_mht_1of1": [4]}.items():
        tfra_pair(tmp_path, f"{name}_mht_1of1_rank0_size1", keys)
    tfra_pair(tmp_path, "user_2_Adagrad_accumulator", [2], salt=1)
    checkpoint = kv.open_checkpoint(tmp_path, dim=4)
    assert list(checkpoint.tables) == ["user", "user_2", "user_mht_1of1", "user_v"]
    assert_rows(read_all(checkpoint, "user"), [1])
    assert_rows(read_all(checkpoint, "user_2"), [2], accumulator=1)


@pytest.mark.parametrize(
    ("table", "suffixes", "slots"),
    [
        ("t-parameter", ["m", "v"], ["momentum", "velocity"]),
        (
            "t-parameter",
            ["DynamicEmbedding_t-shadow_" + role for role in ("rms", "momentum")],
            ["velocity", "momentum"],
        ),
        ("t", ["Ftrl_accum", "Ftrl_linear"], ["accumulator", "linear"]),
        ("t", ["Adamax_m", "Adamax_v"], ["momentum", "norm"]),
        ("t", ["Adadelta_accum", "Adadelta_accum_update"], ["accumulated_grad", "accumulated_delta_var"]),
        ("t", ["Momentum_momentum"], ["Momentum"]),
    ],
)
def test_slots_get_keras_names(tmp_path, table, suffixes, slots):
    tfra_pair(tmp_path, table, range(9))
    for salt, suffix in enumerate(suffixes, 1):
        tfra_pair(tmp_path, f"{table}_{suffix}", shuffled(range(9), salt), salt=salt)
    assert_rows(load(tmp_path, "t", dim=4), range(9), **{slot: salt for salt, slot in enumerate(slots, 1)})


@pytest.mark.parametrize(
    ("table", "policy"), [("t-parameter", "t-parameter_timestamp"), ("t", "status_1_t_frequency")]
)
def test_a_restriction_policy_is_no_table(tmp_path, table, policy):
    tfra_pair(tmp_path, table, range(9))
    tfra_pair(tmp_path, policy, range(9), dim=1)
    checkpoint = kv.open_checkpoint(tmp_path, dim=4)
    assert {name: table.slots for name, table in checkpoint.tables.items()} == {"t": ()}


def test_an_older_bundle_does_not_pair_with_overwritten_tables(tmp_path):
    folder = sample("tfra-fs-adam", tmp_path)
    for file in list(folder.glob("ckpt-4.*")):
        (folder / file.name.replace("-4", "-10", 1)).write_bytes(file.read_bytes())
    with pytest.raises(kv.CheckpointError, match="Each save overwrites"):
        kv.open_checkpoint(folder / "ckpt-4")
    assert kv.open_checkpoint(folder).path.endswith("ckpt-10")
    assert kv.open_checkpoint(folder / "TFRADynamicEmbedding").tables["user_emb"].dim == 8


def test_a_padded_step_finds_its_folder(tmp_path):
    folder = sample("tfra-v1-fs-adagrad", tmp_path)
    (folder / "TFRADynamicEmbedding-4").rename(folder / "TFRADynamicEmbedding-00000004")
    tfra_pair(folder / "TFRADynamicEmbedding-00000009", "input_uid", [1], dim=8)
    assert kv.open_checkpoint(folder, dim=8).tables["input/uid"].rows == 88


@pytest.mark.parametrize("stem", ["ad-parameter_mht_1of3_rank0_size2", "ad-parameter_mht_1of2_rank0_size1"])
def test_shards_of_an_earlier_split_are_refused(tmp_path, stem):
    folder = sample("tfra-fs-ranks", tmp_path) / "TFRADynamicEmbedding"
    tfra_pair(folder, stem, [123456])
    with pytest.raises(kv.CheckpointError, match=f"{stem}.*stale"):
        kv.open_checkpoint(folder, dim=4)


def test_files_that_the_bundle_does_not_know_are_refused(tmp_path):
    folder = sample("tfra-fs-adam", tmp_path)
    tfra_pair(folder / "TFRADynamicEmbedding", "user_emb-parameter_accumulator", [1], dim=8)
    with pytest.raises(kv.CheckpointError, match=r"user_emb-parameter_accumulator.*stale"):
        kv.open_checkpoint(folder)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("user_emb-parameter_mht_3of3*", "user_emb-parameter_mht_3of3_rank0_size1 is missing"),
        ("user_emb-parameter_mht_1of3*-values", "1of3_rank0_size1-values is missing"),
        ("user_emb_2-parameter_mht*", "'user_emb_2-parameter' was saved to files"),
    ],
)
def test_missing_files_are_named(tmp_path, pattern, message):
    folder = sample("tfra-fs-adam", tmp_path)
    for file in list((folder / "TFRADynamicEmbedding").glob(pattern)):
        file.unlink()
    with pytest.raises(kv.CheckpointError, match=message):
        kv.open_checkpoint(folder)


@pytest.mark.parametrize("shard", [1, 2])
@pytest.mark.parametrize(("suffix", "size"), [("keys", 8), ("values", 64), ("values", 0), ("keys", 0)])
def test_a_file_cut_short_is_named(tmp_path, shard, suffix, size):
    folder = sample("tfra-fs-adam", tmp_path)
    stem = f"user_emb-parameter_mht_{shard}of3_rank0_size1"
    os.truncate(folder / "TFRADynamicEmbedding" / f"{stem}-{suffix}", size)
    with pytest.raises(kv.CheckpointError, match=f"{stem}.*(cut short|did not finish)"):
        kv.open_checkpoint(folder).verify()


def test_leftover_temporary_files_are_ignored_and_appended_keys_refused(tmp_path):
    tfra_pair(tmp_path, "t", [1, 2, 3])
    (tmp_path / "t_mht_1of1_rank0_size1-keys.tmp").write_bytes(b"junk")
    assert_rows(load(tmp_path, "t", dim=4), [1, 2, 3])
    tfra_pair(tmp_path, "t", [1, 2, 3, 2])
    with pytest.raises(kv.CheckpointError, match=r"Key 2 is a duplicate.*t_mht_1of1_rank0_size1-keys"):
        load(tmp_path, "t", dim=4)


def test_string_keys_are_named_as_the_cause(tmp_path):
    tfra_pair(tmp_path, "t", range(5))
    (tmp_path / "t_mht_1of1_rank0_size1-keys").write_bytes(bytes(5 * 24))
    with pytest.raises(kv.CheckpointError, match="keys are strings"):
        kv.open_checkpoint(tmp_path, dim=4)


def test_an_empty_table_needs_its_dim(tmp_path):
    tfra_pair(tmp_path, "t", [])
    with pytest.raises(kv.CheckpointError, match="`dim=`"):
        kv.open_checkpoint(tmp_path)
    assert_rows(load(tmp_path, "t", dim=4), [])


def test_files_with_any_name_are_one_shard(tmp_path):
    np.arange(3).tofile(tmp_path / "mine-keys")
    rows_of(range(3)).tofile(tmp_path / "mine-values")
    assert_rows(load(tmp_path, "mine", dim=4), range(3))


def objects(shards, name="a..S.Sb"):
    bundle = BundleBuilder()
    for shard in shards:
        stem = f"model/tables_of_{name}/{shard}/.ATTRIBUTES/table"
        bundle.add(f"{stem}-keys", np.array([shard])).add(f"{stem}-values", rows_of([shard]))
    return bundle


def test_object_names_are_unescaped_in_one_pass(tmp_path):
    checkpoint = kv.open_checkpoint(objects([0, 1]).save(tmp_path / "ckpt"))
    assert list(checkpoint.tables) == ["a.S/b"]
    assert_rows(read_all(checkpoint, "a.S/b"), [0, 1])


def test_a_gap_in_an_objects_shards_is_refused(tmp_path):
    with pytest.raises(kv.CheckpointError, match=r"ckpt\.index: shard 1 of .* is missing"):
        kv.open_checkpoint(objects([0, 2]).save(tmp_path / "ckpt"))


@pytest.mark.parametrize("hints", [{}, {"key_dtype": "int64"}, {"value_dtype": "float32"}])
@pytest.mark.parametrize("dim", [4, 8, 16, 64])
def test_other_dtypes_never_make_up_for_a_wrong_dim(tmp_path, dim, hints):
    tfra_pair(tmp_path, "t", range(10), dim=32)
    with pytest.raises(kv.CheckpointError, match=f"dim={dim}"):
        kv.open_checkpoint(tmp_path, dim=dim, **hints)
