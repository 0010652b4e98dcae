"""The strategy that shards tables, and the check that refuses all others."""

from typing import Any

import tensorflow as tf

from keras_kv_ckpt.distribute.shuffles import check_shuffles
from keras_kv_ckpt.distribute.workers import ALONE, Workers


class MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Trains on the workers in `TF_CONFIG`: dense weights are mirrored, and each row lives on one worker.

    ```python
    strategy = kv.MultiWorkerStrategy()  # before any other use of TensorFlow
    with strategy.scope():
        model = build_and_compile()
    model.fit(dataset, callbacks=[kv.KvCheckpoint("shared/ckpt")])
    ```

    It takes the arguments of `tf.distribute.MultiWorkerMirroredStrategy`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if len(self.extended.worker_devices) > 1:
            raise ValueError(
                "`MultiWorkerStrategy` runs one replica per worker. Start one worker for each GPU, and show "
                "it that one alone with CUDA_VISIBLE_DEVICES."
            )
        self.workers = ALONE
        if self.num_replicas_in_sync > 1:
            resolver = self.cluster_resolver
            after_chief = resolver.task_type != "chief" and "chief" in resolver.cluster_spec().jobs
            self.workers = Workers(resolver.task_id + after_chief, self.num_replicas_in_sync)

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset, options: Any = None) -> Any:
        """Refuses a shuffle on which the workers would disagree."""
        check_shuffles(dataset, self.workers)
        return super().experimental_distribute_dataset(dataset, options)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """Also takes `axis=0` for a scalar, which is how Keras's `fit` averages its logs."""
        is_scalar = getattr(self.experimental_local_results(value)[0], "shape", None) == ()
        return super().reduce(reduce_op, value, None if is_scalar else axis)


def workers_of(strategy: tf.distribute.Strategy) -> Workers:
    """The workers that share a table made under `strategy`. Raises if tables cannot work under it."""
    if isinstance(strategy, MultiWorkerStrategy):
        return strategy.workers
    if isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy):
        return ALONE
    if not tf.distribute.has_strategy():
        return ALONE
    raise ValueError(
        f"`KvEmbedding` cannot work under `{type(strategy).__name__}`. Use `kv.MultiWorkerStrategy()` for "
        "several workers, or `tf.distribute.MirroredStrategy` for several devices in one process."
    )
