"""Which `fit` trains what, on a directory that has checkpoints."""

import shutil

import keras
import numpy as np
import pytest

import keras_kv_ckpt as kv
from tests.checkpointing.models import (
    Crash,
    Steps,
    X,
    Y,
    assert_same,
    crash,
    damage,
    fit,
    make_model,
    state_of,
    steps_in,
    table_of,
)


def new(optimizer="adagrad", **args):
    return make_model(optimizer, run_eagerly=True, **args)


def train(model, directory, *others, epochs=2, **options):
    """Two steps an epoch. Returns the epochs that were run."""
    saver = kv.KvCheckpoint(directory, **options)
    return model.fit(X, Y, 24, epochs, verbose=0, callbacks=[saver, *others]).epoch


class StopAfterEpoch(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch == 3


@pytest.mark.parametrize("interruption", [StopAfterEpoch, lambda: Steps(9, crash)])
def test_after_4_of_10_epochs_exactly_6_run(tmp_path, capsys, interruption):
    try:
        assert train(new("sgd"), tmp_path, interruption(), epochs=10) == [0, 1, 2, 3]
    except Crash:
        assert steps_in(tmp_path)[-1] == 8
    assert capsys.readouterr().out == ""
    assert train(new("sgd"), tmp_path, epochs=10) == [4, 5, 6, 7, 8, 9]
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("Restored step 8 (")
    assert line.endswith("resumes at epoch 5, batch 1.")


def test_a_finished_run_without_a_label_raises_and_both_ways_out_work(tmp_path):
    train(new(), tmp_path)
    model = new()
    with pytest.raises(kv.CheckpointError, match=r"run=.*kv\.restore"):
        train(model, tmp_path)
    assert len(table_of(model)) == 0
    kv.restore(model, tmp_path)
    assert train(model, tmp_path) == [0, 1]
    assert train(new(), tmp_path, epochs=3) == [2]
    assert train(new(), tmp_path, run="next") == [0, 1]
    assert steps_in(tmp_path)[-1] == 14


def test_each_label_trains_once(tmp_path, capsys):
    model = new()
    assert train(model, tmp_path, run="mon") == train(model, tmp_path, run="tue") == [0, 1]
    ids = [checkpoint.id for checkpoint in kv.list_checkpoints(tmp_path)]
    for label, said in ("tue", "has finished"), ("mon", "has been followed by another"):
        for other in new(), model:
            assert train(other, tmp_path, run=label) == []
            assert f"{label!r} {said}: nothing to train" in capsys.readouterr().out
            assert_same(other, model)
    assert [checkpoint.id for checkpoint in kv.list_checkpoints(tmp_path)] == ids
    other = new()
    assert train(other, tmp_path, run="wed") == [0, 1]
    model.fit(X, Y, 24, epochs=2, verbose=0)
    assert_same(other, model)


def test_a_script_of_two_phases_with_two_optimizers_resumes_in_the_second(tmp_path):
    def script(directory, *others):
        keras.utils.set_random_seed(0)
        model = new("sgd", table={"trainable": False})
        train(model, directory, run="frozen")
        model.get_layer("ids").trainable = True
        model.compile("adam", "mse", run_eagerly=True)
        train(model, directory, *others, run="tuned")
        return model

    with pytest.raises(Crash):
        script(tmp_path / "broken", Steps(3, crash))
    assert_same(script(tmp_path / "broken"), script(tmp_path / "unbroken"))


def test_a_further_fit_trains_all_its_epochs_and_its_checkpoints_are_not_taken_for_the_first(tmp_path):
    model = new()
    train(model, tmp_path)
    table_of(model).upsert([1], np.ones((1, 4)))
    with pytest.raises(Crash):
        train(model, tmp_path, Steps(3, crash))
    assert table_of(model).contains([1])
    assert steps_in(tmp_path)[-1] == 6
    with pytest.raises(kv.CheckpointError, match="from a later `fit`"):
        train(new(), tmp_path)


def test_a_live_model_goes_on_from_where_it_is_and_the_next_plain_fit_from_the_start(tmp_path):
    keras.utils.set_random_seed(0)
    model = new()
    with pytest.raises(Crash):
        train(model, tmp_path, Steps(3, crash), run="mon")
    steps = Steps()
    assert (train(model, tmp_path, steps, run="mon"), steps.count) == ([1], 1)
    assert model.fit(X, Y, 24, epochs=2, verbose=0).epoch == [0, 1]
    keras.utils.set_random_seed(0)
    unbroken = new()
    unbroken.fit(X, Y, 24, epochs=4, verbose=0)
    assert_same(model, unbroken)


@pytest.mark.parametrize("how", ["fit", "batch", "other directory", "restored, then trained"])
def test_a_model_that_has_trained_elsewhere_is_never_overwritten(tmp_path, how):
    train(new(), tmp_path / "here", epochs=1)
    model = new()
    if how == "restored, then trained":
        kv.restore(model, kv.save(new(), tmp_path / "there").path)
    if how == "fit":
        fit(model)
    elif how == "other directory":
        train(model, tmp_path / "there")
    else:
        model.train_on_batch(X, Y)
    before = state_of(model)
    with pytest.raises(kv.CheckpointError, match="would overwrite"):
        train(model, tmp_path / "here")
    assert_same(model, before)


@pytest.mark.parametrize("route", ["restore", "warm_start", "load_model"])
def test_a_script_that_loads_a_pretrained_model_first_resumes(tmp_path, route):
    base = new()
    base.train_on_batch(X, Y)
    base.save(tmp_path / "base.keras")
    kv.save(base, tmp_path / "base")

    def load():
        if route == "load_model":
            return keras.saving.load_model(tmp_path / "base.keras")
        getattr(kv, route)(model := new(), tmp_path / "base")
        return model

    train(load(), tmp_path / "tuned", epochs=1)
    assert train(load(), tmp_path / "tuned") == [1]


def test_a_copy_elsewhere_and_an_emptied_directory_do_not_confuse_a_live_model(tmp_path):
    model = new()
    train(model, tmp_path / "ckpt", run="mon")
    kv.save(model, tmp_path / "copy")
    kv.save(model, tmp_path / "ckpt")
    assert train(new(), tmp_path / "ckpt", run="mon") == []
    assert train(model, tmp_path / "ckpt", run="tue") == [0, 1]
    shutil.rmtree(tmp_path / "ckpt")
    assert train(model, tmp_path / "ckpt", run="tue") == [0, 1]
    assert steps_in(tmp_path / "ckpt") == [10, 12]


@pytest.mark.parametrize("pattern", ["table-*.bin", "dense.bin", "manifest.json"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tmp_path, caplog, pattern):
    model, other = new(), new()
    train(model, tmp_path, epochs=3)
    file = damage(kv.open_checkpoint(tmp_path), pattern)
    assert train(other, tmp_path, epochs=3) == [2]
    assert str(file) in caplog.text
    assert_same(other, model)
    kv.restore(new(), tmp_path)


def test_if_no_checkpoint_is_whole_fit_raises_and_the_model_cannot_train(tmp_path):
    train(new(), tmp_path)
    for checkpoint in kv.list_checkpoints(tmp_path):
        damage(checkpoint)
    model = new()
    with pytest.raises(kv.CheckpointError, match=r"No checkpoint to resume from is whole.*table-0"):
        train(model, tmp_path, epochs=3)
    with pytest.raises(kv.CheckpointError, match="unusable"):
        fit(model)


def test_a_checkpoint_that_does_not_fit_is_not_passed_over(tmp_path):
    kv.save(new(dim=5), tmp_path)
    kv.save(new(), tmp_path)
    with pytest.raises(kv.CheckpointError, match="does not fit"):
        train(new(dim=5), tmp_path)


def test_a_run_resumes_from_an_object_store(s3_url):
    def seeded():
        keras.utils.set_random_seed(0)
        return new()

    with pytest.raises(Crash):
        train(seeded(), s3_url, Steps(3, crash), save_freq=1)
    model, unbroken = new(), seeded()
    assert train(model, s3_url) == [1]
    unbroken.fit(X, Y, 24, epochs=2, verbose=0)
    assert_same(model, unbroken)
    assert steps_in(s3_url)[-1] == 4
