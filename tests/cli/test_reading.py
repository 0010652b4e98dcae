import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint.writer import Writer
from tests.checkpoint.helpers import new_table, save
from tests.formats.builders import BundleBuilder, easyrec_table, sample
from tests.publish.helpers import USERS


def flip(checkpoint, pattern):
    file = min(Path(checkpoint.path).glob(pattern))
    content = bytearray(file.read_bytes())
    content[40] ^= 1
    file.write_bytes(content)
    return file


def bare_easyrec(folder, **dims):
    """Files as EasyRec writes them, which store no dim. Key `k` has the row `[k, k, ...]`."""
    folder = folder / "model.ckpt-7-embedding"
    folder.mkdir(parents=True)
    for name, dim in dims.items():
        np.arange(3, dtype="<i8").tofile(folder / f"embed-{name}-part-0.key")
        np.arange(3, dtype="<f4").repeat(dim).tofile(folder / f"embed-{name}-part-0.val")
    return folder


def test_inspect_lists_checkpoints_chains_and_tables(cli, run):
    report = cli("inspect", "ckpt", "--json").json
    ids = [checkpoint.id for checkpoint in run.checkpoints]
    listed = [(each["id"], each["step"], each["parent"], each["best"]) for each in report["checkpoints"]]
    assert listed == [(ids[0], 1, None, False), (ids[1], 2, ids[0], True), (ids[2], 3, ids[1], False)]
    assert (report["id"], report["chain"], report["metadata"]) == (ids[2], ids[:2], {"day": "lundi é"})
    assert (report["tables"]["users"]["rows"], report["tables"]["users"]["dim"]) == (USERS, 4)
    assert report["chain_bytes"] == sum(file.stat().st_size for file in run.directory.rglob("*.bin"))
    assert cli("inspect", "ckpt", "--best", "--json").json["step"] == 2
    assert cli("inspect", "ckpt", "--step", 1, "--json").json["id"] == ids[0]
    lines = [" ".join(line.split()) for line in cli("inspect", "ckpt").out.splitlines()]
    assert lines[2].endswith("val_loss 0.25 best")
    assert "users 5,000 4 280.0 kB momentum, velocity" in lines
    assert 'metadata: {"day": "lundi é"}' in lines


@pytest.mark.parametrize("which", [0, 2])
def test_inspect_marks_damage_and_still_lists_the_rest(cli, run, which):
    flip(run.checkpoints[which], "manifest.json")
    result = cli("inspect", "ckpt")
    result.fails(3, run.checkpoints[which].id)
    assert ["DAMAGED" in line for line in result.out.splitlines()[1:]] == [which == 0, which == 0, True]


def test_inspect_another_systems_directory(cli, run):
    cli("convert", "ckpt", "deeprec", "--to", "deeprec", "--step", 1)
    report = cli("inspect", "deeprec", "--json").json
    assert (report["format"], report["step"], report["steps"]) == ("deeprec", 1, [1])
    assert report["tables"]["items"]["rows"] == USERS // 2
    assert "deeprec" in cli("inspect", "deeprec").out
    cli("inspect", "deeprec", "--best").fails(4, "no best")


def test_verify_finds_the_flipped_bit_and_all_that_depends_on_it(cli, run):
    result = cli("verify", "ckpt", "--json")
    assert (result.code, [each["step"] for each in result.json["checkpoints"]]) == (0, [1, 2, 3])
    file = flip(run.checkpoints[1], "table-1.rows.*")
    result = cli("verify", "ckpt")
    result.fails(3, "2 of 3 checkpoints")
    assert [line.split()[0] for line in result.out.splitlines()] == ["ok", "DAMAGED", "DAMAGED"]
    assert result.out.count(str(file)) == 2
    assert cli("verify", "ckpt", "--json").json["ok"] is False
    assert cli("verify", "ckpt", "--step", 1).code == cli("verify", run.checkpoints[0].path).code == 0


def test_verify_names_a_missing_link(cli, run):
    shutil.rmtree(run.checkpoints[1].path)
    result = cli("verify", "ckpt")
    assert result.code == 3
    assert f"needs {run.checkpoints[1].id}" in result.out


def test_verify_another_systems_checksums(cli, run, tmp_path):
    cli("convert", "ckpt", "deeprec", "--to", "deeprec", "--step", 1)
    assert cli("verify", "deeprec").code == 0
    file = max((tmp_path / "deeprec").glob("*.data-*"), key=lambda each: each.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert cli("verify", "deeprec").code == 3


@pytest.mark.parametrize("ids", [[2, -5, -(2**63), 2], list(range(5, 700))], ids=["seeks", "scan"])
def test_get_gives_rows_bit_for_bit(cli, run, ids):
    result, table = cli("get", "ckpt", "users", *ids, "--json"), run.tables["users"]
    rows = result.json["rows"]
    assert (result.code, [row["id"] for row in rows]) == (0, ids)
    assert np.array([row["values"] for row in rows], np.float32).tobytes() == table.lookup(ids).tobytes()
    assert [row["count"] for row in rows] == table.counts(ids).tolist()


def test_get_strings_unseen_ids_and_padding(cli, tmp_path):
    table = new_table([7, -1], mask_zero=True)
    table.upsert(["Zoë", "7", "007", "-x"], np.arange(16).reshape(4, 4))
    save(Writer(tmp_path / "ckpt"), table)

    def check(code, ids, *options):
        result = cli("get", "ckpt", "t", *options, *ids, "--json")
        assert result.code == code
        values = np.array([row["values"] for row in result.json["rows"]], np.float32)
        np.testing.assert_array_equal(values, table.lookup(ids))

    check(0, [7, "Zoë", "007", 2**64 - 1])
    check(0, ["7", "-x"], "--strings")
    check(1, [8, "unseen", 0, ""])
    lines = [line.split() for line in cli("get", "ckpt", "t", "Zoë", 8, "--slots").out.splitlines()]
    assert lines[1][0] == '"Zoë"'
    assert lines[1][-5:] == ["stored", "[0.0,", "1.0,", "2.0,", "3.0]"]
    assert [lines[2][0], lines[3][0], lines[4][4]] == ["momentum", "velocity", "initial"]
    cli("get", "ckpt", "t", 7, "--jsno").fails(2, "--jsno", "--strings")
    cli("get", "ckpt", "t", 2**64).fails(2, "64 bits")
    cli("get", "ckpt", "nope", 7).fails(4, "['t']")


def test_options_for_files_that_do_not_describe_themselves(cli, tmp_path):
    folder = bare_easyrec(tmp_path, a=2, b=3)
    result = cli("get", folder, "b", 2, 9, "--dim", "a=2", "--dim", "b=3", "--json")
    assert [row["values"] for row in result.json["rows"]] == [[2, 2, 2], None]
    cli("inspect", folder, "--dim", "a=5").fails(4, "--dim")
    cli("inspect", folder, "--dim", "a=2", "--dim", 3).fails(2, "TABLE=VALUE")
    cli("inspect", folder, "--dim", "two").fails(2, "whole number")
    cli("inspect", folder, "--key-dtype", "int8").fails(2, "--key-dtype")


def test_diff_counts_and_lists_keys(cli, run):
    result = cli("diff", "ckpt", "--old-step", 1, "--keys", 5, "--json")
    users = result.json["tables"]["users"]
    assert (result.code, result.json["same"]) == (1, False)
    assert [users[kind] for kind in ("added", "removed", "changed", "unchanged")] == [2, 2, 2, USERS - 4]
    assert users["keys"] == {"added": [-(2**63), -5], "removed": [3, 4], "changed": [1, 2]}
    text = cli("diff", run.checkpoints[0].path, "ckpt", "--new-step", 2, "--table", "users", "--keys", 1).out
    assert text.splitlines()[1].split() == ["users", "1", "1", "2", "4,997"]
    assert "users changed: 1 ..." in text
    assert cli("diff", "ckpt", "ckpt").code == 0
    cli("diff", "ckpt").fails(2, "--old-step")
    cli("diff", "ckpt", "ckpt", "--table", "nope").fails(4, "'nope'")


def test_diff_pairs_tables_that_formats_spell_differently(cli, tmp_path):
    ours = save(Writer(tmp_path / "ours"), {"input/uid": new_table([1, 2]), "extra": new_table()})
    kv.write_checkpoint(ours, "theirs", "easyrec", tables=["input/uid"], slots=False)
    for sides, note in ((("ours", "theirs"), "only in OLD"), (("theirs", "ours"), "only in NEW")):
        result = cli("diff", *sides, "--json")
        tables = result.json["tables"]
        assert (result.code, len(tables), tables.pop("extra")["notes"]) == (1, 2, [note])
        [shared] = tables.values()
        assert (shared["same"], shared["unchanged"]) == (True, 2)
        assert shared["notes"] == ["slots not compared: momentum, velocity"]


def test_damage_in_one_of_another_systems_saves_hides_no_other(cli, tmp_path):
    for step in (1, 2, 10):
        BundleBuilder(step).unit("t", range(9)).save(tmp_path / f"model/model.ckpt-{step}")
    (tmp_path / "model/model.ckpt-2.index").write_bytes(b"cut")
    result = cli("verify", "model", "--json")
    assert (result.code, [each["ok"] for each in result.json["checkpoints"]]) == (3, [True, False, True])
    assert cli("inspect", "model", "--json").json["steps"] == [1, 10]
    for file in tmp_path.glob("model/model.ckpt-[12]*"):
        if not file.name.startswith("model.ckpt-1."):
            file.unlink()
    cli("verify", "model").fails(3, "model.ckpt-10.index is missing")


def test_verify_checks_folders_of_tables_that_have_no_bundles(cli, tmp_path):
    for step in (1, 2):
        easyrec_table(tmp_path / f"model/model.ckpt-{step}-embedding", "t", range(9))
    min(tmp_path.glob("model/model.ckpt-1-embedding/*")).unlink()
    assert [each["ok"] for each in cli("verify", "model", "--json").json["checkpoints"]] == [False, True]


def test_verify_leaves_out_saves_that_tfra_has_overwritten(cli, tmp_path):
    folder = sample("tfra-fs-adam", tmp_path)
    for file in list(folder.glob("ckpt-4.*")):
        shutil.copy(file, folder / file.name.replace("-4.", "-3."))
    result = cli("verify", folder, "--json")
    assert (result.code, [Path(each["path"]).name for each in result.json["checkpoints"]]) == (0, ["ckpt-4"])
    cli("verify", folder / "ckpt-3").fails(4, "overwrites")


def test_a_vector_index_beside_parquet_files_is_no_damage(cli, run, tmp_path):
    cli("convert", "ckpt", "vectors", "--to", "parquet")
    (tmp_path / "vectors/users.index").write_text("faiss")
    assert cli("inspect", "vectors").code == cli("verify", "vectors").code == 0
