import numpy as np
import pytest

from keras_kv_ckpt.table.keys import mix
from keras_kv_ckpt.training.export import perfect_hash

COUNTING = np.arange(60_000, dtype=np.uint64)


def assert_finds_all(bits):
    index = perfect_hash.build(bits.view(np.int64))
    places = index.places(bits.view(np.int64))
    assert len(np.unique(places)) == len(bits)
    assert 0 <= places.min() <= places.max() < index.size <= 1.04 * len(bits) + 8
    return index


@pytest.mark.parametrize("shift", [0, 10, 32, 48])
def test_patterned_keys(shift):
    assert_finds_all(COUNTING << np.uint64(shift))
    assert_finds_all(~COUNTING << np.uint64(shift))


def test_every_small_size():
    for size in range(1, 200):
        assert_finds_all(np.random.default_rng(size).integers(0, 2**64, size, np.uint64))


def test_keys_that_all_fall_in_one_group_get_another_seed():
    seed = assert_finds_all(COUNTING[:1]).seed
    crowded = COUNTING[mix(COUNTING ^ seed) < 2**64 // 200][:200]
    assert assert_finds_all(crowded).seed != seed
