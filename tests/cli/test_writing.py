import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.formats.writing import FORMATS
from tests.checkpoint.helpers import load, save, state
from tests.formats.builders import BundleBuilder, easyrec_fixed, tfra_pair
from tests.publish.helpers import USERS


def test_compact_keeps_everything_in_one_checkpoint(cli, run):
    save(run.writer, run.tables, step=4, dense={"kernel": np.arange(3.0)})
    assert cli("compact", "ckpt", "out").out.startswith("Wrote 7,500 rows of 2 tables to ")
    [written] = kv.list_checkpoints("out")
    assert (written.parent, written.step, written.dense()["kernel"].tolist()) == (None, 4, [0, 1, 2])
    assert state(load(written, "users")) == state(run.tables["users"])


def test_compact_in_place_only_when_told(cli, run):
    cli("compact", "ckpt", "ckpt").fails(5, "--overwrite")
    assert len(kv.list_checkpoints("ckpt")) == 3
    assert cli("compact", "ckpt", "ckpt", "--best", "--overwrite").code == 0
    assert [(each.step, each.parent) for each in kv.list_checkpoints("ckpt")] == [(2, None)]
    assert cli("verify", "ckpt").code == 0


def test_reshard(cli, run, tmp_path):
    assert cli("reshard", "ckpt", "out", "--shards", 3, "--json").json["rows"]["users"] == USERS
    assert len(list((tmp_path / "out").rglob("table-0.rows.*"))) == 3
    assert cli("diff", "ckpt", "out").code == 0
    cli("reshard", "ckpt", "other", "--shards", 0).fails(2, "--shards")
    cli("reshard", "ckpt", "other").fails(2, "--shards")


@pytest.mark.parametrize("format", FORMATS)
def test_every_command_on_every_format(cli, run, redis_url, format):
    first = run.checkpoints[0].path
    shards = 1 if format.startswith("tfra") else 3  # TFRA splits its one shard as it loads
    assert cli("convert", first, "there", "--to", format).code == 0
    assert cli("reshard", "there", "resharded", "--shards", shards).code == 0
    assert cli("compact", "resharded", "compacted").code == 0
    assert cli("convert", "compacted", "back").code == 0
    assert format.startswith(cli("inspect", "compacted", "--json").json["format"])
    assert cli("verify", "compacted").code == 0
    assert cli("diff", first, "there").code == cli("diff", "resharded", "back").code == 0
    assert cli("diff", "compacted", "ckpt", "--json").json["tables"]["users"]["changed"] == 2
    row = cli("get", "there", "users", 9, "--json").json["rows"][0]["values"]
    assert cli("publish", "there", redis_url).code == 0
    with kv.RedisClient(redis_url) as client:
        assert client.lookup("users", 9).tobytes() == np.float32(row).tobytes()
    assert np.float32(row).tobytes() == run.tables["users"].lookup(9).tobytes()


def test_convert_one_table_to_a_parquet_file(cli, run):
    command = "convert", "ckpt", "users.parquet", "--table", "users", "--no-slots"
    assert cli(*command).code == 0
    report = cli("inspect", "users.parquet", "--json").json
    assert (report["format"], list(report["tables"]), report["tables"]["users"]["slots"]) == (
        "parquet",
        ["users"],
        [],
    )
    cli(*command).fails(5, "--overwrite")


def test_a_refusal_writes_nothing(cli, run, tmp_path):
    cli("convert", "ckpt", "out", "--to", "deeprec").fails(4, "negative")
    cli("convert", "ckpt", "out", "--to", "onnx").fails(2, "'deeprec'")
    cli("convert", "ckpt", "out", "--table", "nope").fails(4, "'users'")
    assert not list(tmp_path.glob("out/**/*"))


def test_publish(cli, run, redis_url, monkeypatch):
    assert "everything" in cli("publish", "ckpt", redis_url, "--best", "--model", "rank:é").out
    monkeypatch.setenv("KV_CKPT_REDIS_URL", redis_url)
    report = cli("publish", "ckpt", "--model", "rank:é", "--json").json
    assert report["tables"]["users"] == {"full": False, "rows": 2, "removed": 1}
    with kv.RedisClient(redis_url, model="rank:é") as client:
        assert (client.version().id, run.seen_by(client)) == (report["version"], 3)
    assert (
        cli("publish", "ckpt", "--model", "rank:é", "--full", "--json").json["tables"]["users"]["rows"]
        == USERS
    )
    cli("publish", "ckpt", "--model", "rank:é", "--table", "users").fails(
        5, "'items'", "--overwrite", "--model"
    )


def test_paths_as_people_type_them(cli, run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli("compact", "~/ckpt/", "modèle [1] *").code == 0
    for path in ("./modèle [1] */", tmp_path / "modèle [1] *", f"file://{tmp_path}/modèle [1] *"):
        assert cli("diff", path, "ckpt").code == 0


def test_by_url(cli, run, request):
    url = f"memory://{request.node.name}/ckpt"
    assert cli("convert", "ckpt", url, "--to", "tfra").code == 0
    assert cli("verify", url).code == cli("diff", url, "ckpt").code == cli("get", url, "users", -5).code == 0
    cli("convert", "ckpt", url).fails(5, url)


def test_names_cannot_steer_the_terminal(cli, run, tmp_path):
    name = "[bold]é\x1b[2J\n"
    save(Writer(tmp_path / "odd"), {name: run.tables["items"]})
    assert "[bold]é\\x1b[2J\\n" in cli("inspect", "odd").out
    assert list(cli("inspect", "odd", "--json").json["tables"]) == [name]


def test_a_dash_is_no_destination(cli, run, tmp_path):
    cli("convert", "ckpt", "-").fails(2, "standard output")
    assert not (tmp_path / "-").exists()


def test_a_format_is_kept_only_so_that_its_model_finds_the_tables(cli, tmp_path):
    tfra_pair(tmp_path / "variables", "t", range(5))
    assert cli("compact", "variables", "out", "--dim", 4).code == 0
    assert (tmp_path / "out/t_mht_1of1_rank0_size1-keys").exists()
    easyrec_fixed(tmp_path / "fixed", "t", 9)
    cli("reshard", "fixed", "no", "--shards", 2, "--dim", 4).fails(4, "fixed-size", "convert --to")
    BundleBuilder(1).hash_table("t", range(5)).save(tmp_path / "hashed/model.ckpt-1")
    cli("compact", "hashed", "no").fails(4, "HashTable")
