import json
import struct

import numpy as np
import pytest
import redis

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.writer import Writer
from tests.checkpoint.helpers import new_table, save
from tests.publish.helpers import PROBE, Run

IDS = {
    "limits": [0, -1, -2, 2**63 - 1, -(2**63), 99],
    "unsigned": np.array([2**64 - 1, 2**63], np.uint64),
    "strings": [["alice", ""], ["Zoë", "never seen"]],
    "repeats": np.array([[5, 5, 6], [7, 5, 6]], np.int32),
    "like the framing": np.frombuffer(b"\r\n$8\r\n*1version\0pool\0\0\0\0", "<i8"),
    "scalar": 5,
    "none": np.empty((0, 3), np.int64),
}


@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("dim", [1, 2, 300])
def test_lookups_equal_the_tables(tmp_path, redis_url, client, dim, mask_zero):
    table = new_table([0, -1, 2**63 - 1, -(2**63), 5], dim=dim, mask_zero=mask_zero)
    table.upsert(["alice", "Zoë", "", 7], np.arange(4.0)[::-1, None].repeat(dim, 1))  # that of 7 is zeros
    table.upsert(IDS["like the framing"], np.ones((3, dim)))
    kv.publish(save(Writer(tmp_path), table), redis_url)
    for ids in IDS.values():
        np.testing.assert_array_equal(client.lookup("t", ids), table.lookup(ids), strict=True)


def test_an_empty_table_gives_initial_rows(tmp_path, redis_url, client):
    table = new_table()
    kv.publish(save(Writer(tmp_path), table), redis_url)
    assert client.lookup("t", [1, 2]).any()
    np.testing.assert_array_equal(client.lookup("t", [1, 2]), table.lookup([1, 2]))


def test_a_lookup_larger_than_the_pipeline(run, redis_url, client):
    kv.publish(run.save(), redis_url)
    ids = np.arange(-150_000, 150_000)
    np.testing.assert_array_equal(client.lookup("users", ids), run.tables["users"].lookup(ids))


def test_another_systems_unseen_ids_are_zeros(run, tmp_path, redis_url, client):
    kv.write_checkpoint(run.save(), tmp_path / "tfra", "tfra", slots=False)
    assert kv.publish(tmp_path / "tfra", redis_url).tables["users"].full
    table = run.tables["users"]
    expected = np.where(table.contains(PROBE)[:, None], table.lookup(PROBE), 0)
    np.testing.assert_array_equal(client.lookup("users", PROBE), expected)


def test_what_is_not_published_raises(run, redis_url, client):
    with pytest.raises(kv.PublishError, match="'default' is not published"):
        client.lookup("users", [1])
    checkpoint = run.save()
    kv.publish(checkpoint, redis_url, tables=["users"])
    assert client.lookup("users", [1]).shape == (1, 4)
    with pytest.raises(kv.PublishError, match=r"No table 'items'.*\['users'\]"):
        client.lookup("items", [1])
    with pytest.raises(TypeError, match="floats lose digits"):
        client.lookup("users", np.array([1.0]))
    sent = kv.publish(checkpoint, redis_url).tables
    assert (sent["users"].rows, sent["items"].rows) == (0, 2500)
    assert run.seen_by(client) == 1


def test_names_are_text_and_never_patterns(tmp_path, redis_url, admin):
    strangers = {b"kv-ckpt:other": b"1", b"kv-ckpt:a:mine": b"2", b"kv-ckpt:*:mine": b"3", b"head": b"4"}
    admin.mset(strangers)
    models = ["a", "a:head", "a%3Ahead", "*", "[a]", "modèle 1"]
    runs = {model: Run(tmp_path / str(i), ["a:b", "*", "[é]"]).change([i]) for i, model in enumerate(models)}
    for incremental in (False, True):
        for model, run in runs.items():
            kv.publish(run.change([10], [20]).save(incremental), redis_url, model=model)
    for model, run in runs.items():
        with kv.RedisClient(redis_url, model=model) as client:
            assert run.seen_by(client) == 2
    assert admin.mget(list(strangers)) == list(strangers.values())
    assert admin.dbsize() == len(strangers) + len(models) * 5
    assert len(admin.keys("kv-ckpt:modèle 1:*:rows:\\[é\\]")) == 1


def test_a_user_confined_to_the_prefix_can_do_everything(run, redis_port, admin):
    admin.execute_command(
        "ACL", "SETUSER", "team", "on", ">p@ss/1", "~team:x:*", "+@all", "-@dangerous", "-scan"
    )
    url = f"redis://team:p%40ss%2F1@127.0.0.1:{redis_port}/3"
    for incremental in (False, True):
        kv.publish(run.change([1], [2]).save(incremental), url, prefix="team:x")
    with kv.RedisClient(url, prefix="team:x") as client:
        assert run.seen_by(client) == 2
    assert admin.dbsize() == 0  # of database 0


@pytest.mark.parametrize("options", [{"decode_responses": True, "protocol": 2}, {"protocol": 3}])
def test_a_client_of_the_users_own(run, redis_port, admin, options):
    with redis.Redis("127.0.0.1", redis_port, **options) as own:
        for incremental in (False, True):
            kv.publish(run.change([1], [2]).save(incremental), own)
        with kv.RedisClient(own) as client:
            assert run.seen_by(client) == 2


def test_a_stranger_can_read_the_documented_layout(run, redis_url, admin):
    kv.publish(run.save(), redis_url)
    manifest = json.loads(admin.hget("kv-ckpt:default:head", "manifest"))
    row = admin.hget("kv-ckpt:default:" + manifest["tables"]["users"]["base"], struct.pack("<q", 7))
    assert list(struct.unpack("<4f", row)) == run.tables["users"].lookup(7).tolist()
