"""Workers that each take their part of every batch must shuffle alike, or they miss and repeat examples."""

import tensorflow as tf

from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.internals.graphs import shuffle_seeds

_Policy = tf.data.experimental.AutoShardPolicy
_UNSEEDED = [0, 0]


def check_shuffles(dataset: tf.data.Dataset, workers: Workers) -> None:
    seeds = shuffle_seeds(dataset)
    if workers.count == 1 or not seeds:
        return
    agree = all(theirs == seeds for theirs in workers.gather(seeds)) and _UNSEEDED not in seeds
    if not agree and _is_split_by_example(dataset):
        raise ValueError(
            "Each worker takes its part of every batch of this dataset, but they would shuffle it "
            "differently, and so miss some examples and repeat others. Give `shuffle` a `seed`, the same on "
            "all workers, or shard the data yourself with `strategy.distribute_datasets_from_function`."
        )


def _is_split_by_example(dataset: tf.data.Dataset) -> bool:
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy != _Policy.AUTO:
        return bool(policy == _Policy.DATA)
    specs = tf.nest.flatten(dataset.element_spec)
    try:  # `AUTO` splits by file where it can, and only trying tells
        tf.raw_ops.AutoShardDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            num_workers=2,
            index=0,
            auto_shard_policy=_Policy.FILE,
            output_types=[tf.variant] * len(specs),
            output_shapes=[tf.TensorShape(None)] * len(specs),
        )
    except tf.errors.NotFoundError:
        return True
    return False
