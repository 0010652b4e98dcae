"""Lets snapshots copy records without holding the table's lock."""

import contextlib
import threading
from collections.abc import Iterator


class Readers:
    """Readers come in under the table's lock, so whoever holds that and waits for them is not starved."""

    def __init__(self) -> None:
        self._count = 0
        self._left = threading.Condition(threading.Lock())

    @contextlib.contextmanager
    def reading(self, table_lock: threading.Condition) -> Iterator[None]:
        with table_lock, self._left:
            self._count += 1
        try:
            yield
        finally:
            with self._left:
                self._count -= 1
                self._left.notify_all()

    def wait(self) -> None:
        """Call it with the table's lock held, before changing or moving any record."""
        if self._count:
            with self._left:
                self._left.wait_for(lambda: not self._count)
