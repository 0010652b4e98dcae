"""When the callback saves, what it keeps, and how it fails."""

import csv
import gc
import signal
import threading
import time
import weakref
from datetime import timedelta

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from keras_kv_ckpt.checkpoint import writer
from tests.checkpointing.models import (
    Crash,
    Scores,
    Steps,
    X,
    Y,
    assert_same,
    crash,
    fit,
    make_model,
    state_of,
    steps_in,
    stop,
    table_of,
)


def new(optimizer="sgd", **args):
    return make_model(optimizer, run_eagerly=True, **args)


def scored(directory, scores, **options):
    """One step an epoch, in a new model."""
    callbacks = [Scores(*scores), kv.KvCheckpoint(directory, **options)]
    new().fit(X, Y, len(X), len(scores), verbose=0, callbacks=callbacks)


def best_step(directory):
    return kv.restore(make_model(None), directory, best=True).step


@pytest.mark.parametrize(
    "argument",
    [
        {"run": 3},
        {"mode": "best"},
        {"monitor": None},
        {"save_freq": 0},
        {"save_freq": "batch"},
        {"save_freq": 1.5},
        {"save_freq": timedelta(0)},
        {"max_to_keep": 0},
        {"initial_value_threshold": float("nan")},
        {"background": "no"},
        {"metadata": {"a": object()}},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_a_wrong_argument_fails_at_construction(tmp_path, argument):
    with pytest.raises(ValueError, match=f"`{next(iter(argument))}` (must be|may hold)"):
        kv.KvCheckpoint(tmp_path, **argument)


@pytest.mark.parametrize(
    ("save_freq", "per_execution", "steps"),
    [("epoch", 1, [6, 12]), (3, 1, [3, 6, 9, 12]), (5, 1, [5, 10, 12]), (3, 2, [4, 6, 10, 12])],
)
def test_saves_come_at_the_steps_asked_for_and_at_the_end(tmp_path, capsys, save_freq, per_execution, steps):
    saver = kv.KvCheckpoint(tmp_path, save_freq=save_freq, max_to_keep=None, metadata={"a": 1}, verbose=1)
    fit(make_model("sgd", steps_per_execution=per_execution), saver, epochs=2)
    assert steps_in(tmp_path) == steps
    assert kv.open_checkpoint(tmp_path).metadata == {"a": 1}
    assert capsys.readouterr().out.count("saving a checkpoint") == len(steps)


def test_a_timedelta_saves_by_the_clock(tmp_path, monkeypatch):
    clock, hours = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * len(hours))
    fit(new(), kv.KvCheckpoint(tmp_path, save_freq=timedelta(minutes=30)), Steps(2, hours.append), epochs=2)
    assert steps_in(tmp_path) == [3, 12]


def test_the_best_is_kept_across_restarts_and_a_new_run_starts_afresh(tmp_path):
    scores = [5, 1, 4, 3, 2, 6]
    scored(tmp_path, scores[:3], max_to_keep=2)
    scored(tmp_path, scores, max_to_keep=2)
    assert (steps_in(tmp_path), best_step(tmp_path), kv.open_checkpoint(tmp_path).step) == ([2, 5, 6], 2, 6)
    scored(tmp_path, [8, 7, 9], run="next")
    assert best_step(tmp_path) == 8


def test_save_best_only_keeps_the_best_and_the_newest_and_means_the_best(tmp_path):
    scored(tmp_path, [1, 5, float("nan")], save_best_only=True, mode="max")
    scored(tmp_path, [1, 5, 0, 4], save_best_only=True, mode="max")
    assert steps_in(tmp_path) == [2, 4]
    assert kv.open_checkpoint(tmp_path).step == kv.restore(new(), tmp_path).step == 2


def test_the_best_epoch_is_saved_also_between_rare_saves(tmp_path):
    scored(tmp_path, [9, 3, 4, 2, 8, 8], save_freq=100, initial_value_threshold=5, max_to_keep=None)
    assert (steps_in(tmp_path), best_step(tmp_path)) == ([2, 4, 6], 4)


def test_the_mode_comes_from_the_metric_or_is_asked_for_at_the_first_step(tmp_path, caplog):
    fit(new(metrics=["binary_accuracy"]), kv.KvCheckpoint(tmp_path / "a", monitor="binary_accuracy"))
    assert kv.open_checkpoint(tmp_path / "a").ranking.mode == "max"

    class Odd(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_pred)

    with pytest.raises(ValueError, match="Pass `mode="):
        fit(new(metrics=[Odd(name="odd")]), kv.KvCheckpoint(tmp_path / "b", monitor="val_odd"))
    fit(new(), kv.KvCheckpoint(tmp_path / "c", save_best_only=True))
    assert "the logs had no 'val_loss'" in caplog.text


@pytest.mark.parametrize(("monitor", "warnings"), [("val_los", [1, 1]), ("val_mae", [0, 0])])
def test_a_mistyped_monitor_is_reported_once_after_the_first_epoch(tmp_path, caplog, monitor, warnings):
    seen = []
    count = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: seen.append(caplog.text.count("They have: loss, mae"))
    )
    saver = kv.KvCheckpoint(tmp_path, monitor=monitor)
    fit(new(metrics=["mae"]), saver, count, epochs=2, validation_data=(X[:8], Y[:8]), validation_freq=2)
    assert seen == warnings


def test_sizes_reach_every_logger_that_comes_earlier_and_are_those_of_the_checkpoint(tmp_path, capsys):
    model, seen = new(table={"ttl_steps": 1}), []
    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append(logs["ids_rows"])),
    ]
    history = fit(model, *loggers, kv.KvCheckpoint(tmp_path / "ckpt"), verbose=2).history
    (bar,) = capsys.readouterr().out.splitlines()
    assert ("loss" in bar, "ids_rows" in bar) == (True, False)
    rows = len(np.unique(X[-16:]))
    assert history["ids_rows"] == seen == [rows] == [kv.open_checkpoint(tmp_path / "ckpt").tables["ids"].rows]
    (line,) = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert (line["ids_rows"], line["ids_bytes"]) == (str(rows), str(history["ids_bytes"][0]))


def test_a_frozen_table_is_not_evicted(tmp_path):
    model = new(table={"trainable": False, "min_norm": 100.0})
    table_of(model).upsert([1], np.ones((1, 4)))
    fit(model, kv.KvCheckpoint(tmp_path))
    assert kv.open_checkpoint(tmp_path).tables["ids"].rows == 1


@pytest.fixture
def gate(monkeypatch):
    """Saves write no row until it is set."""
    opened, write = threading.Event(), writer.write_snapshots
    monkeypatch.setattr(writer, "write_snapshots", lambda *args: opened.wait(20) and write(*args))
    return opened


def test_training_adds_ids_during_a_slow_save_which_holds_one_step(tmp_path, gate):
    model, states = new("adam"), []
    callbacks = Steps(4, lambda model: states.append(state_of(model))), Steps(6, lambda model: gate.set())
    fit(model, kv.KvCheckpoint(tmp_path, save_freq=4), *callbacks)
    other = new("adam")
    kv.restore(other, tmp_path, step=4)
    assert len(table_of(other)) < len(table_of(model))
    assert_same(other, states[0])


def test_without_background_the_next_step_waits_for_the_commit(tmp_path, gate):
    seen, opener = [], Steps(3, lambda model: threading.Timer(0.2, gate.set).start())
    look = Steps(4, lambda model: seen.extend(tmp_path.glob("*/manifest.json")))
    fit(new(), kv.KvCheckpoint(tmp_path, save_freq=4, background=False), opener, look)
    assert len(seen) == 1


def test_increments_are_the_default_also_right_after_a_restart(tmp_path):
    model = new()
    table_of(model).upsert(np.arange(5000), np.ones((5000, 4)))
    fit(model, kv.KvCheckpoint(tmp_path))
    fit(new(), kv.KvCheckpoint(tmp_path), epochs=2)
    fit(new(), kv.KvCheckpoint(tmp_path, incremental=False), epochs=3)
    assert [len(checkpoint.chain) for checkpoint in kv.list_checkpoints(tmp_path)] == [0, 1, 0]


def raising_at(hook):
    return keras.callbacks.LambdaCallback(**{hook: lambda *args, **kwargs: crash(None)})


@pytest.mark.parametrize("hook", ["on_train_begin", "on_train_batch_end", "on_epoch_end", "on_train_end"])
def test_an_exception_leaves_the_model_and_the_handlers_as_they_were(tmp_path, hook):
    fit(new(), kv.KvCheckpoint(tmp_path))
    model, handlers = new(), [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    model.make_train_function()
    function = model.train_function
    with pytest.raises(Crash):
        fit(model, kv.KvCheckpoint(tmp_path), raising_at(hook), epochs=2)
    assert model.train_function is function
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert fit(model).epoch == [0]


def test_a_failed_step_shows_its_own_error_is_not_saved_and_is_undone_by_the_next_fit(tmp_path, monkeypatch):
    def break_table(model):
        monkeypatch.setattr(table_of(model), "apply", lambda *args: crash(None))

    keras.utils.set_random_seed(0)
    model = make_model("sgd")
    with pytest.raises(Crash):
        fit(model, kv.KvCheckpoint(tmp_path), Steps(8, break_table), epochs=2)
    assert steps_in(tmp_path) == [6]
    monkeypatch.undo()
    assert fit(model, kv.KvCheckpoint(tmp_path), epochs=2).epoch == [1]
    keras.utils.set_random_seed(0)
    fit(unbroken := make_model("sgd"), epochs=2)
    assert_same(model, unbroken)


def test_rows_that_turn_nan_behind_a_finite_loss_are_never_committed(tmp_path):
    ids = keras.Input((), dtype="int64")
    rows = kv.KvEmbedding(1, embeddings_initializer="zeros", name="ids")(ids)
    model = keras.Model(ids, keras.layers.Lambda(lambda x: tf.where(x > 0, tf.math.log(x), 0.0))(rows))
    model.compile("sgd", "mse")
    losses = []
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.append(logs["loss"])
    )
    with pytest.raises(kv.CheckpointError, match="Table 'ids' was not saved"):
        fit(model, kv.KvCheckpoint(tmp_path), watcher)
    assert np.isfinite(losses).all()
    assert steps_in(tmp_path) == []


def test_a_failed_background_save_stops_training(tmp_path, monkeypatch):
    def full_disk(*args):
        raise kv.CheckpointError("No space left")

    monkeypatch.setattr(writer, "write_snapshots", full_disk)
    steps = Steps(4, lambda model: kv.list_checkpoints(tmp_path))  # which waits for the save
    with pytest.raises(kv.CheckpointError, match="No space left"):
        fit(new(), kv.KvCheckpoint(tmp_path, save_freq=4), steps, epochs=9)
    assert steps.count == 4


def test_a_second_job_on_the_directory_is_noticed(tmp_path):
    with pytest.raises(kv.CheckpointError, match="Another writer"):
        fit(new(), kv.KvCheckpoint(tmp_path), Steps(2, lambda model: kv.save(new(), tmp_path)))


def test_ctrl_c_waits_for_the_step_and_the_save(tmp_path):
    model, other = new(), new()
    with pytest.raises(KeyboardInterrupt):
        fit(model, kv.KvCheckpoint(tmp_path), Steps(2, lambda model: signal.raise_signal(signal.SIGINT)))
    assert kv.restore(other, tmp_path).step == 3
    assert_same(other, model)


def test_ctrl_c_during_validation_saves_and_the_epoch_still_gets_its_end(tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            batches.append(batch)
            signal.raise_signal(signal.SIGINT)

    batches = []
    with pytest.raises(KeyboardInterrupt):
        fit(new(), kv.KvCheckpoint(tmp_path), Interrupt(), validation_data=(X, Y))
    assert (batches, steps_in(tmp_path)) == ([0], [6])
    history = fit(new(), kv.KvCheckpoint(tmp_path), steps := Steps(), validation_data=(X, Y)).history
    assert (steps.count, len(history["loss"]), history["val_loss"]) == (
        0,
        1,
        [kv.open_checkpoint(tmp_path).score],
    )


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(
            new(),
            kv.KvCheckpoint(tmp_path),
            Steps(2, lambda model: [signal.raise_signal(2) for _ in range(2)]),
        )
    assert steps_in(tmp_path) == []


def test_the_programs_own_handler_runs_after_the_save_and_training_goes_on(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *args: seen.append(steps_in(tmp_path)))
    try:
        terms = [Steps(at, lambda model: signal.raise_signal(signal.SIGTERM)) for at in (1, 3)]
        fit(new(), kv.KvCheckpoint(tmp_path), *terms)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, steps_in(tmp_path)) == ([[2], [2, 4]], [2, 4, 6])


def test_fit_works_in_another_thread_and_with_a_callback_list(tmp_path):
    model = new()
    callbacks = keras.callbacks.CallbackList([kv.KvCheckpoint(tmp_path), Steps(4, stop)], True, model=model)
    thread = threading.Thread(target=lambda: model.fit(X, Y, 8, callbacks=callbacks))
    thread.start()
    thread.join()
    assert (steps_in(tmp_path), len(callbacks.callbacks)) == ([4], 3)


def test_saves_go_on_after_a_callback_has_compiled_again(tmp_path):
    def compile_again(model):
        model.compile("adam", "mse", run_eagerly=True)
        model.make_train_function()

    fit(new(), kv.KvCheckpoint(tmp_path, save_freq=4), Steps(2, compile_again))
    assert steps_in(tmp_path) == [4, 6]


def test_what_cannot_work_is_refused(tmp_path):
    model, saver = new(), kv.KvCheckpoint(tmp_path)
    with pytest.raises(ValueError, match="only one `KvCheckpoint`"):
        fit(model, saver, kv.KvCheckpoint(tmp_path / "other"))
    with pytest.raises(ValueError, match="Remove `BackupAndRestore`"):
        fit(model, saver, keras.callbacks.BackupAndRestore(tmp_path / "other"))
    with pytest.raises(RuntimeError, match=r"use `kv\.save`"):
        keras.callbacks.CallbackList([saver], model=model).on_train_begin()
    assert model.evaluate(X, Y, callbacks=[saver], verbose=0) > 0
    assert steps_in(tmp_path) == []


def test_a_resumed_model_is_freed_with_its_tables(tmp_path):
    fit(new(), kv.KvCheckpoint(tmp_path))
    model = make_model("sgd")
    fit(model, kv.KvCheckpoint(tmp_path), epochs=2)
    table = weakref.ref(table_of(model))
    del model
    gc.collect()
    assert table() is None


def test_an_exception_leaves_fit_only_once_the_save_under_way_is_committed(tmp_path, gate):
    """After the end of the script, an upload could no longer finish."""
    opener = Steps(4, lambda model: threading.Timer(0.2, gate.set).start())
    with pytest.raises(Crash):
        fit(new(), kv.KvCheckpoint(tmp_path, save_freq=4), opener, Steps(4, crash))
    assert len(list(tmp_path.glob("*/manifest.json"))) == 1
