"""What workers run. With the default strategy, the same functions give the result to expect."""

import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers as opt

import keras_kv_ckpt as kv
from keras_kv_ckpt.table.keys import owners_of
from keras_kv_ckpt.table.snapshot import SectionSnapshot
from tests.training.reference import state_of

BATCH = 30  # splits evenly over 1, 2, 3 and 5 workers


def run(job, arguments):
    return globals()[job](kv.MultiWorkerStrategy(), **arguments)


def embedding(name, dim=3, **options):
    return kv.KvEmbedding(
        dim, embeddings_initializer=keras.initializers.RandomNormal(seed=dim), name=name, **options
    )


def click_model(regularizer=None):
    """A shared table, strings, ragged pooling, admission, and a table whose only key has one owner."""
    inputs = {
        "item": keras.Input((2,), dtype="int64", name="item"),
        "word": keras.Input((), dtype="string", name="word"),
        "tags": keras.Input((None,), dtype="int64", ragged=True, name="tags"),
        "site": keras.Input((), dtype="int64", name="site"),
    }
    items = embedding("items", embeddings_regularizer=regularizer)
    features = [
        keras.layers.Flatten()(items(inputs["item"])),
        items(inputs["site"]),
        embedding("words", 1, min_count=3, ttl_steps=2, max_rows=5, mask_zero=True)(inputs["word"]),
        embedding("topics", 4, combiner="mean", max_rows=12, optimizer=opt.Adagrad(0.1))(inputs["tags"]),
        embedding("sites", 2)(inputs["site"]),
    ]
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(1), name="dense")
    return keras.Model(inputs, dense(keras.layers.Concatenate()(features)))


class SubclassedModel(keras.Model):
    """Sparse ids with weights, eviction by norm, and a layer with its own optimizer made in `build`."""

    def build(self, shapes):
        self.words = embedding("words", 2, min_norm=0.1, optimizer="nadam")
        self.items = embedding("items", combiner="sqrtn")
        self.dense = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.GlorotUniform(1), name="dense"
        )
        self.dense.build((None, 5))

    def call(self, x):
        ids = tf.sparse.from_dense(x["item"])
        weights = ids.with_values(tf.cast(ids.values % 3, tf.float32))
        return self.dense(tf.concat([self.words(x["word"]), self.items(ids, weights)], 1))


def clicks(size=4 * BATCH, overflow=False):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, size) * (np.arange(size) % BATCH < 10)  # only the first worker has tags
    x = {
        "item": rng.choice([*range(-20, 20), -(2**63)], (size, 2)),
        "word": np.array(["", *map(str, range(40))])[rng.integers(0, 41, size)],
        "tags": tf.RaggedTensor.from_row_lengths(rng.integers(0, 30, lengths.sum()), lengths),
        "site": np.full(size, 7),
    }
    y = rng.normal(size=size).astype("float32")
    if overflow:
        y[2 * BATCH - 1] = 1e37  # on the last worker alone
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).with_options(options)


def outcome(model):
    tables = {
        layer.name: state_of(layer.table) for layer in model.layers if isinstance(layer, kv.KvEmbedding)
    }
    return {"tables": tables, "kernel": model.get_layer("dense").kernel.numpy()}


def by_variable():
    rows = opt.RMSprop(0.02, momentum=0.5, centered=True, clipvalue=0.01)
    return opt.MultiOptimizer(opt.OptimizerMap(opt.SGD(0.1), {".*embeddings": rows}))


CASES = {
    "subclassed": {"optimizer": by_variable, "make": lambda _: SubclassedModel()},
    "adam": {"optimizer": lambda: opt.Adam(0.05)},
    "several-steps": {
        "optimizer": lambda: opt.SGD(0.3, 0.5, global_clipnorm=0.1),
        "steps": 3,
        "regularizer": "l2",
    },
    "loss-scale": {"optimizer": lambda: opt.LossScaleOptimizer(opt.SGD(0.3, clipnorm=0.1)), "overflow": True},
}


def train(strategy, optimizer, steps=1, regularizer=None, overflow=False, make=click_model):
    with strategy.scope():
        model = make(regularizer)
        model.compile(optimizer(), "mse", steps_per_execution=steps)
    model.fit(clicks(overflow=overflow), epochs=2, shuffle=False, verbose=0)
    model.get_layer("words").table.evict()
    predictions = model.predict(clicks().map(lambda x, y: x), verbose=0)
    return outcome(model) | {"predictions": predictions, "loss": model.evaluate(clicks(), verbose=0)}


def all_cases(strategy):
    return {name: train(strategy, **case) for name, case in CASES.items()}


def plain_model(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse", steps_per_execution=2)
    model.fit(np.ones((12, 1)), np.arange(12), batch_size=4, shuffle=False, verbose=0)
    return model.layers[0].kernel.numpy().item()


def crowd_one_worker(strategy):
    """The keys that `max_rows` leaves when one worker owns all the old ones."""
    keys = np.arange(4000)
    keys = keys[np.argsort(owners_of(keys, 2), kind="stable")]
    with strategy.scope():
        model = keras.Sequential([keras.Input((), dtype="int64"), kv.KvEmbedding(1, max_rows=1500)])
        model.compile("sgd", "mse")
    model.fit(keys[:3000], np.ones(3000), batch_size=1000, shuffle=False, verbose=0)
    return model.layers[0].table.keys().tolist()


def counts_after_shuffles(strategy, folder):
    """Of each id, or the refusal."""
    paths = [f"{folder}/{os.getpid()}-{part}.txt" for part in range(2)]
    for part, path in enumerate(paths):
        np.savetxt(path, np.arange(part, 60, 2), "%d")
    files = tf.data.TextLineDataset(paths).map(lambda line: tf.strings.to_number(line, tf.int64))
    numbers, outcomes = tf.data.Dataset.range(60), {}
    for name, ids in {
        "one seed": numbers.shuffle(60, seed=1),
        "files": files.shuffle(60),
        "no seed": numbers.shuffle(60),
        "two seeds": numbers.shuffle(60, seed=strategy.workers.index),
    }.items():
        with strategy.scope():
            model = keras.Sequential([keras.Input((), dtype="int64"), layer := kv.KvEmbedding(1)])
            model.compile("sgd", "mse")
        try:
            model.fit(ids.map(lambda id: (id, 1.0)).batch(BATCH), shuffle=False, verbose=0)
            outcomes[name] = layer.table.counts(np.arange(60))
        except ValueError as error:
            outcomes[name] = str(error)
    return outcomes


def rough_edges(strategy, folder, late):
    """Returns facts to check, after everything that could hang."""
    facts = {}
    with strategy.scope():
        ids = keras.Input((), dtype="int64")
        layers = [kv.KvEmbedding(2) for _ in range(40)]  # unseeded, and more than one exchange takes
        bounded = kv.KvEmbedding(2, max_rows=11)
        first = keras.layers.Add()([layer(ids) for layer in layers])
        after_first = keras.ops.cast(first[:, 0] * 0, "int64") - 1
        second = bounded(ids) + layers[0](after_first)
        model = keras.Model(ids, first + second)
        model.compile("adam", "mse")

    def sleep(batch, logs):
        if batch == 1 and strategy.workers.index == 1:
            time.sleep(late)

    for size in (33, 43):  # the last batch leaves a worker without ids, or is uneven
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=sleep)] if size == 33 else []
        model.fit(np.arange(size), np.ones((size, 2)), batch_size=16, callbacks=callbacks, verbose=0)
    facts["plain"] = plain_model(strategy)
    facts["crowded"] = crowd_one_worker(strategy)
    facts["counts"] = layers[0].table.counts(np.arange(-1, 43))
    facts["bounded"] = len(bounded.table)
    facts["finite"] = all(np.isfinite(rows.values).all() for rows in layers[1].table.items())
    facts["pool"] = layers[1].table.pool
    facts["predictions"] = model.predict(np.arange(33), batch_size=16, verbose=0)
    facts["eager"] = model(np.arange(33)).numpy()
    facts["refusals"] = []
    for route in (
        lambda: layers[0].table.lookup(np.arange(9)),
        lambda: strategy.run(kv.KvEmbedding(2), args=(np.arange(9),)),
        lambda: tf.data.Dataset.range(3).map(layers[0]),
        lambda: train(strategy, lambda: opt.SGD(gradient_accumulation_steps=2)),
        lambda: train(strategy, opt.SGD, regularizer=lambda rows: tf.reduce_max(rows)),
        lambda: model.save_weights(f"{folder}/w{os.getpid()}.weights.h5"),
        model.get_weights,
        lambda: model.save(f"{folder}/m{os.getpid()}.keras"),
        lambda: kv.export(model, f"{folder}/e"),
    ):
        try:
            route()
        except ValueError as error:
            facts["refusals"].append(str(error))
    return facts


def checkpointed(strategy, folder, stop_at=None, how=signal.SIGKILL, in_save=False, steps=1, **options):
    """Trains 4 epochs of 4 steps. The last worker signals itself after step `stop_at`, or in its save."""
    with strategy.scope():
        model = click_model()
        model.compile(opt.Adam(0.05), "mse", steps_per_execution=steps)
    model.get_layer("items").table.upsert(np.arange(1000, 3000), np.ones((2000, 3)))  # worth increments
    is_victim = stop_at and strategy.workers.index == strategy.workers.count - 1

    def stop(batch, logs):
        if model.optimizer.iterations.numpy() == stop_at:
            while how == signal.SIGKILL and stop_at not in [
                each.step for each in kv.list_checkpoints(folder)
            ]:
                time.sleep(0.05)
            os.kill(os.getpid(), how)

    def read(section, *arguments, stock=SectionSnapshot.read, **keywords):
        if model.get_layer("items").table.clock >= stop_at:
            os.kill(os.getpid(), how)
        return stock(section, *arguments, **keywords)

    callbacks = [kv.KvCheckpoint(folder, **{"save_freq": 1, "max_to_keep": 99} | options)]
    if is_victim and in_save:
        SectionSnapshot.read = read
    elif is_victim:
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_begin=stop))
    history = model.fit(clicks(), epochs=4, shuffle=False, callbacks=callbacks, verbose=0).history
    return outcome(model) | {"loss": history["loss"][-1]}


def counting_model(strategy):
    with strategy.scope():
        model = keras.Sequential([keras.Input((), dtype="int64"), kv.KvEmbedding(1, name="ids")])
        model.compile("sgd", "mse")
    return model


def count(model, *callbacks, batch_size=4, epochs=2):
    """Trains on the ids 0 to 15 as a dataset of unknown length, and returns this worker's counts."""
    data = tf.data.Dataset.range(16).map(lambda id: (id, 1.0)).filter(lambda x, y: True).batch(batch_size)
    model.fit(data, epochs=epochs, shuffle=False, callbacks=list(callbacks), verbose=0)
    return model.layers[0].table.counts(np.arange(16))


def trouble_on_one_worker(strategy, folder):
    """Worker 1 alone asks to stop, in several ways, and then has a damaged shard."""
    model, counts, is_culprit = counting_model(strategy), {}, strategy.workers.index == 1

    def stop_at(hook, step):
        def stop(number, logs):
            if model.optimizer.iterations.numpy() == step:
                model.stop_training = True

        return [keras.callbacks.LambdaCallback(**{hook: stop})] * is_culprit

    counts["no checkpoints"] = count(model, *stop_at("on_train_batch_end", 2))

    model = counting_model(strategy)
    model.make_train_function()

    def step(iterator, stock=model.train_function):  # as a thread would, of which no callback tells
        model.stop_training |= is_culprit and model.optimizer.iterations.numpy() == 1
        return stock(iterator)

    model.train_function = step
    counts["no callback"] = count(model)

    for hook, at in ("on_train_batch_begin", 1), ("on_train_batch_end", 3), ("on_epoch_end", 4):
        model = counting_model(strategy)
        counts[hook] = count(model, kv.KvCheckpoint(folder, save_freq=99), *stop_at(hook, at))

    if is_culprit:
        (shard,) = Path(kv.open_checkpoint(folder).path).glob("*.rows.worker-1.bin")
        shard.write_bytes(b"!" + shard.read_bytes()[1:])
    strategy.workers.gather(None)
    model = counting_model(strategy)
    with pytest.raises(kv.CheckpointError, match=r"rows\.worker-1\.bin"):
        kv.restore(model, folder)
    with pytest.raises(kv.CheckpointError, match="4 examples in each, but a batch now has 8"):
        count(model, kv.KvCheckpoint(folder), batch_size=8)
    counts["damage"] = count(model, kv.KvCheckpoint(folder))
    return counts, model.history.epoch


def save_and_load(strategy, folder, source):
    """Restores `source` and saves it again, then warm-starts from that with keys that change owners."""
    with strategy.scope():
        restored, started = click_model(), click_model()
        for model in (restored, started):
            model.compile(opt.Adam(0.05), "mse")
    kv.restore(restored, source)
    kv.save(restored, folder)
    kv.warm_start(started, folder, key_map=lambda keys: keys + 1)
    return {"restored": outcome(restored), "started": outcome(started)}
