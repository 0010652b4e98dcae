"""Brings the data of a `fit` to the place where a run left off."""

import itertools
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from keras_kv_ckpt.internals import EpochSource

Execution = tuple[int, int, Iterator[Any]]  # its first and last step, and where its batches come from


class Batches:
    """Goes through the motions of the epochs that are over, and reads only what it must.

    Each past epoch begins and ends as it did, so a seeded `Dataset.shuffle` or a `PyDataset` comes to the
    same order. Batches are read only from the iterator that training goes on with. That one is new in each
    epoch, unless `steps_per_epoch` makes it span several.
    """

    def __init__(self, source: EpochSource) -> None:
        self._source = source
        self._begun: Iterator[Execution] | None = None
        self._iterator: Iterator[Any] | None = None  # the one that the next two are about
        self._peeked: list[Any] = []
        self._to_skip = 0

    def peek(self) -> list[Any]:
        """The first batch, or nothing if there is none. Training will still get it."""
        if self._begun is None:
            executions = self._source.begin_epoch()
            first = list(itertools.islice(executions, 1))
            self._begun = itertools.chain(first, executions)
            for _, _, iterator in first:
                self._iterator, self._peeked = iterator, list(itertools.islice(iterator, 1))
        return self._peeked

    def pass_over(self, epoch_batches: Iterable[int]) -> None:
        """Leaves behind whole epochs of these lengths."""
        for length in epoch_batches:
            with warnings.catch_warnings(action="ignore"), self._source.catch_end_of_data():
                for first, last, iterator in self._next_epoch():
                    if first >= length:
                        raise StopIteration  # as the train function did here
                    self._skip(iterator, last + 1 - first)
        self._source.forget_length()  # with other data or another batch size, there may be more now

    def epoch(self, trained: int, skip: bool) -> Iterator[Execution]:
        """The executions after the first `trained` batches, which are read and dropped if `skip`."""
        for first, last, iterator in self._next_epoch():
            if first < trained and skip:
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
            self._iterator, self._peeked, self._to_skip = iterator, [], 0
        self._to_skip += count

    def _caught_up(self, iterator: Iterator[Any]) -> Iterator[Any]:
        self._skip(iterator, 0)
        batches, count = itertools.chain(self._peeked, iterator), self._to_skip
        holds_peeked = bool(self._peeked) and not count
        self._iterator, self._peeked, self._to_skip = None, [], 0
        deque(itertools.islice(batches, count), maxlen=0)
        return batches if holds_peeked else iterator
