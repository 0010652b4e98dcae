import functools
import pickle

import numpy as np
import pytest
import tensorflow as tf

from keras_kv_ckpt.table.keys import owners_of
from tests.distribute import jobs
from tests.distribute.cluster import Cluster
from tests.distribute.comparing import assert_same
from tests.processes import run_python


@functools.cache
def expected():
    return jobs.all_cases(tf.distribute.get_strategy())


@pytest.mark.parametrize(("count", "chief"), [(2, False), (3, True)])
def test_any_number_of_workers_equals_one_process(count, chief):
    results = Cluster(count, "all_cases", chief).results()
    for name, wanted in expected().items():
        assert_same([result[name] for result in results], wanted)
        for worker, result in enumerate(results):
            keys = np.array([key for _, key in result[name]["tables"]["items"]])
            assert (owners_of(keys, count) == worker).all()


def test_several_devices_in_one_process_equal_one():
    printed = run_python("""
        import pickle, tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from tests.distribute import jobs
        print(pickle.dumps(jobs.all_cases(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))).hex())
    """)
    for name, result in pickle.loads(bytes.fromhex(printed)).items():
        assert_same([result], expected()[name])


def test_a_shuffle_gives_each_example_once_or_raises(tmp_path):
    first, second = Cluster(2, "counts_after_shuffles", folder=tmp_path).results()
    for name in ("one seed", "files"):
        assert (first[name] + second[name]).tolist() == [1] * 60
    for name in ("no seed", "two seeds"):
        assert all("Give `shuffle` a `seed`" in outcomes[name] for outcomes in (first, second))


def test_uneven_batches_idle_workers_and_a_late_worker_all_finish(tmp_path):
    first, second = Cluster(2, "rough_edges", folder=tmp_path, late=40).results()
    assert (first["counts"] + second["counts"]).tolist() == [76] + [2] * 33 + [1] * 10
    alone = jobs.crowd_one_worker(tf.distribute.get_strategy())
    assert sorted(first["crowded"] + second["crowded"]) == sorted(alone)
    assert first["bounded"] + second["bounded"] == 11
    assert (first["pool"] == second["pool"]).all()
    for facts in (first, second):
        assert facts["finite"]
        np.testing.assert_allclose(facts["predictions"], first["eager"], atol=1e-5)
        ways_out = [
            "call the layer",
            "strategy.scope",
            "`tf.data`",
            "larger batch",
            "L1L2",
            *["kv.restore"] * 4,
        ]
        for way_out, message in zip(ways_out, facts["refusals"], strict=True):
            assert way_out in message
        assert facts["plain"] == pytest.approx(jobs.plain_model(tf.distribute.get_strategy()))


def test_the_stock_strategy_is_refused():
    printed = run_python("""
        import keras_kv_ckpt as kv
        from tensorflow import distribute
        for make in (distribute.MultiWorkerMirroredStrategy, distribute.experimental.CentralStorageStrategy):
            with make().scope():
                try:
                    kv.KvEmbedding(4)
                except ValueError as error:
                    print(error)
    """)
    assert printed.count("kv.MultiWorkerStrategy()") == 2
