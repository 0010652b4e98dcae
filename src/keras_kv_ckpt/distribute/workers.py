"""The workers of a job, and how they send each other arrays and agree on decisions."""

import json
import math
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from keras_kv_ckpt.table.aligned import aligned_empty

Words = NDArray[np.int32]

# Far above the keys that TensorFlow counts up from 1 for its own collectives.
_GROUP_KEY = _FIRST_INSTANCE_KEY = 1 << 30
_CLASSES_PER_DOUBLING = 16
_SMALLEST_BLOCK = 64
_HEADER = 3  # the topic, this message's length, and the longest message of its sender
_REMEMBERED = 16


class WorkerError(RuntimeError):
    """Another worker has failed, or does not run the same program."""


class Workers:
    """This worker's place in the job. Every worker must make the same calls in the same order.

    Attributes:
        bytes_sent: All that has gone to other workers, padding included.
    """

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index, self.count = index, count
        self.bytes_sent = 0
        self._lock = threading.Lock()
        self._recent: dict[Hashable, deque[int]] = defaultdict(lambda: deque([0], _REMEMBERED))

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, which must be JSON data, in the order of the workers."""
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        words = np.frombuffer(text + b" " * (-len(text) % 4), np.int32)
        return [json.loads(message.tobytes()) for message in self.exchange(0, [[words]] * self.count)]

    def exchange(self, topic: int, messages: Sequence[Sequence[Words]]) -> list[Words]:
        """Sends `messages[i]`, joined, to worker `i`, and returns what each worker has sent here.

        The collective takes blocks of one size, and agreeing on it would cost a round trip. So all
        workers guess it alike, from the last messages on this topic, and repeat if one did not fit.
        """
        lengths = [sum(map(len, parts)) for parts in messages]
        with self._lock:
            recent = self._recent[topic]
            needed = max(recent)
            while True:
                size_class = math.ceil(_CLASSES_PER_DOUBLING * math.log2(max(needed / _SMALLEST_BLOCK, 1)))
                width = math.ceil(_SMALLEST_BLOCK * 2 ** (size_class / _CLASSES_PER_DOUBLING))
                blocks = aligned_empty((self.count, _HEADER + width), np.int32)
                for block, parts, length in zip(blocks, messages, lengths, strict=True):
                    block[:_HEADER] = topic, length, max(lengths)
                    filled = length if max(lengths) <= width else 0
                    if filled:
                        np.concatenate(parts, out=block[_HEADER : _HEADER + filled])
                    block[_HEADER + filled :] = 0
                blocks = self._all_to_all(blocks, size_class)
                if (blocks[:, 0] != topic).any():
                    raise WorkerError("The workers are out of step. Each must run the same model and calls.")
                needed = int(blocks[:, 2].max())
                if needed <= width:
                    recent.append(needed)
                    return [block[_HEADER : _HEADER + block[1]] for block in blocks]

    def _all_to_all(self, blocks: Words, size_class: int) -> Words:
        self.bytes_sent += blocks[1:].nbytes
        try:
            with tf.device("CPU:0"):
                received = tf.raw_ops.CollectiveAllToAllV2(
                    input=blocks,
                    group_size=self.count,
                    group_key=_GROUP_KEY,
                    instance_key=_FIRST_INSTANCE_KEY + size_class,  # a key is bound to one shape for good
                    ordering_token=[],
                    timeout_seconds=0,  # a slow worker must not end the job, and TensorFlow finds dead ones
                )
        except tf.errors.OpError as error:
            raise lost_worker(error) from None
        return np.asarray(received)


def lost_worker(error: tf.errors.OpError) -> WorkerError:
    return WorkerError(
        "Another worker has stopped or cannot be reached. Start all workers again, and `KvCheckpoint` will "
        f"resume. TensorFlow reports: {error.message}"
    )


ALONE = Workers()
