import numpy as np
import pytest

from keras_kv_ckpt.training.export import perfect_hash

COUNTING = np.arange(60_000, dtype=np.uint64)


def assert_finds_all(bits):
    index = perfect_hash.build(bits.view(np.int64))
    groups = perfect_hash.scatter(bits, index.group_factor, np.uint64(len(index.factors)))
    places = perfect_hash.scatter(bits, index.factors[groups], np.uint64(len(index.positions)))
    np.testing.assert_array_equal(index.positions[places], np.arange(len(bits)))
    return index


@pytest.mark.parametrize("shift", [0, 10, 32, 48])
def test_patterned_keys(shift):
    assert_finds_all(COUNTING << np.uint64(shift))
    assert_finds_all(~COUNTING << np.uint64(shift))


def test_every_small_size():
    for size in range(1, 200):
        assert_finds_all(np.random.default_rng(size).integers(0, 2**64, size, np.uint64))


def test_keys_that_all_fall_in_one_group_get_another_group_factor():
    factor = assert_finds_all(COUNTING[:1]).group_factor
    crowded = COUNTING * np.uint64(pow(int(factor), -1, 2**64)) ^ factor
    assert assert_finds_all(crowded).group_factor != factor
