"""A training step with each kind of input and each option."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras import optimizers

import keras_kv_ckpt as kv
from benchmarks.each_feature.measuring import LARGE, SMALL, Result, milliseconds, model_with, step, stream
from benchmarks.fit.contender import NoTable


def _ranks(ids: np.ndarray) -> np.ndarray:
    """The same ids, numbered from 0, as stock `Embedding` needs them."""
    return np.unique(ids, return_inverse=True)[1]


def patterns() -> Iterator[Result]:
    ranks = _ranks(stream())
    random = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, ranks.max() + 1)[ranks]
    plain = step(model_with(kv.KvEmbedding(16)), random)
    for name, shift in {"consecutive ids": 0, "multiples of 1024": 10, "only high bits set": 43}.items():
        yield Result(
            f"step, {name}", step(model_with(kv.KvEmbedding(16)), ranks << shift), "random ids", plain
        )


def dims() -> Iterator[Result]:
    for shape in (SMALL, LARGE):
        for dim in (1, 10, 100):
            ours, floor = (step(model_with(kind(dim)), stream(shape)) for kind in (kv.KvEmbedding, NoTable))
            yield Result(f"step, dim {dim}, batch {shape[0]}", ours, "no table", floor)


def strings() -> Iterator[Result]:
    for shape in (SMALL, LARGE):
        ids = stream(shape)
        model = model_with(kv.KvEmbedding(16), ids=keras.Input((26,), dtype="string"))
        ours, plain = step(model, tf.strings.as_string(ids)), step(model_with(kv.KvEmbedding(16)), ids)
        yield Result(f"step, strings, batch {shape[0]}", ours, "int64 ids", plain)


class StockMean(keras.layers.Layer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.rows = self.add_weight((size, 16))

    def call(self, ids):
        return tf.nn.embedding_lookup_sparse(self.rows.value, ids, None, "mean", allow_fast_lookup=True)

    def compute_output_spec(self, ids):
        return keras.KerasTensor((None, 16))


def pooling() -> Iterator[Result]:
    for shape in (SMALL, LARGE):
        ranks = _ranks(stream(shape))
        lengths = np.random.default_rng(0).integers(1, 26, ranks.shape[0] * shape[0] // 2)
        lists = tf.RaggedTensor.from_row_lengths(ranks.ravel(), np.stack([lengths, 52 - lengths], 1).ravel())
        ids = tf.RaggedTensor.from_uniform_row_length(lists, shape[0])
        ours, stock = (
            step(model_with(layer, "sgd", keras.Input((None,), dtype="int64", ragged=True)), ids)
            for layer in (kv.KvEmbedding(16, combiner="mean"), StockMean(int(ranks.max()) + 1))
        )
        yield Result(f"step, ragged mean, SGD, batch {shape[0]}", ours, "`embedding_lookup_sparse`", stock)


def _beside_adam(variants: dict[str, keras.Model], phase: str = "known") -> Iterator[Result]:
    ids = stream()
    plain = step(model_with(kv.KvEmbedding(16)), ids, phase)
    for name in list(variants):
        yield Result(f"step, {name}", step(variants.pop(name), ids, phase), "plain Adam", plain)


def rules() -> Iterator[Result]:
    names = ("SGD", "Adagrad", "AdamW", "RMSprop", "Ftrl", "Adamax", "Nadam", "Adadelta", "Lion")
    chosen = {name: getattr(optimizers, name)() for name in names} | {
        "SGD, Nesterov": optimizers.SGD(momentum=0.9, nesterov=True),
        "Adam, amsgrad": optimizers.Adam(amsgrad=True),
        "RMSprop, centered, momentum": optimizers.RMSprop(momentum=0.9, centered=True),
    }
    return _beside_adam({name: model_with(kv.KvEmbedding(16), each) for name, each in chosen.items()})


def options() -> Iterator[Result]:
    settings = {"clipvalue": 0.1, "clipnorm": 0.1, "global_clipnorm": 0.1, "gradient_accumulation_steps": 4}
    chosen = {f"`{name}`": optimizers.Adam(**{name: value}) for name, value in settings.items()}
    chosen["loss scaling"] = optimizers.LossScaleOptimizer(optimizers.Adam())
    layers = {"mask_zero": True, "embeddings_regularizer": "l2", "optimizer": "adam"}
    return _beside_adam(
        {name: model_with(kv.KvEmbedding(16), each) for name, each in chosen.items()}
        | {f"`{name}`": model_with(kv.KvEmbedding(16, **{name: value})) for name, value in layers.items()}
    )


def bounds() -> Iterator[Result]:
    limits = {"min_count": 3, "ttl_steps": 5, "max_rows": 200_000}
    layers = {
        f"new ids, `{name}={value}`": kv.KvEmbedding(16, **{name: value}) for name, value in limits.items()
    }
    return _beside_adam({name: model_with(layer) for name, layer in layers.items()}, "new")


def _tape_step(layer: keras.Layer, ids: np.ndarray, compiled: bool) -> float:
    model, batches = model_with(layer, "sgd"), list(map(tf.constant, ids[:8]))

    def train(batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch) - 1) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    run = tf.function(train) if compiled else train
    return milliseconds(lambda: [run(batch) for batch in batches]) / len(batches)


def tape() -> Iterator[Result]:
    for shape in (SMALL, LARGE):
        ids = _ranks(stream(shape))
        for compiled, mode in enumerate(("eager", "`tf.function`")):
            layers = kv.KvEmbedding(16), keras.layers.Embedding(int(ids.max()) + 1, 16)
            ours, stock = (_tape_step(layer, ids, bool(compiled)) for layer in layers)
            yield Result(
                f"tape step, SGD, {mode}, batch {shape[0]}", ours, "`Embedding`, numbered ids", stock
            )
