import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.publishing import client as client_module
from keras_kv_ckpt.publishing.publisher import Sent
from tests.checkpoint.helpers import new_table, save
from tests.publish.helpers import USERS, Run, is_tidy
from tests.publish.servers import running_redis


@pytest.mark.parametrize("incremental", [True, False])
def test_a_later_publish_sends_only_what_changed(run, redis_url, client, admin, incremental):
    assert kv.publish(run.save(), redis_url).tables["users"] == Sent(True, USERS, 0)
    assert run.seen_by(client) == 1
    run.change([1, 2, -5], [3]).save(incremental)
    newest = run.change([2, 4], [1, 6]).save(incremental)
    assert (newest.parent is not None) == incremental
    received = admin.info("stats")["total_net_input_bytes"]
    steps = []
    published = kv.publish(run.directory, redis_url, progress=steps.append)
    assert admin.info("stats")["total_net_input_bytes"] - received < 20_000  # the tables take 280,000
    assert published.tables["users"] == Sent(False, 3, 3)
    assert sum(steps) == sum(map(len, run.tables.values()))
    version = client.version()
    assert (version.id, version.step, version.checkpoint) == (published.version, 3, newest.id)
    assert run.seen_by(client) == 3
    assert is_tidy(admin)


def test_the_same_checkpoint_again_changes_nothing(run, redis_url):
    first, again = kv.publish(run.save(), redis_url), kv.publish(run.directory, redis_url)
    assert again.version == first.version
    assert again.tables["users"] == Sent(False, 0, 0)


def test_a_rollback_and_a_new_branch(run, redis_url, client, admin):
    first = run.save()
    kv.publish(run.change([1, -5], [3]).save(), redis_url)
    assert kv.publish(first, redis_url).tables["users"] == Sent(False, 2, 1)
    assert run.seen_by(client) == 1
    kv.publish(run.directory, redis_url)
    branch = Run(run.directory)  # the same rows as at first
    branch.step, branch.expected = 2, run.expected
    branch.writer.resume_from(first, branch.tables)
    assert branch.change([8]).save().parent == first.id
    kv.publish(run.directory, redis_url)
    assert run.seen_by(client) == 3
    assert is_tidy(admin)


@pytest.mark.parametrize("format", ["keras-kv-ckpt", "tfra"])
def test_changes_are_found_in_redis_if_the_served_checkpoint_is_gone(
    run, tmp_path, redis_url, client, admin, format
):
    def publish():
        kv.write_checkpoint(run.save(), tmp_path / "release", format, overwrite=True)
        sent = kv.publish(tmp_path / "release", redis_url).tables["users"]
        keys = run.tables["users"].keys()
        np.testing.assert_array_equal(client.lookup("users", keys), run.tables["users"].lookup(keys))
        assert is_tidy(admin)
        return sent

    assert publish() == Sent(True, USERS, 0)
    run.change([1, -5], [2, 3])
    assert publish() == Sent(False, 2, 2)
    assert publish() == Sent(False, 0, 0)
    run.change(np.arange(4, USERS))  # too many to be worth comparing
    assert publish() == Sent(True, USERS - 1, 0)


def test_everything_is_sent_if_the_served_checkpoint_is_damaged(run, redis_url, client, admin):
    first = run.save()
    kv.publish(first, redis_url)
    run.change([1], [2]).save(incremental=False)
    for file in (run.directory / first.id).glob("table-*"):
        file.write_bytes(b"x" + file.read_bytes()[1:])
    assert kv.publish(run.directory, redis_url).tables["users"] == Sent(True, USERS - 1, 0)
    assert run.seen_by(client) == 2
    assert is_tidy(admin)


def test_full_replaces_rows_that_were_edited_in_redis(run, redis_url, client, admin):
    kv.publish(run.save(), redis_url)
    admin.hset(*admin.keys("*:users"), bytes(8), bytes(16))
    assert run.seen_by(client) is None
    assert kv.publish(run.directory, redis_url, full=True).tables["users"] == Sent(True, USERS, 0)
    assert run.seen_by(client) == 1


def test_a_new_pool_reaches_readers_with_the_changes(run, redis_url, client):
    kv.publish(run.save(), redis_url)
    assert run.seen_by(client) == 1
    run.tables["users"].pool = np.full((3, 4), 7, np.float32)
    assert not kv.publish(run.save(), redis_url).tables["users"].full
    assert run.seen_by(client) == 2


def test_served_tables_are_not_lost_unasked(run, tmp_path, redis_url, client, admin):
    kv.publish(run.save(), redis_url)
    wider = save(Writer(run.directory), {"users": new_table([1], dim=8), "items": run.tables["items"]})
    with pytest.raises(FileExistsError, match=r"\['users'\].*overwrite=True"):
        kv.publish(wider, redis_url)
    with pytest.raises(FileExistsError, match=r"\['items'\]"):
        kv.publish(kv.open_checkpoint(run.directory, step=1), redis_url, tables="users")
    assert run.seen_by(client) == 1
    kv.publish(wider, redis_url, tables=["users"], overwrite=True)
    assert client.lookup("users", [1, 2]).shape == (2, 8)
    assert is_tidy(admin, tables=1)


@pytest.mark.parametrize("full", [False, True])
def test_a_switch_in_the_middle_of_a_lookup(run, redis_url, client, monkeypatch, full):
    kv.publish(run.save(), redis_url)
    pending = [run.change(np.arange(0, USERS, 9), [1, 2000]).save()]
    commands = client_module._Lookup.commands

    def interleaved(lookup):
        if pending and lookup.name == "items":
            kv.publish(pending.pop(), redis_url, full=full)
        return commands(lookup)

    monkeypatch.setattr(client_module._Lookup, "commands", interleaved)
    assert run.seen_by(client) == 2


def test_threads_see_only_whole_versions(run, tmp_path, redis_url, client):
    checkpoints = [run.change(np.arange(i, USERS, 11), np.arange(i + 5, USERS, 97)).save() for i in range(3)]
    checkpoints.append(kv.write_checkpoint(checkpoints[0], tmp_path / "elsewhere"))
    kv.publish(checkpoints[0], redis_url)
    done = threading.Event()

    def read():
        seen = set()
        while not done.is_set():
            seen.add(run.seen_by(client))
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for i, checkpoint in enumerate(checkpoints * 3):
                kv.publish(checkpoint, redis_url, full=i % 3 == 0)
                assert run.seen_by(client) == checkpoint.step
        finally:
            done.set()
    assert set.union(*(reader.result() for reader in readers)) <= {1, 2, 3}


def test_a_replica_serves_the_same_rows(run, tmp_path, redis_url, redis_port, admin):
    admin.config_set("repl-diskless-sync-delay", 0)
    with (
        running_redis(tmp_path, "--replicaof", "127.0.0.1", str(redis_port)) as port,
        kv.RedisClient(replica := f"redis://127.0.0.1:{port}") as client,
    ):
        for step in (1, 2):
            kv.publish(run.change([step], [step + 10]).save(), redis_url)
            admin.pipeline(transaction=False).set("mark", step).wait(1, 30_000).execute()
            assert run.seen_by(client) == step
        with pytest.raises(kv.PublishError, match="Publish to the primary"):
            kv.publish(run.directory, replica)
