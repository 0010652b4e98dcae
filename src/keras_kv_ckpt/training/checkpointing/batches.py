"""Brings the data of a `fit` to the place where a run left off."""

import functools
import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from keras_kv_ckpt.distribute.workers import Workers
from keras_kv_ckpt.internals.fitting import EpochSource

Execution = tuple[int, int, Iterator[Any]]  # its first and last step, and where its batches come from

_BATCHES_MEASURED = 8  # so many that sizes which vary are hardly ever all the same


class Batches:
    """Goes through the motions of the epochs that are over, and reads only what it must.

    Each past epoch begins and ends as it did, so a seeded `Dataset.shuffle` or a `PyDataset` comes to the
    same order. Batches are read only from the iterator that training goes on with. That one is new in each
    epoch, unless `steps_per_epoch` makes it span several.

    Attributes:
        epoch_length: How many batches an epoch has, if that is known beforehand.
        data_length: How many the data has, if that is known.
        spans_epochs: Whether an epoch goes on in the data where the last one ended.
    """

    def __init__(self, source: EpochSource, workers: Workers, skip_seen: bool) -> None:
        self.epoch_length, self.data_length = source.steps_per_epoch, source.data_length
        self.spans_epochs = source.spans_epochs
        self._source, self._workers, self._skip_seen = source, workers, skip_seen
        self._begun: Iterator[Execution] | None = None
        self._iterator: Iterator[Any] | None = None  # the one that the next two are about
        self._peeked: deque[Any] = deque()
        self._to_skip = 0

    @functools.cached_property
    def first_size(self) -> int | None:
        """Like `size`, but of the next batch alone: a stream may give no more until that one is trained."""
        return self._measure(1)

    @functools.cached_property
    def size(self) -> int | None:
        """How many examples a batch has over all workers, or 0 if that varies. Ask before any is skipped.

        It is `None` where nothing is skipped, or where another size would show in the length of an epoch.
        """
        return self._measure(_BATCHES_MEASURED)

    def _measure(self, count: int) -> int | None:
        if not self._skip_seen or (self.epoch_length and not self.spans_epochs):
            return None
        shares = self._workers.gather([_examples_in(batch) for batch in self.peek(count)])
        sizes = [sum(parts) for parts in zip(*shares, strict=True)]
        return sizes[0] if len(set(sizes[:-1] or sizes)) == 1 else 0  # the last one may be the data's last

    def peek(self, count: int = 1) -> list[Any]:
        """The first batches, if there are so many. Training will still get them."""
        if self._begun is None:
            executions = self._source.begin_epoch()
            first = list(itertools.islice(executions, 1))
            self._begun = itertools.chain(first, executions)
            for _, _, iterator in first:
                self._skip(iterator, 0)
        self._peeked += itertools.islice(self._iterator or (), max(count - len(self._peeked), 0))
        return list(self._peeked)[:count]

    def pass_over(self, passes: int, lead: int, epoch_batches: Iterable[int]) -> None:
        """Leaves behind whole `passes` over the data, `lead` batches, and then epochs of these lengths."""
        if not self._skip_seen:
            return
        for _ in range(passes):
            next(self._next_epoch(), None)
            self._source.abandon_epoch()
        if lead and self.peek():
            self._to_skip += lead
            self._source.count_as_read(lead)
        for length in epoch_batches:
            with warnings.catch_warnings(action="ignore"), self._source.catch_end_of_data():
                for first, last, iterator in self._next_epoch():
                    if first >= length:
                        raise StopIteration  # as the train function did here
                    self._skip(iterator, last + 1 - first)
        self._source.forget_length()  # with other data or another batch size, there may be more now

    def epoch(self, trained: int) -> Iterator[Execution]:
        """The executions after the first `trained` batches."""
        for first, last, iterator in self._next_epoch():
            if first < trained and self._skip_seen:
                self._skip(iterator, min(trained, last + 1) - first)
            if last >= trained:
                yield first, last, iterator if self._iterator is None else self._caught_up(iterator)

    def close(self) -> None:
        if self._begun is not None:
            self._source.abandon_epoch()
        self._source.redirect(None)

    def _next_epoch(self) -> Iterator[Execution]:
        begun, self._begun = self._begun, None
        return self._source.begin_epoch() if begun is None else begun

    def _skip(self, iterator: Iterator[Any], count: int) -> None:
        if iterator is not self._iterator:
            self._iterator, self._peeked, self._to_skip = iterator, deque(), 0
        self._to_skip += count

    def _caught_up(self, iterator: Iterator[Any]) -> Iterator[Any]:
        self._skip(iterator, 0)
        batches = itertools.chain((self._peeked.popleft() for _ in range(len(self._peeked))), iterator)
        deque(itertools.islice(batches, self._to_skip), maxlen=0)
        self._iterator, self._to_skip = iterator if self._peeked else None, 0
        return batches if self._peeked else iterator


def _examples_in(batch: Any) -> int:
    """Over this worker's replicas."""
    for leaf in tf.nest.flatten(batch):
        parts = leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
        if getattr(parts[0], "shape", None) and parts[0].shape.rank:
            return sum(part.shape[0] or 0 for part in parts)
    return 0
