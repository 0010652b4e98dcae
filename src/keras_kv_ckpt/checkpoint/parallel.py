"""Threads for work that releases the GIL: reading, hashing, copying and writing."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, with `threads` calls under way and a bounded number of results waiting."""
    if threads <= 1 or (isinstance(items, Sized) and len(items) <= 1):
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="kv-checkpoint")
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            try:
                waiting.append(pool.submit(function, item))
            except RuntimeError:  # Pools refuse work once the main thread has ended. Other threads go on.
                waiting.append(Future())
                waiting[-1].set_result(function(item))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
