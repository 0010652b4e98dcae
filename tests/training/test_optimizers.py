import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers as opt

import keras_kv_ckpt as kv
from tests.training.reference import KEYS, batches, fit, model_around, state_of, twins


def excluding(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    return optimizer


def split(table, dense):
    return opt.MultiOptimizer(opt.OptimizerMap(dense, {".*embeddings": table}))


GRID = {
    "sgd": lambda: opt.SGD(0.1),
    "momentum": lambda: opt.SGD(0.1, momentum=0.9),
    "nesterov": lambda: opt.SGD(0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda: opt.Adagrad(0.1, initial_accumulator_value=0.3),
    "adam": lambda: opt.Adam(0.05),
    "amsgrad": lambda: opt.Adam(0.05, beta_2=0.5, amsgrad=True),
    "adamw": lambda: opt.AdamW(0.05, weight_decay=0.5),
    "rmsprop": lambda: opt.RMSprop(0.02),
    "rmsprop-momentum": lambda: opt.RMSprop(0.02, momentum=0.5),
    "rmsprop-centered": lambda: opt.RMSprop(0.02, centered=True),
    "rmsprop-both": lambda: opt.RMSprop(0.02, momentum=0.5, centered=True),
    "ftrl": lambda: opt.Ftrl(0.5),
    "ftrl-all": lambda: opt.Ftrl(0.5, -0.7, 0.2, 0.01, 0.02, 0.03, beta=0.1),
    "adamax": lambda: opt.Adamax(0.05),
    "nadam": lambda: opt.Nadam(0.05),
    "adadelta": lambda: opt.Adadelta(5.0),
    "lion": lambda: opt.Lion(0.02),
    "schedule": lambda: opt.Adam(opt.schedules.ExponentialDecay(0.1, 2, 0.5)),
    "excluded-decay": lambda: excluding(opt.SGD(0.1, weight_decay=0.5)),
    "clipnorm": lambda: opt.SGD(0.5, clipnorm=0.1),
    "global-clipnorm": lambda: opt.SGD(0.5, global_clipnorm=0.1),
    "clipvalue": lambda: opt.SGD(0.5, clipvalue=0.02),
    "accumulation": lambda: opt.Adam(0.05, gradient_accumulation_steps=2),
    "everything": lambda: opt.SGD(
        0.5, 0.5, weight_decay=0.1, global_clipnorm=0.1, gradient_accumulation_steps=3, loss_scale_factor=64.0
    ),
    "loss-scale": lambda: opt.LossScaleOptimizer(opt.SGD(0.5, clipnorm=0.1), dynamic_growth_steps=2),
    "multi": lambda: split(opt.Adagrad(0.1), opt.Lamb(0.01)),
}
MODES = {"eager": {"run_eagerly": True}, "graph": {"steps_per_execution": 4}}


def assert_alike(layer, reference, ours, theirs):
    np.testing.assert_allclose(layer.table.lookup(KEYS), reference.embeddings, atol=1e-5, rtol=0)
    np.testing.assert_allclose(
        ours.get_layer("dense").kernel, theirs.get_layer("dense").kernel, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", GRID)
def test_rows_follow_the_dense_reference(name, mode):
    layer, reference = twins()
    start = layer.table.lookup(KEYS)
    models = [model_around(layer), model_around(reference)]
    for model, options in zip(models, [MODES[mode], MODES["eager"]], strict=True):
        model.compile(GRID[name](), "mse", **options)
        fit(model)
    assert_alike(layer, reference, *models)
    assert abs(layer.table.lookup(KEYS) - start).max() > 1e-3


@pytest.mark.parametrize("mode", MODES)
def test_loss_scaling_skips_a_step_that_overflows(mode):
    layer, reference = twins()
    models, (x, y) = [model_around(layer), model_around(reference)], batches(6)
    y[9] = 1e37
    for model in models:
        model.compile(opt.LossScaleOptimizer(opt.Adam(0.05)), "mse", **MODES[mode])
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert_alike(layer, reference, *models)
    assert layer.table.clock == 5


@pytest.mark.parametrize("mode", MODES)
def test_a_layers_own_optimizer_trains_its_rows(mode):
    def own():
        return opt.Adam(opt.schedules.ExponentialDecay(0.1, 2, 0.5), clipnorm=0.1)

    layer, reference = twins(optimizer=own())
    ours, theirs = model_around(layer), model_around(reference)
    ours.compile(opt.Lamb(0.01), "mse", **MODES[mode])
    theirs.compile(split(own(), opt.Lamb(0.01)), "mse", run_eagerly=True)
    fit(ours), fit(theirs)
    assert_alike(layer, reference, ours, theirs)


def test_layers_may_share_their_own_optimizer():
    shared, ids = opt.Adam(0.1), keras.Input((), dtype="int64")
    layers = [kv.KvEmbedding(1, optimizer=shared, embeddings_initializer="zeros") for _ in range(2)]
    model = keras.Model(ids, layers[0](ids) + layers[1](ids))
    model.compile("sgd", "mse")
    model.train_on_batch(np.array([3]), np.array([1.0]))
    assert int(shared.iterations) == int(model.optimizer.iterations) == 1
    assert [layer.table.lookup(3).item() for layer in layers] == pytest.approx([0.1, 0.1], abs=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_the_regularizer_sees_each_row_once_and_adds_no_counts(mode):
    layer, reference = twins(lambda rows: tf.reduce_mean(rows**2) ** 2)
    models, losses = [model_around(layer), model_around(reference)], []
    for model in models:
        model.compile(opt.SGD(0.1), "mse", **MODES[mode])
        losses.append(fit(model).history["loss"])
    assert_alike(layer, reference, *models)
    assert losses[0] == pytest.approx(losses[1])
    assert layer.table.counts(KEYS).sum() == 6 * 16


def test_reduce_lr_on_plateau_reaches_the_rows():
    layer, reference = twins()
    models = [model_around(layer), model_around(reference)]
    for model in models:
        model.compile(opt.SGD(0.1), "mse")
        fit(model, epochs=3, callbacks=[keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)])
    assert float(models[0].optimizer.learning_rate) < 0.05
    assert_alike(layer, reference, *models)


class OwnRule(opt.SGD):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, gradient)


@pytest.mark.parametrize(
    "make",
    [opt.Lamb, opt.Adafactor, opt.Muon, opt.ScheduleFreeAdamW, OwnRule, lambda: opt.Adam(use_ema=True)],
)
def test_an_optimizer_without_a_row_rule_raises_before_any_update(make):
    layer, _ = twins()
    model = model_around(layer)
    model.compile(make(), "mse")
    with pytest.raises(ValueError, match="optimizer='adagrad'"):
        fit(model)
    assert layer.table.clock == 0


def test_only_keys_with_a_gradient_move():
    layer = kv.KvEmbedding(2)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("adamw", "mse")
    model.train_on_batch(np.array([1]), np.ones((1, 2)))
    before = state_of(layer.table)["rows", 1]
    model.train_on_batch(np.array([2]), np.ones((1, 2)))
    assert state_of(layer.table)["rows", 1] == (*before[:3], 1)


def test_a_new_optimizer_starts_with_new_slots_and_the_clock_runs_on():
    layer, reference = twins()
    models = [model_around(layer), model_around(reference)]
    for model in models:
        for _ in range(2):
            model.compile(opt.Adam(0.05), "mse", run_eagerly=True)
            fit(model, steps=3)
    assert_alike(layer, reference, *models)
    assert layer.table.clock == 6


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_a_plain_tape_loop(wrap):
    layer, reference = twins()
    models = [model_around(layer), model_around(reference)]
    for model in models:
        optimizer = opt.Adam(0.05)

        @wrap
        def step(x, y, model=model, optimizer=optimizer):
            with tf.GradientTape(persistent=True) as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            tape.gradient(loss, model.trainable_weights)  # computing a gradient trains nothing
            variables = tape.watched_variables()
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

        for seed in range(3):
            step(*batches(1, seed))
    assert_alike(layer, reference, *models)


def test_optimizers_that_take_turns_raise():
    layer, first, second = kv.KvEmbedding(2), opt.Adam(), opt.Adam()
    gradient = tf.IndexedSlices(tf.ones((1, 2)), tf.constant([7]))
    first.apply([gradient], layer.trainable_weights)
    second.apply([gradient], layer.trainable_weights)
    with pytest.raises(ValueError, match="keeps the state of only one"):
        first.apply([gradient], layer.trainable_weights)
    opt.Adam().apply([gradient], layer.trainable_weights)  # the refusal has cost nothing
    assert layer.table.counts(7) == 3


def test_a_layers_own_optimizer_may_be_the_compiled_one():
    shared = opt.Adam(0.05)
    layer, reference = twins(optimizer=shared)
    models = [model_around(layer), model_around(reference)]
    for model, optimizer in zip(models, [shared, opt.Adam(0.05)], strict=True):
        model.compile(optimizer, "mse", run_eagerly=True)
        fit(model)
    assert_alike(layer, reference, *models)


@pytest.mark.parametrize("also_directly", [False, True])
def test_a_regularizer_that_cannot_see_a_lookup_raises(also_directly):
    class Nested(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = kv.KvEmbedding(2, embeddings_regularizer="l2")
            self.inner = tf.function(self.rows.call)

        def call(self, ids):
            return self.inner(ids) + (self.rows(ids) if also_directly else 0)

    model = Nested()
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="Remove that inner"):
        model.fit(KEYS, np.ones((6, 2)), verbose=0)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_the_regularizer_takes_the_passes_on_the_tape_and_no_others(wrap):
    layer = kv.KvEmbedding(
        1, embeddings_initializer="ones", embeddings_regularizer=keras.regularizers.L2(1.0)
    )
    optimizer = opt.SGD(0.1)

    @wrap
    def step():
        layer(tf.constant([1, 9]))
        with tf.GradientTape():
            layer(tf.constant([2, 8]))
        with tf.GradientTape() as tape:
            layer(tf.constant([1])), layer(tf.constant([2, 2]))
            loss = tf.add_n(layer.losses)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    step()
    assert layer.table.lookup([1, 2, 8, 9]).ravel() == pytest.approx([0.8, 0.8, 1, 1])


@pytest.mark.parametrize(
    "name", ["sgd", "adagrad", "adam", "adamw", "rmsprop", "ftrl", "adamax", "nadam", "adadelta", "lion"]
)
def test_each_optimizer_by_name_moves_the_rows(name):
    layer, _ = twins()
    model, start = model_around(layer), layer.table.lookup(KEYS)
    model.compile(name, "mse", run_eagerly=True)
    fit(model, steps=1)
    assert (layer.table.lookup(KEYS) != start).any(axis=1).all()


def test_optimizers_that_accumulate_cannot_take_turns():
    layer = kv.KvEmbedding(1)
    first, second = (keras.optimizers.SGD(gradient_accumulation_steps=2) for _ in range(2))
    gradient = tf.IndexedSlices(tf.ones((1, 1)), tf.constant([7], tf.int64))
    first.apply([gradient], layer.trainable_weights)
    second.apply([gradient], layer.trainable_weights)
    with pytest.raises(ValueError, match="trained by another optimizer"):
        first.apply([gradient], layer.trainable_weights)
