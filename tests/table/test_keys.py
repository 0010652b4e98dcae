import numpy as np
import pytest

from keras_kv_ckpt.table.keys import as_keys


def test_text_is_hashed_as_utf8_whatever_stands_beside_it():
    words = ["é", "a\0b", "😀" * 40, ""]
    expected = as_keys([word.encode() for word in words]).tolist()
    assert as_keys(words).tolist() == as_keys(np.array(words)).tolist() == expected
    assert as_keys([np.int8(-3), *words, 2**64 - 1]).tolist() == [-3, *expected, -1]
    assert as_keys([*words, b"", 7], mask_zero=True).tolist() == [*expected[:3], 0, 0, 7]
    assert all(key > 0 for key in expected)


@pytest.mark.parametrize("bad", [2**64, -(2**63) - 1, 1.0, None])
@pytest.mark.parametrize("beside", [1, "a"])
def test_the_item_that_is_no_id_is_named(bad, beside):
    with pytest.raises(TypeError, match=f"Received: {bad}"):
        as_keys([beside, bad])
