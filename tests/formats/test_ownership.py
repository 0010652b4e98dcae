import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.formats import ownership
from tests.formats.builders import EXTREMES, SAMPLES

KEYS = np.array([*EXTREMES, 1001, -1001, 21845, 21846, 43690, 43691, 2**31 + 5, 2**40 + 1])


def owners(rule, count, keys=KEYS, **options):
    masks = np.array([rule(worker, count, **options)(keys) for worker in range(count)])
    assert (masks.sum(axis=0) == 1).all()
    return masks.argmax(axis=0).tolist()


def test_modulo_rules_never_go_negative():
    assert owners(ownership.easyrec, 3) == [key % 3 for key in KEYS.tolist()]
    assert owners(ownership.deeprec, 3) == [key % 1000 % 3 for key in KEYS.tolist()]
    assert owners(ownership.tfra, 3, cuda=False) == [key % 3 for key in KEYS.tolist()]


def test_hash_ranges_give_the_first_partitions_one_more():
    keys = np.array([0, 21845, 21846, 43690, 43691, 65535, 65536, -1])
    assert owners(ownership.deeprec_hashtable, 3, keys) == [0, 0, 1, 1, 2, 2, 0, 2]
    assert owners(ownership.deeprec_hashtable, 7, slice_size=7) == [key % 2**64 % 7 for key in KEYS.tolist()]


def test_tfra_rule_agrees_with_real_shards():
    for shard in range(3):
        file = f"tfra-fs-adam/TFRADynamicEmbedding/user_emb-parameter_mht_{shard + 1}of3_rank0_size1-keys"
        assert set(owners(ownership.tfra, 3, np.fromfile(SAMPLES / file, np.int64))) == {shard}


def test_a_coalesced_child_gets_its_index_back():
    keys = ownership.child_keys(np.array([5, -1, 2**52 + 5]))
    assert keys.tolist() == [5, 2**52 - 1, 5]
    assert ownership.coalesced(3)(keys[:2]).tolist() == [3 * 2**52 + 5, 4 * 2**52 - 1]
    with pytest.raises(kv.CheckpointError, match="Key -1 does not fit in 52 bits"):
        ownership.coalesced(3)(np.array([-1]))


def test_a_worker_must_be_one_of_them():
    with pytest.raises(ValueError, match="`worker`"):
        ownership.easyrec(3, 3)
