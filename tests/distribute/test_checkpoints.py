import re
import signal
import subprocess
import sys

import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.distribute import jobs
from tests.distribute.cluster import Cluster
from tests.distribute.comparing import assert_same
from tests.processes import ROOT

ALONE = tf.distribute.get_strategy()


def steps(folder):
    return [checkpoint.step for checkpoint in kv.list_checkpoints(folder)]


def assert_the_others_say_why(cluster):
    (*codes, victim), logs = cluster.wait()
    assert victim == -signal.SIGKILL, logs[-1][-3000:]
    for code, log in zip(codes, logs, strict=False):
        assert code == 1, log[-3000:]
        assert "WorkerError: Another worker has stopped" in log, log[-3000:]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, jobs.checkpointed(ALONE, folder)


def test_a_run_on_3_2_5_and_1_workers_equals_an_unbroken_one(unbroken, tmp_path):
    assert_the_others_say_why(Cluster(3, "checkpointed", folder=tmp_path, stop_at=3))
    assert steps(tmp_path)[-1] == 3

    assert_the_others_say_why(Cluster(2, "checkpointed", folder=tmp_path, stop_at=7, in_save=True))
    assert 4 <= steps(tmp_path)[-1] < 7

    codes, logs = Cluster(5, "checkpointed", folder=tmp_path, stop_at=9, how=signal.SIGTERM).wait()
    assert codes == [-signal.SIGTERM] * 5, logs
    assert 9 <= steps(tmp_path)[-1] < 16

    assert {checkpoint.parent is None for checkpoint in kv.list_checkpoints(tmp_path)} == {True, False}
    assert_same([jobs.checkpointed(ALONE, tmp_path)], unbroken[1])


def test_save_restore_and_warm_start_give_each_worker_its_share(unbroken, tmp_path):
    wanted = jobs.save_and_load(ALONE, tmp_path / "alone", unbroken[0])
    results = Cluster(2, "save_and_load", folder=tmp_path / "workers", source=unbroken[0]).results()
    for name in wanted:
        assert_same([result[name] for result in results], wanted[name])
    assert wanted["restored"]["tables"] == unbroken[1]["tables"]


def test_ctrl_c_on_one_worker_saves_on_all_with_several_steps_per_execution(tmp_path):
    options = {"steps": 2, "save_freq": 2}
    codes, logs = Cluster(
        2, "checkpointed", folder=tmp_path / "broken", stop_at=6, how=signal.SIGINT, **options
    ).wait()
    assert all(codes), logs
    assert all("KeyboardInterrupt" in log for log in logs), logs
    assert 6 <= steps(tmp_path / "broken")[-1] < 16
    assert_same(
        [jobs.checkpointed(ALONE, tmp_path / "broken", **options)],
        jobs.checkpointed(ALONE, tmp_path / "whole", **options),
    )


def test_a_stop_or_a_damaged_shard_on_one_worker_is_followed_by_all(tmp_path):
    (first, epochs), (second, same) = Cluster(2, "trouble_on_one_worker", folder=tmp_path).results()
    assert {case: (first[case] + second[case]).tolist() for case in first} == {
        "no checkpoints": [1] * 8 + [0] * 8,
        "no callback": [1] * 16,
        "on_train_batch_begin": [1] * 8 + [0] * 8,
        "on_train_batch_end": [1] * 12 + [0] * 4,
        "on_epoch_end": [1] * 16,
        "damage": [2] * 16,
    }
    assert epochs == same == [0, 1]  # from step 3, and not from the damaged end of the first epoch


def test_the_example_resumes_on_another_number_of_workers():
    script = ROOT / "examples" / "multi_worker.py"
    printed = subprocess.run(
        [sys.executable, script, "--workers", "2", "1"], capture_output=True, text=True, check=True
    ).stdout
    shares = [int(users.replace(",", "")) for users in re.findall(r"holds ([\d,]+) users", printed)]
    assert shares[0] + shares[1] == shares[2]
    assert abs(shares[0] / shares[1] - 1) < 0.1
    assert "resumes at epoch 3" in printed
