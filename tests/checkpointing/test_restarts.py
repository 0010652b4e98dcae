"""What may differ between a run and its restart, and what must not."""

import csv
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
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
    keras.utils.set_random_seed(0)
    return make_model(optimizer, run_eagerly=True, **args)


def ctrl_c(model):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("save_freq", "action", "at"),
    [("epoch", ctrl_c, 2), ("epoch", stop, 3), (4, ctrl_c, 3), (6, ctrl_c, 5), (100, stop, 6)],
)
def test_a_stop_changes_nothing_about_eviction(tmp_path, save_freq, action, at):
    def run(folder, *others):
        model = new(table={"ttl_steps": 1})
        try:
            saver = kv.KvCheckpoint(tmp_path / folder, save_freq=save_freq)
            model.fit(np.arange(48) % 32, Y, 8, 2, 0, [saver, *others], shuffle=False)
        except KeyboardInterrupt:
            return None
        return model

    run("broken", Steps(at, action))
    assert steps_in(tmp_path / "broken")[-1] < 12
    assert_same(run("broken"), run("unbroken"))
    assert kv.open_checkpoint(tmp_path / "broken").tables["ids"].rows == 16


def test_the_best_checkpoint_has_the_rows_that_earned_its_score(tmp_path):
    model = new(table={"ttl_steps": 1})
    fit(model, kv.KvCheckpoint(tmp_path, save_freq=100), validation_data=(X, Y), epochs=2)
    assert kv.open_checkpoint(tmp_path).tables["ids"].rows == len(np.unique(X[-16:]))
    first = kv.restore(model, tmp_path, step=6)
    assert model.evaluate(X, Y, 8, verbose=0) == first.score


@pytest.mark.parametrize("save_freq", ["epoch", 100])
def test_early_stopping_gets_its_best_epoch_back_whatever_it_monitors(tmp_path, save_freq):
    def run(folder, *others):
        stopper = keras.callbacks.EarlyStopping("val_odd", patience=9, mode="min", restore_best_weights=True)
        saver = kv.KvCheckpoint(tmp_path / folder, save_freq=save_freq, max_to_keep=1)
        callbacks = [Scores(5, 1, 4, 4, 4, 3, name="val_odd"), saver, stopper, *others]
        (model := new()).fit(X, Y, 24, 6, 0, callbacks, shuffle=False)
        return model

    run("broken", Steps(9, stop))
    assert_same(run("broken"), run("unbroken"))


def test_model_checkpoint_remembers_its_best_score(tmp_path):
    for epochs in 2, 4:
        copies = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_best_only=True)
        fit(new(), Scores(5, 2, 3, 1), kv.KvCheckpoint(tmp_path / "ckpt"), copies, epochs=epochs)
    assert sorted(file.stem for file in tmp_path.glob("*.keras")) == ["1", "2", "4"]


def test_tensorboard_gets_the_sizes_of_each_epoch_across_a_restart(tmp_path):
    for epochs in 1, 2:
        board = keras.callbacks.TensorBoard(tmp_path / "logs", write_graph=False)
        fit(new(), board, kv.KvCheckpoint(tmp_path / "ckpt"), epochs=epochs)
    rows = {
        event.step: tf.make_ndarray(value.tensor)
        for file in (tmp_path / "logs" / "train").iterdir()
        for record in tf.data.TFRecordDataset(str(file))
        for event in [tf.compat.v1.Event.FromString(record.numpy())]
        for value in event.summary.value
        if value.tag == "epoch_ids_rows"
    }
    assert rows == dict.fromkeys([0, 1], len(np.unique(X)))


def test_a_learning_rate_is_restored_unless_the_script_has_changed_it(tmp_path):
    def day(label, rate):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model = new(keras.optimizers.SGD(rate))
        fit(model, halving, kv.KvCheckpoint(tmp_path, run=label))
        return float(model.optimizer.learning_rate)

    rates = [day("mon", 2**-4), day("tue", 2**-4), day("wed", 2**-10), day("thu", 2**-10)]
    assert rates == [2**-5, 2**-6, 2**-11, 2**-12]


def test_another_batch_size_is_refused_in_mid_epoch(tmp_path):
    fit(new(), kv.KvCheckpoint(tmp_path), Steps(8, stop), epochs=2)
    model = new()
    with pytest.raises(kv.CheckpointError, match="after batch 2 of 6, but an epoch now has 12"):
        model.fit(X, Y, 4, epochs=2, callbacks=[kv.KvCheckpoint(tmp_path)])
    assert fit(model, kv.KvCheckpoint(tmp_path), epochs=2).epoch == [1]


def numbered(size):
    """The ids 0 to 95, once each, in a dataset whose length is not known."""
    return tf.data.Dataset.range(96).map(lambda id: (id, 0.0)).filter(lambda x, y: True).batch(size)


def counts_of(model):
    return table_of(model).counts(np.arange(96)).tolist()


@pytest.mark.parametrize("steps_per_epoch", [None, 12])
def test_another_batch_size_is_refused_also_if_the_length_does_not_show_it(tmp_path, steps_per_epoch):
    def run(model, size, *others):
        fit(model, kv.KvCheckpoint(tmp_path), *others, data=numbered(size), steps_per_epoch=steps_per_epoch)
        return model

    run(new(), 8, Steps(2, stop))
    model = new()
    with pytest.raises(
        kv.CheckpointError, match="after batch 2, with 8 examples in each, but a batch now has 16"
    ):
        run(model, 16)
    assert counts_of(run(model, 8)) == [1] * 96


def test_batches_that_vary_in_size_are_not_taken_for_another_batch_size(tmp_path):
    def run(sizes, *others):
        batches = ((X[:size], Y[:size]) for size in sizes)
        fit(new(), kv.KvCheckpoint(tmp_path), *others, data=batches)

    run([3, 5, 3, 3, 5], Steps(2, stop))
    run([5, 3, 5, 3, 3])
    assert steps_in(tmp_path) == [2, 5]


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize(("size", "steps", "end"), [(4, 6, 72), (4, 3, 48), (12, 3, 96), (8, 2, 56)])
def test_a_pass_over_several_epochs_keeps_its_place_in_other_batches(tmp_path, size, steps, end, is_known):
    for epochs, (batch_size, length) in enumerate([(8, 3), (size, steps), (size, steps)], 1):
        data = numbered(batch_size)
        if is_known:
            data = data.apply(tf.data.experimental.assert_cardinality(96 // batch_size))
        fit(model := new(), kv.KvCheckpoint(tmp_path), data=data, steps_per_epoch=length, epochs=epochs)
    assert counts_of(model) == [1] * end + [0] * (96 - end)


@pytest.mark.parametrize("examples", [48, 45])
def test_a_later_shuffled_pass_keeps_its_order_in_other_batches(tmp_path, examples):
    for epochs, size, steps in (3, 4, 6), (5, 8, 3), (6, 8, 3):
        model = new()  # first, because it sets the global seed
        data = tf.data.Dataset.range(examples).shuffle(48, seed=1).map(lambda id: (id, 0.0)).batch(size)
        fit(model, kv.KvCheckpoint(tmp_path), data=data, steps_per_epoch=steps, epochs=epochs)
    assert counts_of(model)[:examples] == [3] * examples


def test_a_stream_is_not_read_ahead_of_training(tmp_path):
    read, seen = [], []

    def stream():
        for number in range(12):
            read.append(number)
            yield X[:4], Y[:4]

    spec = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.float32)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    data = tf.data.Dataset.from_generator(stream, output_signature=spec).with_options(options)
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(len(read)))
    fit(new(), kv.KvCheckpoint(tmp_path), note, data=data)
    assert seen == list(range(1, 13))


def test_a_signal_at_an_epochs_end_lets_the_csv_log_have_that_epoch(tmp_path):
    logger = keras.callbacks.CSVLogger(log := tmp_path / "log.csv")
    interrupt = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(new(), interrupt, logger, kv.KvCheckpoint(tmp_path / "ckpt"), epochs=2)
    fit(new(), logger, kv.KvCheckpoint(tmp_path / "ckpt"), epochs=2)
    assert [line["epoch"] for line in csv.DictReader(log.read_text().splitlines())] == ["0", "1"]


def test_data_of_unknown_length_is_not_cut_to_the_length_that_it_had(tmp_path):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True)
    fit(new(), kv.KvCheckpoint(tmp_path), data=data.batch(16))
    fit(new(), kv.KvCheckpoint(tmp_path), data=data.batch(8), epochs=3)
    assert steps_in(tmp_path) == [3, 9, 15]


def test_a_vocabulary_may_grow_but_not_change(tmp_path):
    def with_words(*words):
        text = keras.Input((1,), dtype="string")
        ids = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=1)(text)
        return keras.Model(text, keras.layers.Embedding(9, 2)(ids))

    kv.save(with_words("a", "é"), tmp_path)
    kv.restore(with_words("a", "é", "c"), tmp_path)
    with pytest.raises(kv.CheckpointError, match="another vocabulary"):
        kv.restore(with_words("é", "a"), tmp_path)


@pytest.mark.parametrize("route", ["warm_start", "load_weights"])
def test_a_cell_that_loads_pretrained_weights_and_trains_can_be_run_again(tmp_path, route):
    fit(base := new(), epochs=3)
    base.save_weights(tmp_path / "base.weights.h5")
    kv.save(base, tmp_path / "base")

    def cell(model, folder, *others):
        if route == "warm_start":
            kv.warm_start(model, tmp_path / "base")
        else:
            model.load_weights(tmp_path / "base.weights.h5")
        fit(model, kv.KvCheckpoint(tmp_path / folder, run="tuned"), *others, epochs=2)
        return state_of(model)

    model, unbroken = new(), cell(new(), "unbroken")
    with pytest.raises(Crash):
        cell(model, "ckpt", Steps(8, crash))
    for _ in range(2):
        cell(model, "ckpt")
        assert_same(model, unbroken)
        assert steps_in(tmp_path / "ckpt") == steps_in(tmp_path / "unbroken")


def test_save_may_be_called_during_a_fit_on_the_same_directory(tmp_path):
    def run(folder, *others):
        fit(model := new(), kv.KvCheckpoint(folder), Steps(2, lambda _: kv.save(model, folder)), *others)
        return model

    with pytest.raises(Crash):
        run(tmp_path / "broken", Steps(3, crash))
    model, unbroken = run(tmp_path / "broken"), run(tmp_path / "unbroken")
    assert (steps_in(tmp_path / "broken"), steps_in(tmp_path / "unbroken")) == ([2, 4, 6], [2, 6])
    assert_same(model, unbroken)


@pytest.mark.parametrize("what", ["a file", "a checkpoint", "a renamed checkpoint", "taken over"])
def test_a_directory_that_cannot_take_checkpoints_is_refused_before_the_first_step(tmp_path, what):
    model, steps = new(), Steps()
    path, cause = Path(kv.save(model, tmp_path).path), "is one checkpoint"
    if what == "a file":
        path, cause = path / "dense.bin", "Cannot write"
    elif what == "a renamed checkpoint":
        path = path.rename(tmp_path / "final")
    elif what == "taken over":
        path, cause = kv.save(new(), tmp_path).directory, "Another writer"
    with pytest.raises(kv.CheckpointError, match=cause):
        fit(model, kv.KvCheckpoint(path), steps)
    assert steps.count == 0
    with pytest.raises(kv.CheckpointError, match=cause):
        kv.save(model, path)


def test_a_url_that_path_has_mangled_is_no_local_folder():
    with pytest.raises(ValueError, match="as a string"):
        kv.KvCheckpoint(Path("s3://bucket/ckpt"))


@pytest.mark.parametrize(("save_freq", "at"), [("epoch", 8), (100, 12)])
def test_a_stopped_run_goes_on_from_its_own_weights_and_not_from_the_best(tmp_path, save_freq, at):
    def run(folder, *others):
        stopper = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
        saver = kv.KvCheckpoint(tmp_path / folder, save_freq=save_freq, max_to_keep=1)
        fit(model := new(), Scores(2, 3, 1), stopper, saver, *others, epochs=3)
        return model

    stopped, restored = run("broken", Steps(at, stop)), new()
    kv.restore(restored, kv.open_checkpoint(tmp_path / "broken"))
    assert_same(restored, stopped)
    assert_same(run("broken"), run("unbroken"))


@pytest.mark.parametrize("swapped_in", ["best", "averaged"])
def test_a_later_callback_that_stops_at_an_epochs_end_leaves_the_runs_own_weights(tmp_path, swapped_in):
    def run(folder, *others):
        model = new(keras.optimizers.SGD(use_ema=swapped_in == "averaged"), table={"optimizer": "sgd"})
        stopper = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=swapped_in == "best")
        fit(
            model,
            Scores(2, 3, 1),
            stopper,
            kv.KvCheckpoint(tmp_path / folder, save_freq=100),
            *others,
            epochs=3,
        )
        return model

    limit = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch == 1 and stop(limit.model))
    run("broken", limit)
    assert_same(run("broken"), run("unbroken"))


def test_averages_that_were_swapped_in_for_the_save_are_swapped_out_again(tmp_path):
    def run(folder, *others):
        model = new(keras.optimizers.SGD(use_ema=True), table={"optimizer": "sgd"})
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        fit(model, swap, kv.KvCheckpoint(tmp_path / folder), *others, epochs=2)
        return model

    with pytest.raises(Crash):
        run("broken", Steps(8, crash))
    assert_same(run("broken"), run("unbroken"))


def test_a_restart_adds_to_the_csv_log_and_a_new_run_replaces_it(tmp_path):
    logger = keras.callbacks.CSVLogger(log := tmp_path / "log.csv")

    def epochs_in_log(run, epochs):
        fit(new(), logger, kv.KvCheckpoint(tmp_path / "ckpt", run=run), epochs=epochs)
        return [int(line["epoch"]) for line in csv.DictReader(log.read_text().splitlines())]

    calls = ("mon", 1), ("mon", 2), ("mon", 2), ("tue", 1)
    assert [epochs_in_log(*call) for call in calls] == [[0], [0, 1], [0, 1], [0]]


def test_a_finished_run_does_not_put_its_best_weights_over_later_training(tmp_path):
    def cell():
        stopper = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
        fit(model, Scores(1, 2, 3), stopper, kv.KvCheckpoint(tmp_path, run="mon"), epochs=3)

    model = new()
    cell()
    fit(model)
    before = state_of(model)
    cell()
    assert_same(model, before)


@pytest.mark.parametrize("between", ["save", "restore before compile"])
def test_a_script_that_changes_its_optimizer_keeps_the_new_one_at_a_restart(tmp_path, between):
    def script(folder, *others):
        fit(model := new(), kv.KvCheckpoint(folder, run="first"))
        if between == "save":
            kv.save(model, folder)
        else:
            kv.restore(model := new(None), folder)
        model.compile("adam", "mse", run_eagerly=True)
        fit(model, kv.KvCheckpoint(folder, run="second"), *others, epochs=2)
        return model

    with pytest.raises(Crash):
        script(tmp_path / "broken", Steps(8, crash))
    assert_same(script(tmp_path / "broken"), script(tmp_path / "unbroken"))
