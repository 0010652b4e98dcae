import json
import time
from pathlib import Path

import numpy as np
import pytest

from keras_kv_ckpt import CheckpointError
from keras_kv_ckpt.checkpoint.base import Share
from keras_kv_ckpt.checkpoint.directory import list_checkpoints, open_native
from keras_kv_ckpt.checkpoint.rewrite import rewrite
from keras_kv_ckpt.checkpoint.storage import LocalLocation
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.table.keys import owners_of
from tests.checkpoint.helpers import ADAM, DIM, Cluster, files, load, new_table, records, save, state, train

KEYS = [*range(-20, 3000), -(2**63), 2**63 - 1]


def test_a_chain_goes_on_through_any_number_of_workers(tmp_path):
    cluster, checkpoint = Cluster(tmp_path, 3), None
    cluster.train(KEYS)
    for length, size in enumerate([3, 3, 2, 5, 1, 4]):
        cluster.train([length, 5000 + length], seed=length)
        cluster.remove([100 + length, -length])
        checkpoint, expected = cluster.save(), state(*cluster.tables)
        assert len(checkpoint.chain) == length
        assert not [name for name in files(Path(checkpoint.path)) if name.startswith("worker")]
        cluster = Cluster(tmp_path, size, open_native(tmp_path))
        assert state(*cluster.tables) == expected
        for worker, table in enumerate(cluster.tables):
            assert set(owners_of(table.keys(), size)) == {worker}


@pytest.mark.parametrize("num_workers", [1, 2, 7, 64])
@pytest.mark.parametrize("partition", ["hash", "mod"])
def test_each_key_reaches_exactly_its_worker(tmp_path, partition, num_workers):
    cluster = Cluster(tmp_path, 3)
    cluster.train(KEYS)
    cluster.save()
    cluster.train([1, 2, 9999])
    cluster.remove([3])
    checkpoint, rows = cluster.save(), state(*cluster.tables)["rows"]
    keys = np.array(list(rows))
    owners = owners_of(keys, num_workers) if partition == "hash" else keys % num_workers
    for worker in range(num_workers):
        share = records(checkpoint.read("t", worker, num_workers, partition))
        assert share == {key: rows[key] for key in keys[owners == worker].tolist()}


def test_a_function_chooses_keys(tmp_path):
    checkpoint = save(Writer(tmp_path), new_table(KEYS))
    assert set(records(checkpoint.read("t", partition=lambda keys: keys < -18))) == {-19, -20, -(2**63)}


@pytest.mark.parametrize("shards", [1, 3, 16])
def test_one_worker_of_eight_reads_little_more_than_its_share(tmp_path, monkeypatch, shards):
    source = save(Writer(tmp_path / "a"), new_table(range(200_000)))
    checkpoint = rewrite(source, tmp_path / "b", num_shards=shards)
    sizes, read_into = [], LocalLocation.read_into

    def counting(file, offset, buffers):
        sizes.extend(map(len, buffers))
        read_into(file, offset, buffers)

    monkeypatch.setattr(LocalLocation, "read_into", counting)
    for worker in range(8):
        sizes.clear()
        load(checkpoint, worker=worker, num_workers=8)
        assert 0.12 < sum(sizes) / checkpoint.nbytes < 0.15


def test_a_table_that_the_chief_has_no_row_of(tmp_path):
    key = int(np.flatnonzero(owners_of(np.arange(100), 4) == 2)[0])
    writers = [Writer(tmp_path, worker, 4) for worker in range(4)]
    tables = [{"empty": new_table(), "one": new_table([key] * (worker == 2))} for worker in range(4)]
    proposals = json.loads(json.dumps([w.propose(t) for w, t in zip(writers, tables, strict=True)]))
    for writer, own in zip(writers, tables, strict=True):
        writer.save(own, proposals, background=True)
    checkpoint = open_native(tmp_path)
    assert (load(checkpoint, "one").keys().tolist(), len(load(checkpoint, "empty"))) == ([key], 0)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_worker_that_never_writes_is_named(tmp_path, absent):
    cluster = Cluster(tmp_path, 3)
    cluster.train(KEYS)
    good = cluster.save(max_to_keep=1)
    cluster.train(range(50))
    for writer in cluster.writers:
        writer.timeout = 0.5
    for error in cluster.try_save({0, 1, 2} - {absent}, max_to_keep=1):
        assert isinstance(error, CheckpointError)
        assert f"no word from worker {absent}." in str(error)
    assert [each.id for each in list_checkpoints(tmp_path)] == [good.id]
    for writer in cluster.writers:
        writer.timeout = 30
    newest = cluster.save()
    assert state(load(newest)) == state(*cluster.tables)
    assert files(tmp_path) == [good.id, newest.id]


@pytest.mark.parametrize("failing", [0, 1])
def test_the_failure_of_one_worker_is_told_to_all(tmp_path, failing):
    cluster = Cluster(tmp_path, 3, timeout=600)
    cluster.train(KEYS)
    table = cluster.tables[failing]
    table.update(table.keys()[:1], np.full((1, DIM), np.nan), ADAM)
    for worker, error in enumerate(cluster.try_save()):
        assert "holds NaN" in str(error)
        assert (f"Worker {failing} could not save" in str(error)) == (worker != failing)
    assert list_checkpoints(tmp_path) == []


def test_the_wait_for_a_dead_worker_can_be_abandoned(tmp_path):
    cluster = Cluster(tmp_path, 2, timeout=600)
    chief = cluster.writers[0]
    chief.save({"t": cluster.tables[0]}, cluster.propose(), background=True)
    time.sleep(0.1)
    chief.check()
    assert chief.busy
    chief.abandon()
    with pytest.raises(CheckpointError, match="no word from worker 1"):
        chief.wait()


def test_a_row_on_the_wrong_worker_is_refused(tmp_path):
    cluster = Cluster(tmp_path, 2)
    for table in cluster.tables:
        train(table, [42])
    for error in cluster.try_save():
        assert "holds key 42, which belongs to another" in str(error)


def test_workers_with_different_tables_do_not_commit(tmp_path):
    cluster = Cluster(tmp_path, 2)
    cluster.tables[1] = new_table(dim=3)
    for error in cluster.try_save():
        assert "Every worker must build the same model" in str(error)


def test_negative_keys_go_from_four_shards_to_their_owners_among_three(tmp_path):
    cluster = Cluster(tmp_path, 4)
    cluster.train([*range(-20, 0), -(2**63)])
    tables = Cluster(tmp_path, 3, cluster.save()).tables
    assert state(*tables) == state(*cluster.tables)
    assert [set(owners_of(table.keys(), 3)) for table in tables] == [{0}, {1}, {2}]


def test_many_admissions_on_one_worker_do_not_fail_the_save(tmp_path):
    cluster, keys = Cluster(tmp_path, 2, min_count=2), np.arange(1_000_000)
    for worker, table in enumerate(cluster.tables):
        table.worker, table.num_workers = worker, 2
    cluster.train(keys)
    cluster.train(keys[200_000:])
    cluster.save()
    cluster.train(keys[owners_of(keys, 2) == 0][:70_000])  # more removals than its waiting keys' log holds
    saved = cluster.save()
    assert saved.tables["t"].rows == 870_000
    assert sum(len(rows) for rows in saved.read_waiting("t", Share())) == 130_000
