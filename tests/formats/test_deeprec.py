import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.formats import ownership
from keras_kv_ckpt.formats.bundle.wire import number_field
from keras_kv_ckpt.formats.opening import list_steps
from keras_kv_ckpt.table.rows import Rows
from tests.formats.builders import EXTREMES, BundleBuilder, assert_rows, load, read_all, rows_of

KEYS = np.arange(0, 5000, 7)


def partitioned(name, keys, count, slots=(), step=100, **options):
    bundle, keys = BundleBuilder(step), np.asarray(keys)
    for number in range(count):
        for salt, slot in enumerate(["", *slots]):
            unit = f"{name}/part_{number}/{slot}".rstrip("/")
            bundle.unit(unit, keys[keys % 1000 % count == number], salt=salt, **options)
    return bundle


def waiting(checkpoint, name):
    rows = Rows.concatenate(list(checkpoint.read_waiting(name, Share())))
    return rows[np.argsort(rows.keys)]


class TestEmbeddingVariable:
    @pytest.mark.parametrize("dtype", ["int64", "int32"])
    @pytest.mark.parametrize("count", [1, 3, 12])
    def test_partitions_make_one_table(self, tmp_path, count, dtype):
        partitioned("counterpart_id/part_x", KEYS, count, ["Adam", "Adam_1"], dtype=dtype).save(
            tmp_path / "m-100"
        )
        checkpoint = kv.open_checkpoint(tmp_path)
        assert (checkpoint.format, checkpoint.step) == ("deeprec", 100)
        assert list(checkpoint.tables) == ["counterpart_id/part_x"]
        rows = read_all(checkpoint, "counterpart_id/part_x")
        assert_rows(rows, KEYS, momentum=1, velocity=2)
        assert (rows.counts, rows.ages) == (None, None)  # empty entries mean "not recorded"

    def test_empty_partitions_and_tables_are_normal(self, tmp_path):
        partitioned("e", [5, 9], 4, freqs=lambda keys: keys + 1).unit("none", []).save(tmp_path / "m")
        assert_rows(load(tmp_path, "none"), [])
        assert load(tmp_path, "e").counts.tolist() == [6, 10]

    @pytest.mark.parametrize("dtype", ["int64", "int32"])
    def test_versions_frequencies_and_filtered_keys(self, tmp_path, dtype):
        options = {"versions": lambda keys: keys * 10 - 1, "freqs": lambda keys: keys + 1, "dtype": dtype}
        BundleBuilder(100).unit("e", [0, 1, 9], filtered=[2, 4], **options).save(tmp_path / "m")
        checkpoint = kv.open_checkpoint(tmp_path)
        rows, filtered = read_all(checkpoint, "e"), waiting(checkpoint, "e")
        assert (rows.counts.tolist(), rows.ages.tolist()) == ([1, 2, 10], [0, 91, 11])  # -1 is "just now"
        assert (filtered.keys.tolist(), filtered.counts.tolist()) == ([2, 4], [3, 5])
        assert (filtered.ages.tolist(), filtered.values.shape) == ([81, 61], (2, 0))
        assert checkpoint.tables["e"].rows == 3

    def test_the_old_form_has_three_entries(self, tmp_path):
        bundle = (
            BundleBuilder().add("e-keys", KEYS).add("e-values", rows_of(KEYS)).add("e-versions", KEYS[:0])
        )
        assert_rows(load(bundle.save(tmp_path / "m"), "e"), KEYS)

    def test_slots_are_joined_on_key(self, tmp_path):
        bundle = BundleBuilder().unit("e", [1, 2, 3]).unit("e/Adagrad", [3, 1, 1001, 77], salt=1)
        rows = load(bundle.add("e/Adagrad_1", np.float32(1)).save(tmp_path / "m"), "e")
        expected = rows_of([1, 2, 3], salt=1)
        expected[1] = 0.1
        assert (rows.keys.tolist(), list(rows.slots)) == ([1, 2, 3], ["accumulator"])
        np.testing.assert_array_equal(rows.slots["accumulator"], expected)

    def test_slots_without_an_equivalent_keep_their_names(self, tmp_path):
        BundleBuilder().unit("e", KEYS).unit("e/Momentum", KEYS, salt=1).save(tmp_path / "m")
        assert_rows(load(tmp_path, "e"), KEYS, Momentum=1)

    @pytest.mark.parametrize("unit", ["e/part_1", "e/part_2", "e/part_2/Adagrad"])
    def test_a_missing_partition_is_named(self, tmp_path, unit):
        bundle = partitioned("e", KEYS, 3, ["Adagrad"])
        bundle.records = {
            key: value for key, value in bundle.records.items() if not key.startswith(f"{unit}-".encode())
        }
        with pytest.raises(kv.CheckpointError, match=f"m.index lacks the partition '{unit}'"):
            kv.open_checkpoint(bundle.save(tmp_path / "m"))

    def test_a_stock_lookup_table_is_none(self, tmp_path):
        bundle = BundleBuilder().add("vocabulary-keys", KEYS).add("vocabulary-values", rows_of(KEYS))
        with pytest.raises(kv.CheckpointError, match="without tables"):
            kv.open_checkpoint(bundle.save(tmp_path / "m"))
        assert list(kv.open_checkpoint(bundle.unit("e", KEYS).save(tmp_path / "m")).tables) == ["e"]

    @pytest.mark.parametrize(
        ("entry", "content"),
        [
            ("e-values", None),
            ("e-keys", None),
            ("e-values", rows_of(KEYS[1:])),
            ("e-freqs", KEYS[1:]),
            ("e-versions", KEYS.astype("f4")),
            ("e-partition_offset", np.zeros(1001, "i4")),
            ("e-partition_offset", np.array([0, 9, *[1] * 998, len(KEYS)], "i4")),
            ("e/Adagrad-values", rows_of(KEYS, dim=5)),
        ],
    )
    def test_an_incomplete_unit_is_named(self, tmp_path, entry, content):
        bundle = BundleBuilder().unit("e", KEYS).unit("e/Adagrad", KEYS)
        bundle = bundle.drop(entry) if content is None else bundle.add(entry, content)
        with pytest.raises(kv.CheckpointError, match=entry):
            load(bundle.save(tmp_path / "m"), "e")

    @pytest.mark.parametrize("partition", ["hash", "mod", ownership.deeprec(1, 3)])
    def test_any_ownership_rule_finds_its_keys(self, tmp_path, partition):
        checkpoint = kv.open_checkpoint(partitioned("e", KEYS, 4).save(tmp_path / "m"))
        assert_rows(read_all(checkpoint, "e", 1, 3, partition), KEYS[Share(1, 3, partition).mask(KEYS)])

    @pytest.mark.parametrize("name", ["m-a_e_part_0-ssd_record.index", "m-a_e_part_0-emb_files/0.emb"])
    def test_a_table_on_ssd_is_refused(self, tmp_path, name):
        partitioned("a/e", KEYS, 1).unit("other", KEYS).save(tmp_path / "m")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
        assert_rows(load(tmp_path, "other"), KEYS)
        with pytest.raises(kv.CheckpointError, match="keeps rows on SSD"):
            load(tmp_path, "a/e")


class TestIncrements:
    @pytest.fixture
    def run(self, tmp_path):
        """Full saves at steps 1 and 5. Key 1 changes in every increment, and key 2 only at step 9."""
        options = {"versions": np.ones_like, "freqs": np.ones_like, "filtered": [50, 51]}
        for step, keys in ((1, [1]), (5, [1, 2, 3])):
            bundle = BundleBuilder(step).unit("e", keys, **options).unit("e/Adagrad", keys, salt=1)
            bundle.unit("still", [8]).save(tmp_path / f"model.ckpt-{step}")
        for step, keys in {3: [1, 99], 9: [1, 2], 10: [1, 50]}.items():
            bundle = BundleBuilder().increment("e", keys, step, version=step, freq=step)
            bundle.increment("e/Adagrad", keys, -step).add("dense-sparse_incr_keys", np.arange(2))
            bundle.save(tmp_path / ".incremental_checkpoint" / f"incremental_model.ckpt-{step}")
        return tmp_path

    @staticmethod
    def salts(rows, slot=None):
        values = rows.slots[slot] if slot else rows.values
        return dict(zip(rows.keys.tolist(), (values - rows_of(rows.keys))[:, 0] * 4, strict=True))

    def test_later_increments_apply_in_numeric_order(self, run):
        checkpoint = kv.open_checkpoint(run)
        rows = read_all(checkpoint, "e")
        assert (checkpoint.step, checkpoint.tables["e"].rows) == (10, 4)
        assert self.salts(rows) == {1: 10, 2: 9, 3: 0, 50: 10}
        assert self.salts(rows, "accumulator") == {1: -10, 2: -9, 3: 1, 50: -10}
        assert (rows.counts.tolist(), rows.ages.tolist()) == ([10, 9, 1, 10], [0, 1, 9, 0])
        assert waiting(checkpoint, "e").keys.tolist() == [51]
        assert_rows(read_all(checkpoint, "still"), [8])
        assert checkpoint.verify() == checkpoint.nbytes

    def test_every_step_can_be_chosen(self, run):
        expected = {1: {1: 0}, 3: {1: 3, 99: 3}, 5: {1: 0, 2: 0, 3: 0}, 9: {1: 9, 2: 9, 3: 0}}
        assert list_steps(run) == [*expected, 10]
        assert {step: self.salts(load(run, "e", step=step)) for step in expected} == expected
        assert self.salts(load(run / "model.ckpt-5", "e")) == expected[5]
        assert self.salts(load(run / ".incremental_checkpoint/incremental_model.ckpt-3", "e")) == expected[3]

    def test_an_increment_needs_its_base(self, run):
        (run / "model.ckpt-1.index").unlink()
        with pytest.raises(kv.CheckpointError, match="no full checkpoint before it"):
            kv.open_checkpoint(run, step=3)

    def test_an_increment_of_another_model_is_refused(self, run):
        BundleBuilder().increment("x", [3], 1).save(run / ".incremental_checkpoint/incremental_model.ckpt-12")
        with pytest.raises(kv.CheckpointError, match=r"ckpt-12\.index changes 'x'"):
            kv.open_checkpoint(run)

    def test_an_unversioned_increment_counts_as_an_update(self, run):
        BundleBuilder().increment("e", [3], 1).save(run / ".incremental_checkpoint/incremental_model.ckpt-12")
        assert load(run, "e").ages.tolist() == [2, 3, 0, 2]

    def test_a_duplicate_does_not_pass_for_an_update(self, run):
        BundleBuilder().increment("e", [3, 3], 1).save(
            run / ".incremental_checkpoint/incremental_model.ckpt-12"
        )
        with pytest.raises(kv.CheckpointError, match=r"Key 3 is a duplicate.*ckpt-12"):
            load(run, "e")


@pytest.mark.parametrize("merged", [True, False])
class TestHashTable:
    keys = (*EXTREMES, *range(1, 300_000, 997))

    def test_slices_make_one_table(self, tmp_path, merged):
        bundle = BundleBuilder(7).hash_table("t", self.keys, merged, ["Adam", "Adam_1"])
        bundle.tensible("t/bloom", {(0, 65536): np.zeros(9, "i1")}, merged)
        checkpoint = kv.open_checkpoint(bundle.save(tmp_path / "m"))
        assert (checkpoint.format, checkpoint.step, list(checkpoint.tables)) == ("deeprec", 7, ["t"])
        assert checkpoint.tables["t"].rows == len(self.keys)
        assert_rows(read_all(checkpoint, "t"), self.keys, momentum=1, velocity=2)

    @pytest.mark.parametrize("keys", [[], [65535], [1, 65535]])
    def test_empty_partitions_leave_gaps(self, tmp_path, merged, keys):
        BundleBuilder().hash_table("t", keys, merged, ["Adagrad/"]).save(tmp_path / "m")
        assert_rows(load(tmp_path, "t"), keys, accumulator=1)

    def test_a_missing_slot_does_not_shift_the_other(self, tmp_path, merged):
        BundleBuilder().hash_table("t", self.keys, merged, ["Adam_1"]).save(tmp_path / "m")
        assert_rows(load(tmp_path, "t"), self.keys, velocity=1)

    def test_rows_of_any_rank_and_precision_are_flattened(self, tmp_path, merged):
        bundle = BundleBuilder().hash_table(
            "t", [1, 2], merged, form=lambda rows: rows.reshape(-1, 2, 2).astype("f2")
        )
        bundle.hash_table("scalars", [1, 2], merged, form=lambda rows: rows[:, 0]).save(tmp_path / "m")
        assert_rows(load(tmp_path, "t"), [1, 2])
        assert_rows(load(tmp_path, "scalars"), [1, 2], dim=1)

    @pytest.mark.parametrize("pieces", [{(0, 65536): rows_of([1, 2])}, {(0, 21846): rows_of([1])}])
    def test_slices_must_pair_up(self, tmp_path, merged, pieces):
        bundle = BundleBuilder().hash_table("t", [1, 2], merged).tensible("t", pieces, merged)
        with pytest.raises(kv.CheckpointError, match=r"hash ranges|has 1 rows"):
            kv.open_checkpoint(bundle.save(tmp_path / "m"))

    def test_saved_ranges_never_hide_keys_from_another_slice_size(self, tmp_path, merged):
        checkpoint = kv.open_checkpoint(
            BundleBuilder().hash_table("t", self.keys, merged).save(tmp_path / "m")
        )
        rows = read_all(checkpoint, "t", partition=ownership.deeprec_hashtable(0, 2, slice_size=7))
        assert_rows(rows, [key for key in self.keys if key % 2**64 % 7 < 4])

    def test_the_header_may_count_more_data_files_than_their_names(self, tmp_path, merged):
        bundle = BundleBuilder().hash_table("t", self.keys, merged)
        bundle.records[b""] = number_field(1, 2)
        assert_rows(load(bundle.save(tmp_path / "m"), "t"), self.keys)
