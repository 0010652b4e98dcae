import sys

import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.table import rules
from keras_kv_ckpt.table.initial import initial_rows, pool_rows
from keras_kv_ckpt.table.keys import BUCKETS, as_keys, owned_buckets, owner_of_bucket
from keras_kv_ckpt.table.rows import Rows
from keras_kv_ckpt.table.table import KvTable
from tests.processes import run_python


def train(table, keys):
    table.update(keys, np.ones((np.size(keys), table.dim)), rules.adam(0.1))


@pytest.mark.parametrize("stride", [1, 1024, 2**40])
def test_keys_stay_findable_while_the_index_grows_and_loses_keys(stride):
    table, rng = KvTable(2), np.random.default_rng(0)
    keys = np.arange(-300_000, 300_000) * stride
    present = np.zeros(len(keys), bool)
    for start in range(0, len(keys), 1500):
        new = np.arange(start, start + 1500)
        table.upsert(keys[new], np.stack([new, new], 1))
        gone = rng.integers(0, start + 1500, 200)
        table.remove(keys[gone])
        present[new], present[gone] = True, False
        sample = rng.integers(0, len(keys), 3000)
        assert (table.lookup(keys[sample])[:, 1] == sample * present[sample]).all()
    assert (table.contains(keys) == present).all()


def test_a_key_costs_at_most_250_bytes_with_adam():
    table = KvTable(16)
    for start in range(0, 420_000, 4000):
        train(table, np.arange(start, start + 4000))
        assert table.nbytes / len(table) <= 250


def test_nearly_all_keys_start_distinct_and_numpy_agrees_with_the_kernel():
    pool = np.random.default_rng(0).normal(size=(pool_rows(4), 4)).astype("float32")
    keys = np.arange(-50_000, 50_000)
    rows = KvTable(4, pool=pool).lookup(keys)
    assert len(np.unique(rows, axis=0)) == len(keys)
    assert (rows == initial_rows(keys, pool)).all()
    assert abs(np.corrcoef(rows.T) - np.eye(4)).max() < 0.02


def test_max_rows_drops_the_least_recently_updated():
    table, rng, last = KvTable(2, max_rows=500), np.random.default_rng(0), {}
    for step in range(300):
        keys = rng.integers(0, 3000, 60)
        train(table, keys)
        last |= dict.fromkeys(keys.tolist(), step)
        kept = set(table.keys().tolist())
        assert len(kept) == min(len(last), 500)
        assert min(last[key] for key in kept) >= max([last[key] for key in last.keys() - kept], default=0)
        last = {key: last[key] for key in kept}


def test_an_endless_stream_takes_flat_memory():
    table, sizes = KvTable(4, max_rows=1000, min_count=2), []
    table.mark()
    for step in range(600):
        keys = np.arange(step * 400, (step + 1) * 400)
        train(table, np.concatenate([keys, keys[:100]]))
        sizes.append(table.nbytes)
    assert sizes[-1] == sizes[100]
    assert sum(map(len, table.chunks("waiting"))) == 4000
    assert table.changed_rows(1) is None  # the log of removals has let go, so the next save is whole


def test_reused_storage_inherits_nothing():
    used, fresh = KvTable(3), KvTable(3)
    for _ in range(3):
        train(used, [1])
    used.remove([1])
    train(used, [2])
    train(fresh, [2])
    (got,), (wanted,) = used.items(), fresh.items()
    assert (got.values == wanted.values).all()
    assert all((got.slots[name] == wanted.slots[name]).all() for name in ("momentum", "velocity"))
    assert got.counts.tolist() == [1]


def test_min_norm_evicts_small_rows():
    table = KvTable(2, min_norm=5.0)
    table.upsert([1, 2, 3], [[3, 4], [3, 3.9], [0, -6]])
    assert table.evict() == 1
    assert sorted(table.keys()) == [1, 3]


def test_masked_zero_is_never_stored_or_counted():
    table = KvTable(2, pool=np.ones((4, 2), "float32"), mask_zero=True)
    train(table, [0, 0, 5])
    table.upsert([0, ""], np.ones((2, 2)))
    assert table.keys().tolist() == [5]
    assert not table.lookup([0, ""]).any()
    assert table.counts([0, 5]).tolist() == [0, 1]


def test_ids_keep_all_their_bits():
    assert as_keys([-1, 2**63, 2**64 - 2]).tolist() == [-1, -(2**63), -2]
    assert as_keys(np.array([2**64 - 1], "uint64")).tolist() == [-1]
    assert as_keys("é") == as_keys("é".encode())
    assert len(set(as_keys([b"a", b"a\0"]).tolist())) == 2
    for bad in ([1.5], np.array([1.0]), [2**64], [None]):
        with pytest.raises(TypeError, match="Ids must be"):
            as_keys(bad)


def test_results_have_the_shape_of_the_keys():
    table = KvTable(3)
    assert table.lookup(7).shape == (3,)
    assert table.lookup([]).shape == (0, 3)
    assert table.lookup(np.zeros((2, 5), "int8")[:, ::2]).shape == (2, 3, 3)


@pytest.mark.parametrize("values", [np.ones((2, 3)), np.ones(2), [[1, 2], [np.nan, 1]]])
def test_upsert_refuses_bad_values(values):
    with pytest.raises(ValueError, match="`values`"):
        KvTable(2).upsert([1, 2], values)


@pytest.mark.parametrize("workers", [1, 3, 7, BUCKETS])
def test_workers_own_contiguous_buckets(workers):
    owners = [worker for worker in range(workers) for _ in owned_buckets(worker, workers)]
    assert owners == owner_of_bucket(np.arange(BUCKETS), workers).tolist()


def test_a_failed_load_leaves_the_table_unusable_until_the_next():
    table = KvTable(1)

    def load(keys):
        with table.loading(clock=5, slots={"accumulator": 0.5}):
            bulk = table.bulk("rows", len(keys))
            rows = bulk.destination(0, len(keys))
            rows.keys[:], rows.values[:] = keys, 2
            bulk.add(0, Rows(rows.keys, rows.values, {}, rows.counts, rows.ages))

    with pytest.raises(ValueError, match="Key 4 occurs twice"):
        load([4, 5, 4])
    with pytest.raises(CheckpointError, match="loading it did not finish"):
        table.lookup([4])
    load([4, 5])
    (rows,) = table.items()
    assert (rows.values.tolist(), rows.slots["accumulator"].tolist()) == ([[2], [2]], [[0.5], [0.5]])


def test_a_snapshot_refuses_rows_that_are_not_finite():
    table = KvTable(2)
    table.update([1, 9], [[1, 1], [1, np.nan]], rules.sgd(0.1))
    with table.snapshot() as snapshot, pytest.raises(FloatingPointError, match="key 9"):
        snapshot.sections["rows"].read(0, 2)


def test_a_child_forked_during_training_can_look_up_with_threads():
    printed = run_python("""
        import os, signal, threading, numpy as np
        from keras_kv_ckpt.table import rules
        from keras_kv_ckpt.table.table import KvTable

        table, keys = KvTable(16), np.arange(100_000)
        step = lambda: table.update(keys, np.ones((len(keys), 16), "float32"), rules.sgd(1.0))
        step(), table.lookup(keys)
        threading.Thread(target=lambda: [step() for _ in range(300)], daemon=True).start()
        for _ in range(5):
            if not os.fork():
                signal.alarm(60)
                os._exit(len(np.unique(table.lookup(keys))) - 1)
            print(os.wait()[1])
    """)
    assert printed.split() == ["0"] * 5


def test_an_update_does_not_take_a_freed_row_for_its_key():
    table = KvTable(1)
    table.upsert([-1], [[5]])
    table.gather(np.array([-1]))
    table.remove([-1])  # a free record keeps the next free one where its key was, and -1 for none
    table.update([-1], [[1]], rules.sgd(1.0))
    assert table.keys().tolist() == [-1]
    assert table.lookup([-1]).tolist() == [[-1]]


@pytest.mark.parametrize("during_snapshot", [False, True])
def test_a_taken_gradient_leaves_nothing_in_the_next_one_or_in_an_increment(during_snapshot):
    table = KvTable(1)

    def accumulate(*keys):
        table.accumulate(table.gradient(np.array(keys), np.ones((len(keys), 1), "float32")))

    accumulate(1, 2, 2)
    with table.snapshot() as before:
        taken = table.take_pending() if during_snapshot else None
        assert sorted(before.sections["pending"].read(0, 2).keys) == [1, 2]
    taken = taken or table.take_pending()
    assert (taken.keys.tolist(), taken.sums().tolist()) == ([1, 2], [[1], [2]])
    accumulate(2)
    with table.snapshot(before.mark) as after:
        pending = after.sections["pending"]
        rows = pending.read(0, pending.bucket_starts[-1])
    assert pending.whole
    assert (rows.keys.tolist(), rows.values.tolist(), rows.counts.tolist()) == ([2], [[1]], [1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux touches pages ahead")
def test_a_child_forked_while_pages_are_touched_can_grow():
    printed = run_python("""
        import os, signal, numpy as np
        from keras_kv_ckpt.table.memory import GrowingArray
        array = GrowingArray((), np.int64)
        array.reserve(1 << 16)
        array._in_place.acquire()  # as the other thread does
        if os.fork() == 0:
            signal.alarm(20)
            array.touch_ahead(0, 1 << 16)
            array.reserve(1 << 17)
            print(len(array.array))
        else:
            os.wait()
    """)
    assert printed.strip() == str(1 << 17)


def test_waiting_keys_bring_their_counts_once_min_count_is_lowered():
    table = KvTable(1, min_count=3)
    table.update([7], [[1]], rules.sgd(1.0))
    table.min_count = 1
    table.update([7], [[1]], rules.sgd(1.0))
    assert next(table.items()).counts.tolist() == [2]
    assert not list(table.chunks("waiting"))
