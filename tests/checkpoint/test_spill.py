import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_kv_ckpt.checkpoint import spill
from keras_kv_ckpt.checkpoint.shard import Layout
from keras_kv_ckpt.table.keys import BUCKETS
from keras_kv_ckpt.table.rows import Rows


@given(st.lists(st.integers(0, 20) | st.integers(0, 2**64 - 1)))
def test_the_order_is_that_of_a_stable_sort(hashes):
    hashes = np.array(hashes, np.uint64)
    assert spill.stable_order(hashes).tolist() == np.argsort(hashes, kind="stable").tolist()


def test_counts_that_only_some_runs_have_are_zero_in_the_others(monkeypatch):
    monkeypatch.setattr(spill, "RUN_BYTES", 5000)
    chunks = [
        Rows(keys, keys[:, None].astype(np.float32), counts=keys if keys[0] == 300 else None)
        for keys in np.arange(800).reshape(8, 100)
    ]
    with spill.Spill(chunks, Layout(dim=1)) as sorted_rows:
        rows = sorted_rows.read(range(BUCKETS))
    assert rows.ages is None
    assert sorted(rows.keys) == list(range(800))
    np.testing.assert_array_equal(rows.values[:, 0], rows.keys)
    np.testing.assert_array_equal(rows.counts, np.where(rows.keys // 100 == 3, rows.keys, 0))
