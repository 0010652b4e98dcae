import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint import spill
from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.formats import duplicates, join
from keras_kv_ckpt.formats.foreign import read_filled
from keras_kv_ckpt.table import rows as chunking
from tests.formats.builders import EXTREMES, assert_rows, load, read_all, rows_of, shuffled, tfra_pair

KEY_LISTS = st.lists(st.sampled_from([*EXTREMES, *range(1, 20)]), unique=True)


@pytest.fixture
def small_buffers(monkeypatch):
    """Makes tables of some thousand rows behave like those that are larger than memory."""
    monkeypatch.setattr(spill, "RUN_BYTES", 1 << 17)
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(join, "WINDOW_BYTES", 1 << 18)
    monkeypatch.setattr(duplicates, "WINDOW_BYTES", 1 << 16)
    monkeypatch.setattr(duplicates, "CHUNK_KEYS", 1000)
    monkeypatch.setattr(duplicates, "KEYS_IN_MEMORY", 2500)


def adam_table(folder, keys, slot_keys):
    tfra_pair(folder, "t", keys)
    tfra_pair(folder, "t_Adam_m", keys, salt=1)
    tfra_pair(folder, "t_Adam_v", slot_keys, salt=2)
    return kv.open_checkpoint(folder, dim=4)


@settings(max_examples=60)
@given(KEY_LISTS, KEY_LISTS, st.integers(1, 3))
def test_each_key_arrives_once_with_its_own_slots(tmp_path, keys, slot_keys, workers):
    checkpoint = adam_table(tmp_path, keys, slot_keys)
    seen = []
    for share in (Share(worker, workers) for worker in range(workers)):
        for rows in read_filled(checkpoint, "t", share, {"velocity": 7.0}):
            expected = np.where(np.isin(rows.keys, slot_keys)[:, None], rows_of(rows.keys, salt=2), 7)
            np.testing.assert_array_equal(rows.slots["velocity"], expected)
            np.testing.assert_array_equal(rows.values, rows_of(rows.keys))
            assert share.mask(rows.keys).all()
            seen += rows.keys.tolist()
    assert sorted(seen) == sorted(keys)


@pytest.mark.parametrize("is_aligned", [True, False])
def test_sizes_around_the_chunk_size(tmp_path, small_buffers, is_aligned):
    chunk = chunking.chunk_rows(4, 2)
    for size in (0, 1, chunk - 1, chunk, chunk + 1, 2 * chunk + 1, 9 * chunk):
        keys = shuffled(range(size))
        checkpoint = adam_table(tmp_path, keys, keys if is_aligned else keys[::-1])
        assert_rows(read_all(checkpoint, "t"), keys, momentum=1, velocity=2)


@pytest.mark.parametrize("size", [100, 10_000])
@pytest.mark.parametrize("file", ["t", "t_Adam_v"])
def test_a_duplicate_is_found_at_any_size(tmp_path, small_buffers, size, file):
    keys = [*range(size), 42]
    checkpoint = adam_table(tmp_path, keys if file == "t" else keys[:-1], keys)
    for read in (
        checkpoint.verify,
        lambda: load(tmp_path, "t", dim=4),
        lambda: kv.write_checkpoint(checkpoint, tmp_path / "out"),
    ):
        with pytest.raises(kv.CheckpointError, match=f"Key 42 is a duplicate.*/{file}_mht"):
            read()


@pytest.mark.parametrize("is_aligned", [True, False])
def test_memory_follows_the_buffers_and_not_the_table(tmp_path, small_buffers, is_aligned):
    def peak(size):
        keys = shuffled(range(size))
        checkpoint = adam_table(tmp_path, keys, keys if is_aligned else keys[::-1])
        tracemalloc.start()
        assert sum(map(len, checkpoint.read("t"))) == size
        checkpoint.verify()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, checkpoint.nbytes

    (small, small_bytes), (large, large_bytes) = peak(25_000), peak(100_000)
    assert large - small < (large_bytes - small_bytes) / 2


def test_progress_adds_up_to_the_size(tmp_path, small_buffers):
    checkpoint, reported = adam_table(tmp_path, range(5000), range(10)), []
    assert checkpoint.verify(reported.append) == sum(reported) == (2 * 5000 + 10) * (8 + 16)
    assert len(reported) > 3
