import os
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.rows import Rows
from tests.export.exporting import EDGES, assert_close, lookup_model


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("spelling", ["~/é* 100%/", "file://{home}/é* 100%", "é* 100%"])
def test_paths_as_they_are_typed(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(home := tmp_path / "a b"))
    home.mkdir()
    monkeypatch.chdir(home)
    kv.export(model := lookup_model(), spelling.format(home=home))
    assert os.listdir(home) == ["é* 100%"]
    served = tf.saved_model.load(str(home / "é* 100%"))
    assert_close(served.serve(EDGES), model(EDGES))


def test_a_path_that_tensorflow_cannot_load_from_is_refused(tmp_path):
    with pytest.raises(ValueError, match="for a pattern"):
        kv.export(lookup_model(), tmp_path / "run [1]" / "export")


def test_replacing_an_export_keeps_other_files(tmp_path):
    kv.export(lookup_model(), tmp_path)
    (tmp_path / "assets.extra").mkdir()
    (warm_up := tmp_path / "assets.extra/tf_serving_warmup_requests").write_text("mine")
    names = sorted(os.listdir(tmp_path))
    kv.export(model := lookup_model(dim=2), tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    assert_close(served.serve(EDGES), model(EDGES))
    assert (sorted(os.listdir(tmp_path)), warm_up.read_text()) == (names, "mine")


def test_a_failure_leaves_everything_as_it_was(tmp_path, monkeypatch):
    kv.export(model := lookup_model(), tmp_path / "good")
    before, rename = content(tmp_path), Path.rename

    def no_room(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room)
        for name in ("good", "new"):
            with pytest.raises(OSError, match="No space"):
                kv.export(model, tmp_path / name)
    assert content(tmp_path) == before

    def fail_at_the_last_move(source, target):
        is_last = source.name == "saved_model.pb" and source.parent.name.startswith(".exporting")
        return no_room() if is_last else rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_at_the_last_move)
    with pytest.raises(OSError, match="No space"):
        kv.export(lookup_model(dim=2), tmp_path / "good")
    assert content(tmp_path) == before


def test_what_is_no_export_is_not_overwritten(tmp_path):
    (tmp_path / "assets").write_text("mine")
    for path in (tmp_path, tmp_path / "assets"):
        with pytest.raises(FileExistsError):
            kv.export(lookup_model(), path)
    assert content(tmp_path) == {tmp_path / "assets": b"mine"}


def test_rows_that_are_not_finite_are_refused(tmp_path):
    model = lookup_model()
    model.get_layer("items").table.load(Rows(np.array([7]), np.full((1, 4), np.nan, np.float32)))
    with pytest.raises(FloatingPointError, match=r"items.*key 7"):
        kv.export(model, tmp_path)
    assert not content(tmp_path)


def test_one_workers_share_is_refused(tmp_path):
    model = lookup_model()
    model.get_layer("items").embeddings.workers = SimpleNamespace(index=0, count=2)
    with pytest.raises(ValueError, match="only this worker's rows"):
        kv.export(model, tmp_path)


def test_object_store(tmp_path, s3_url):
    kv.export(model := lookup_model(), s3_url)
    with pytest.raises(FileExistsError, match="folder of its own"):
        kv.export(model, s3_url)
    fsspec.filesystem("s3", skip_instance_cache=True).get(s3_url, str(tmp_path / "copy"), recursive=True)
    served = tf.saved_model.load(str(tmp_path / "copy"))
    assert_close(served.serve(EDGES), model(EDGES))


def test_on_an_object_store_only_a_failed_upload_is_written_over(s3_url):
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    store.pipe({f"{s3_url}/mine/notes.txt": b"mine", f"{s3_url}/failed/variables/variables.index": b""})
    with pytest.raises(FileExistsError, match=r"holds 'notes\.txt'"):
        kv.export(lookup_model(), f"{s3_url}/mine")
    kv.export(lookup_model(), f"{s3_url}/failed")
    assert store.size(f"{s3_url}/failed/variables/variables.index") > 0
