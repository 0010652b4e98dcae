import itertools
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.publishing import lease
from keras_kv_ckpt.publishing.server import Server
from tests.publish.helpers import USERS, is_tidy
from tests.publish.servers import running_redis
from tests.servers import free_ports


def publish_until(count, checkpoint, url, admin, full):
    """Publishes as a process would that dies after `count` commands. Returns whether it got to the end."""
    stream, sent = Server.stream, itertools.count()

    def dying(server, commands, in_flight=1):
        def limited():
            for command in commands:
                if next(sent) >= count:
                    raise SystemExit
                yield command

        return stream(server, limited(), 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "stream", dying)
        try:
            kv.publish(checkpoint, url, full=full)
        except SystemExit:
            admin.delete("kv-ckpt:default:lease")  # as time would
            return False
    return True


@pytest.mark.parametrize("then", ["same", "another"])
@pytest.mark.parametrize("full", [True, False])
def test_death_after_any_command(run, redis_url, client, admin, full, then):
    first, second = run.save(), run.change(np.arange(-50, 800), np.arange(1000, 1300)).save()
    third = run.change([1, 1001], [2, -3]).save()
    seen = []
    for count in itertools.count():
        kv.publish(first, redis_url)
        if publish_until(count, second, redis_url, admin, full):
            break
        seen.append(run.seen_by(client))
        following = second if then == "same" else third
        kv.publish(following, redis_url)
        assert run.seen_by(client) == following.step
        assert is_tidy(admin)
    assert set(seen) == {1, 2}
    assert seen == sorted(seen)


def test_a_killed_process_blocks_nobody(run, redis_url, client, admin):
    run.save()
    script = (
        "import os, sys, keras_kv_ckpt as kv, keras_kv_ckpt.publishing.lease as lease\n"
        "lease.LEASE_SECONDS = 1\n"
        "kv.publish(*sys.argv[1:], progress=lambda rows: os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, run.directory, redis_url]).returncode == 9
    with pytest.raises(kv.PublishError, match="not published"):
        client.version()
    kv.publish(run.directory, redis_url)
    assert run.seen_by(client) == 1
    assert is_tidy(admin)


def test_ctrl_c_leaves_nothing_behind(run, redis_url, client, admin):
    def interrupt(rows):
        raise KeyboardInterrupt

    kv.publish(run.save(), redis_url)
    with pytest.raises(KeyboardInterrupt):
        kv.publish(run.change([1]).save(), redis_url, progress=interrupt)
    assert run.seen_by(client) == 1
    assert is_tidy(admin)


def once(action):
    pending = [action]
    return lambda rows: pending and pending.pop()()


def test_a_second_publisher_is_turned_away(run, redis_url, client, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.5)
    first, second = run.save(), run.change([1]).save()

    def intrude():
        with pytest.raises(kv.PublishError, match="Another publisher"):
            kv.publish(second, redis_url)
        kv.publish(second, redis_url, model="another")

    kv.publish(first, redis_url, progress=once(intrude))
    assert run.seen_by(client) == 1


@pytest.mark.parametrize(
    "tables", [["users"], ["users", "items"]], ids=["before its switch", "while sending"]
)
def test_a_stalled_publisher_changes_nothing_once_overtaken(run, redis_url, client, admin, tables):
    first, second = run.save(), run.change([1]).save()
    kv.publish(second, redis_url)
    third = run.change([2]).save()

    def overtake(rows):
        if rows > 100 and client.version().step == 2:  # when the first table has been sent
            admin.delete("kv-ckpt:default:lease")
            kv.publish(third, redis_url)

    with pytest.raises(kv.PublishError, match="another publisher took over"):
        kv.publish(first, redis_url, tables=tables, overwrite=True, progress=overtake)
    assert run.seen_by(client) == 3
    assert is_tidy(admin)


def test_an_evicted_table_raises_until_it_is_published_again(run, redis_url, client, admin):
    kv.publish(run.save(), redis_url)
    kv.publish(run.change([1]).save(), redis_url)
    assert run.seen_by(client) == 2
    admin.delete(*admin.keys("*:users"))
    with pytest.raises(kv.PublishError, match=r"lost the tables \['users'\]"):
        client.lookup("users", [1])
    sent = kv.publish(run.directory, redis_url).tables
    assert (sent["users"].rows, sent["items"].rows) == (USERS, 0)
    assert run.seen_by(client) == 2


def test_evicted_changes_raise_until_they_are_published_again(run, redis_url, client, admin, monkeypatch):
    kv.publish(run.save(), redis_url)
    with monkeypatch.context() as patch:
        patch.setattr(lease.Lease, "merge", lambda self, table: admin.delete(*admin.keys("*:changes:*"), "-"))
        with pytest.raises(kv.PublishError, match="Publish again"):
            kv.publish(run.change([1]).save(), redis_url)
    with pytest.raises(kv.PublishError, match="lost the tables"):
        run.seen_by(client)
    kv.publish(run.directory, redis_url)
    assert run.seen_by(client) == 2
    assert is_tidy(admin)


def test_rows_evicted_on_the_way_are_never_served(run, redis_url, admin):
    def evict(rows):
        admin.delete(*admin.keys("*:users"), "-")

    with pytest.raises(kv.PublishError, match="nothing was published"):
        kv.publish(run.save(), redis_url, progress=evict)
    assert admin.keys() == []


def test_a_damaged_checkpoint_is_never_served(run, redis_url, client, admin):
    kv.publish(run.save(), redis_url)
    newest = run.change([1]).save()
    [file] = (run.directory / newest.id).glob("table-1.rows.*")
    file.write_bytes(b"x" + file.read_bytes()[1:])
    with pytest.raises(kv.CheckpointError, match=file.name):
        kv.publish(newest, redis_url)
    assert run.seen_by(client) == 1
    assert is_tidy(admin)


def test_rows_that_are_not_finite_are_never_served(run, tmp_path, redis_url, admin):
    kv.write_checkpoint(run.save(), tmp_path / "tfra", "tfra", tables=["users"], slots=False)
    [file] = (tmp_path / "tfra").rglob("*-values")
    file.write_bytes(np.float32("nan").tobytes() + file.read_bytes()[4:])
    with pytest.raises(kv.CheckpointError, match="NaN or infinity at key"):
        kv.publish(tmp_path / "tfra", redis_url)
    assert admin.keys() == []


def test_a_full_server_keeps_the_old_version(run, redis_url, client, admin):
    kv.publish(run.save(), redis_url)
    run.tables["users"].upsert(np.arange(10**6, 10**6 + 200_000), np.ones((200_000, 4)))
    larger = run.change([1]).save()
    admin.config_set("maxmemory", admin.info("memory")["used_memory"] + 3_000_000)
    try:
        with pytest.raises(kv.PublishError, match="Raise `maxmemory`"):
            kv.publish(larger, redis_url)
        assert run.seen_by(client) == 1
        assert is_tidy(admin)
    finally:
        admin.config_set("maxmemory", 0)


def test_a_client_outlives_its_connections(run, redis_url, client, admin):
    kv.publish(run.save(), redis_url)
    assert run.seen_by(client) == 1
    admin.client_kill_filter(_type="normal", skipme=True)
    time.sleep(0.05)
    assert run.seen_by(client) == 1


def test_a_cluster_is_refused(run, tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", str(*free_ports(1))
    with running_redis(tmp_path, *options) as port, pytest.raises(kv.PublishError, match="Redis Cluster"):
        kv.publish(run.save(), f"redis://127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("url", "error"),
    [
        ("redis://nobody:hunter2@127.0.0.1:{port}", kv.PublishError),
        ("redis://127.0.0.1:{port}?username=nobody&password=hunter2", kv.PublishError),
        ("redis://:hunter2/x@127.0.0.1:{port}", ValueError),
        ("redis://:hunter2#@127.0.0.1:{port}", ValueError),
        ("redis://:[hunter2]@127.0.0.1:{port}", ValueError),
        ("redis://:hunter2@127.0.0.1:{port}/ranker", ValueError),
        ("redis://:hunter2@127.0.0.1:{port}?pasword=hunter2", ValueError),
        ("http://:hunter2@127.0.0.1:{port}", ValueError),
        ("unix://:hunter2@{folder}/none.sock", kv.PublishError),
    ],
)
def test_errors_hold_no_password(run, tmp_path, redis_port, url, error):
    url = url.format(port=redis_port, folder=tmp_path)
    with pytest.raises(error) as caught:
        kv.publish(run.save(), url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
