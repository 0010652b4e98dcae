"""A run that crashes and is started again ends, bit for bit, where an unbroken one does."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_kv_ckpt as kv
from tests.checkpointing.models import (
    BATCH,
    BATCHES,
    Crash,
    Steps,
    Subclassed,
    X,
    Y,
    assert_same,
    crash,
    dataset,
    fit,
    make_model,
    stop,
)

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out of data")


def check_resume(
    directory, build, *, at, save_freq=1, data=lambda: None, others=list, interrupt=crash, **args
):
    """Returns the resumed model, and how many executions the second `fit` ran."""

    def run(seed, folder, steps):
        keras.utils.set_random_seed(0)
        batches = data()
        keras.utils.set_random_seed(seed)
        model, saver = build(), kv.KvCheckpoint(directory / folder, save_freq=save_freq)
        with contextlib.suppress(Crash):
            fit(model, saver, steps, *others(), data=batches, **{"epochs": 3} | args)
        return model

    unbroken, steps = run(1, "unbroken", Steps()), Steps()
    run(1, "broken", Steps(at, interrupt))
    resumed = run(2, "broken", steps)
    assert_same(resumed, unbroken)
    assert kv.open_checkpoint(directory / "broken").step == kv.open_checkpoint(directory / "unbroken").step
    assert resumed.history.epoch
    for name, values in resumed.history.history.items():
        if not name.endswith(("_rows", "_bytes")):
            assert values == unbroken.history.history[name][-len(values) :], name
    return resumed, steps.count


def eager(optimizer="adam", **args):
    return lambda: make_model(optimizer() if callable(optimizer) else optimizer, run_eagerly=True, **args)


@pytest.mark.parametrize(("at", "save_freq", "left"), [(9, 4, 10), (9, "epoch", 12), (12, 3, 6)])
def test_dropout_metrics_and_validation(tmp_path, at, save_freq, left):
    def build():
        return make_model(
            dropout=0.5, metrics=["mae", keras.metrics.RootMeanSquaredError()], run_eagerly=at == 12
        )

    assert (
        check_resume(tmp_path, build, at=at, save_freq=save_freq, validation_data=(X[:8], -Y[:8]))[1] == left
    )


def test_a_stop_in_mid_epoch_keeps_the_metrics_of_training(tmp_path):
    args = {"save_freq": "epoch", "validation_data": (X[:8], -Y[:8]), "epochs": 2}
    assert check_resume(tmp_path, eager(metrics=["mae"]), at=8, interrupt=stop, **args)[1] == 4


def test_a_subclassed_model_that_is_not_built(tmp_path):
    def build():
        model = Subclassed()
        model.compile("adam", "mse", metrics=["mae"])
        return model

    assert check_resume(tmp_path, build, at=8)[1] == 10


@pytest.mark.parametrize("known", [True, False])
def test_several_steps_per_execution(tmp_path, known):
    def data():
        return dataset() if known else dataset().filter(lambda x, y: True)

    check_resume(tmp_path, lambda: make_model(steps_per_execution=4), at=3, save_freq=5, data=data)
    assert kv.open_checkpoint(tmp_path / "broken").step == 3 * BATCHES


def test_gradient_accumulation_between_two_updates(tmp_path):
    check_resume(
        tmp_path, eager(lambda: keras.optimizers.Adam(gradient_accumulation_steps=4)), at=7, epochs=2
    )


def test_loss_scaling_with_skipped_steps(tmp_path):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**127, dynamic_growth_steps=2)

    model, _ = check_resume(tmp_path, eager(optimizer), at=7, epochs=2)
    assert 0 < int(model.optimizer.iterations) < 12


def test_admission_and_eviction(tmp_path):
    limits = {"min_count": 2, "ttl_steps": 4, "max_rows": 9}
    model, _ = check_resume(tmp_path, eager("adagrad", table=limits), at=8, save_freq=3)
    assert 0 < model.history.history["ids_rows"][-1] <= 9


class Shuffled(keras.utils.PyDataset):
    def __len__(self):
        return BATCHES

    def __getitem__(self, i):
        return X[i * BATCH : (i + 1) * BATCH], Y[i * BATCH : (i + 1) * BATCH]


def endless():
    while True:
        yield from zip(X.reshape(-1, BATCH), Y.reshape(-1, BATCH), strict=True)


SOURCES = {
    "shuffled arrays": (lambda: None, {"shuffle": True}),
    "shuffled PyDataset": (Shuffled, {"shuffle": True}),
    "reshuffled dataset": (lambda: dataset().shuffle(BATCHES, seed=3), {}),
    "unknown length": (lambda: dataset().shuffle(BATCHES, seed=3).filter(lambda x, y: True), {}),
    "repeated dataset": (lambda: dataset().shuffle(BATCHES, seed=3).repeat(), {"steps_per_epoch": 5}),
    "generator": (endless, {"steps_per_epoch": 5}),
    "half the data in an epoch": (dataset, {"steps_per_epoch": 3, "epochs": 5}),
    "data that runs out": (dataset, {"steps_per_epoch": 4, "epochs": 4}),
    "initial epoch": (dataset, {"initial_epoch": 4, "epochs": 7}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources_of_data(tmp_path, source):
    data, args = SOURCES[source]
    check_resume(tmp_path, eager("sgd"), at=8, data=data, **args)


def test_a_checkpoint_after_the_last_batch_still_gets_its_epoch_logs(tmp_path):
    args = {"data": SOURCES["unknown length"][0], "validation_data": (X[:8], -Y[:8]), "epochs": 2}
    model, left = check_resume(tmp_path, eager("sgd"), at=6, **args)
    assert (model.history.epoch, len(model.history.history["loss"]), left) == ([0, 1], 2, 6)


def test_a_scheduler_is_not_applied_twice_to_one_epoch(tmp_path):
    def scheduler():
        return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]

    check_resume(tmp_path, eager("sgd"), at=8, others=scheduler, epochs=2)


def test_plateau_and_early_stopping_remember_the_epochs_before_the_restart(tmp_path):
    def others():
        return [
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
        ]

    def data():
        return tf.data.Dataset.from_tensors((X, Y + 3))

    args = {"validation_data": (X[:8], Y[:8] - 3), "epochs": 9, "save_freq": "epoch"}  # each epoch is worse
    model, _ = check_resume(tmp_path, eager("sgd"), at=4, others=others, data=data, **args)
    assert model.history.epoch == [3, 4]
    assert float(model.optimizer.learning_rate) == pytest.approx(0.0025)
    assert (
        model.evaluate(*args["validation_data"], verbose=0)
        == kv.open_checkpoint(tmp_path / "broken").best_score
    )
    saved = make_model(None)
    kv.restore(saved, tmp_path / "broken")
    np.testing.assert_array_equal(saved(X), model(X))


def test_without_skip_seen_the_source_goes_on_from_its_own_position(tmp_path):
    def stream(start):
        for batch in range(start, 100):
            yield np.full(BATCH, batch), np.zeros(BATCH, "float32")

    def run(start, *callbacks):
        model, saver = make_model(run_eagerly=True), kv.KvCheckpoint(tmp_path, save_freq=1, skip_seen=False)
        fit(model, saver, *callbacks, data=stream(start), steps_per_epoch=4, epochs=3)
        return model.get_layer("ids").table

    run(0, Steps(6, stop))
    assert run(6).counts(np.arange(13)).tolist() == [BATCH] * 12 + [0]


def test_a_sequential_model_without_an_input(tmp_path):
    def build():
        model = keras.Sequential([kv.KvEmbedding(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        model.compile("adam", "mse", run_eagerly=True)
        return model

    check_resume(tmp_path, build, at=8, data=lambda: dataset().map(lambda x, y: (x // 2**40, y)), epochs=2)


class Retrieval(keras.Model):
    """It has no `call`, takes ragged strings, and makes its dense layer only when it first trains."""

    def __init__(self):
        super().__init__()
        self.words, self.hidden = kv.KvEmbedding(4, combiner="mean"), keras.layers.Dense(4)
        self.mean_loss, self.traces = keras.metrics.Mean(name="spread"), 0

    def train_step(self, words):
        self.traces += 1
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.hidden(self.words(words)) - 1) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.mean_loss.update_state(loss)
        return {"spread": self.mean_loss.result()}


def test_a_custom_train_step_on_ragged_strings_is_traced_no_more_often(tmp_path):
    def build():
        models.append(Retrieval())
        models[-1].compile("adam")
        return models[-1]

    def data():
        words = tf.RaggedTensor.from_row_lengths(X.astype(str), [1, 3] * 12)
        return tf.data.Dataset.from_tensor_slices(words).ragged_batch(4)

    models = []
    check_resume(tmp_path, build, at=8, data=data, epochs=2)
    assert models[2].traces == models[0].traces
