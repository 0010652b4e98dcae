import numpy as np
import pytest

from keras_kv_ckpt import KvTable
from keras_kv_ckpt.table import bulk


def fill(keys):
    table = KvTable(1)
    with table.loading():
        room = table.bulk("rows", len(keys))
        for start in reversed(range(0, len(keys), 100)):
            rows = room.destination(start, min(start + 100, len(keys)))
            rows.keys[:] = rows.values[:, 0] = keys[start : start + 100]
            room.add(start, rows)
        room.add(0, room.destination(0, 0))  # the edge of a share may have no rows, and come last
    return table


@pytest.fixture(autouse=True)
def tiny_regions(monkeypatch):
    """With four cells to a region, piles overflow, and probes leave their region or wrap around."""
    monkeypatch.setattr(bulk, "_MIN_REGION_BITS", 2)


@pytest.mark.parametrize("size", [1, 12, 95, 1535])
def test_every_key_is_indexed(size):
    keys = np.arange(size)
    for _ in range(20):  # each table has a hash of its own
        table = fill(keys)
        assert len(table) == size
        np.testing.assert_array_equal(table.lookup(keys)[:, 0], keys)
        table.remove(keys[::2])
        np.testing.assert_array_equal(table.contains(keys), keys % 2 == 1)


@pytest.mark.parametrize("repeats", [1, 500])
def test_a_repeated_key_is_always_found(repeats):
    for key in range(50):
        keys = np.append(np.arange(1535 - repeats), [key] * repeats)
        with pytest.raises(bulk.RepeatedKeyError, match=f"Key {key} occurs twice") as caught:
            fill(keys)
        assert keys[caught.value.row] == key
