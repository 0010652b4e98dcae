import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint import compare, spill
from keras_kv_ckpt.checkpoint import rewrite as rewriting
from keras_kv_ckpt.checkpoint.base import Checkpoint, TableInfo
from keras_kv_ckpt.checkpoint.compare import differences
from keras_kv_ckpt.checkpoint.directory import open_native
from keras_kv_ckpt.checkpoint.rewrite import rewrite
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.table.rows import Rows
from tests.checkpoint.helpers import DIM, files, load, new_table, records, save, state, train
from tests.memory import peak_bytes


class Foreign(Checkpoint):
    """Keys in the given order, with rows that are made as they are read."""

    path, format, step = "elsewhere", "foreign", None

    def __init__(self, keys, dim=3, ages=False):
        self.keys, self.ages, self.metadata = np.asarray(keys, np.int64), ages, {}
        self.tables = {"t": TableInfo(len(keys), dim, ("m",))}

    def rows(self, keys):
        values = np.add.outer(np.arange(self.tables["t"].dim), keys % 1000).T.astype(np.float32)
        return Rows(keys, values, {"m": -values}, None, keys % 7 if self.ages else None)

    def read_share(self, name, share):
        for start in range(0, len(self.keys), 999):
            yield share.select(self.rows(self.keys[start : start + 999]))


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(spill, "RUN_BYTES", 200_000)
    for module in (rewriting, compare):
        monkeypatch.setattr(module, "WINDOW_BYTES", 100_000)


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize("size", [0, 1, 20_000])
def test_keys_in_any_order_become_a_checkpoint(tmp_path, small_buffers, size, shards):
    source, done = Foreign(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, size), ages=True), []
    rewrite(source, tmp_path, num_shards=shards, progress=done.append)
    checkpoint, rows = open_native(tmp_path), source.rows(source.keys)
    assert (checkpoint.tables, checkpoint.step, checkpoint.pool("t")) == (source.tables, None, None)
    expected = records([Rows(rows.keys, rows.values, rows.slots, np.zeros(size), rows.ages)])
    assert records(rows for worker in range(3) for rows in checkpoint.read("t", worker, 3)) == expected
    assert checkpoint.clock("t") == rows.ages.max(initial=0)
    assert sum(done) == size


def test_compacting_keeps_everything(tmp_path, small_buffers):
    writer, table = Writer(tmp_path), new_table([*range(5000), *range(5100)], min_count=2)
    table.accumulate(table.gradient(np.array([1]), np.ones((1, DIM), np.float32)))
    save(writer, table)
    train(table, [1, 5000, 9000])
    table.remove([2])
    notes = {"step": 4, "metadata": {"a": 1}, "training": {"epoch": 2}}
    source = save(writer, table, dense={"w": np.arange(3)}, **notes)
    assert source.parent
    rewrite(source, tmp_path, num_shards=3)
    copy = open_native(tmp_path)
    assert files(tmp_path) == [copy.id]
    assert state(load(copy)) == state(table)
    assert {name: getattr(copy, name) for name in notes} == notes
    assert (copy.parent, copy.num_workers, copy.dense()["w"].tolist()) == (None, 3, [0, 1, 2])
    np.testing.assert_array_equal(copy.pool("t"), table.pool)


def test_only_the_chosen_tables_are_copied(tmp_path):
    source = save(Writer(tmp_path / "a"), {"x": new_table([1]), "y": new_table([2])})
    assert list(rewrite(source, tmp_path / "b", tables=["y"]).tables) == ["y"]
    with pytest.raises(CheckpointError, match="no table 'z'"):
        rewrite(source, tmp_path / "c", tables=["z"])


def test_slots_can_be_left_out(tmp_path):
    table = new_table(range(100))
    source = save(Writer(tmp_path / "a"), table, dense={"w": np.arange(3)})
    copy = rewrite(source, tmp_path / "b", slots=False)
    assert (copy.tables["t"].slots, list(copy.dense())) == ((), ["w"])
    assert records(copy.read("t")) == {
        key: (row, {}, 1, 0) for key, (row, *_) in state(table)["rows"].items()
    }


def test_duplicate_keys_and_nan_are_refused(tmp_path, small_buffers):
    with pytest.raises(CheckpointError, match="key 17 more than once in table 't'"):
        rewrite(Foreign([*range(20_000), 17]), tmp_path, num_shards=4)
    source = Foreign([3])
    source.rows = lambda keys: Rows(keys, np.ones((1, 3)), {"m": np.full((1, 3), np.nan)})
    with pytest.raises(CheckpointError, match="NaN or infinity at key 3"):
        rewrite(source, tmp_path)
    assert files(tmp_path) == []


def test_differences_between_formats(tmp_path, small_buffers):
    old, source = Foreign(range(10_000)), Foreign(range(10_002, 1, -1))
    rows_of = source.rows
    source.rows = lambda keys: rows_of(keys) if 77 not in keys else touched(rows_of(keys))

    def touched(rows):
        rows.slots["m"][rows.keys == 77, 1] += 1
        return rows

    found = list(differences(rewrite(source, tmp_path), old, "t"))
    assert sorted(key for each in found for key in each.added.keys) == [10_000, 10_001, 10_002]
    assert [key for each in found for key in each.changed.keys] == [77]
    assert sorted(key for each in found for key in each.removed) == [0, 1]


def test_converting_holds_no_whole_table(tmp_path, small_buffers):
    source = Foreign(range(100_000), dim=16)
    peak = peak_bytes(lambda: rewrite(source, tmp_path))
    assert peak < open_native(tmp_path).nbytes / 2


def test_memory_follows_the_block_size_and_not_the_table(tmp_path):
    """A table's own memory is mapped, and so is not traced."""
    size, dim = 150_000, 128
    table = new_table(dim=dim)
    for start in range(0, size, 10_000):
        table.upsert(np.arange(start, start + 10_000), np.ones((10_000, dim), np.float32))
    load(save(Writer(tmp_path / "compiled"), new_table([1])))
    writer = Writer(tmp_path)
    for action in [
        lambda: save(writer, table),
        lambda: load(writer.last),
        lambda: load(writer.last, worker=1, num_workers=4),
        lambda: sum(map(len, writer.last.read("t"))),
    ]:
        assert peak_bytes(action) < table.nbytes / 10
