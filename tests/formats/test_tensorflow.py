"""Our bundles against stock TensorFlow's, in both directions."""

import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.storage import locate
from keras_kv_ckpt.formats.bundle.reader import Bundle
from keras_kv_ckpt.formats.folder import Folder
from tests.formats.builders import BundleBuilder, Source, assert_rows, load, rows_of

KEYS = np.arange(0, 9000, 7)


@pytest.mark.parametrize("shards", [None, 3])
def test_tensorflow_reads_our_embedding_variables(tmp_path, shards):
    kv.write_checkpoint(Source(**{"a/e": KEYS, "none": []}), tmp_path, "deeprec", shards=shards)
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(tmp_path))
    tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    units = [f"a/e/part_{number}" for number in range(shards)] if shards else ["a/e"]
    assert (tensors["global_step"], len(tensors)) == (500, 1 + 2 * len(units) * 3 * 9)
    assert sorted(np.concatenate([tensors[f"{unit}-keys"] for unit in units])) == KEYS.tolist()
    for unit in units:
        keys = tensors[f"{unit}/Adam_1-keys"]
        np.testing.assert_array_equal(tensors[f"{unit}-values"], rows_of(keys), strict=True)
        np.testing.assert_array_equal(tensors[f"{unit}/Adam_1-values"], rows_of(keys, salt=2), strict=True)
        np.testing.assert_array_equal(tensors[f"{unit}-versions"], 500 - keys % 13, strict=True)
        assert tensors[f"{unit}-partition_offset"].dtype == np.int32


def test_tensorflow_agrees_with_the_tests_idea_of_a_merged_hash_table(tmp_path):
    prefix = BundleBuilder().hash_table("t", range(0, 10**6, 101)).save(tmp_path / "m")
    keys, values = (tf.train.load_variable(str(prefix), name) for name in ("t/ids", "t"))
    assert sorted(keys) == list(range(0, 10**6, 101))
    np.testing.assert_array_equal(values, rows_of(keys))


def test_we_read_tensorflows_slices_data_files_and_large_index(tmp_path):
    def save(name, tensors):
        names, slices, values = zip(*tensors, strict=True)
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / name), tensor_names=names, shape_and_slices=slices, tensors=values
        )
        return str(tmp_path / name)

    padding = [(f"pad/{number}/{'x' * 1000}", "", np.int32(number)) for number in range(300)]
    table = [("e-keys", "", KEYS), ("e-values", "", rows_of(KEYS)), ("e-versions", "", KEYS[:0])]
    whole = rows_of(range(9000))
    parts = [
        save("a", [*padding, ("t", "9000 4 0,70:-", whole[:70])]),
        save("b", [*table, ("t", "9000 4 70,8930:-", whole[70:])]),
    ]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(tmp_path / "m"))
    assert (tmp_path / "m.index").stat().st_size > 256 << 10  # so it has two blocks
    assert_rows(load(tmp_path, "e"), KEYS)
    bundle = Bundle(Folder(locate(tmp_path)), "m")
    assert len(bundle.names) == 304
    pieces = [next(bundle.slice("t", piece.extents).floats(9000)) for piece in bundle.entry("t").slices]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
