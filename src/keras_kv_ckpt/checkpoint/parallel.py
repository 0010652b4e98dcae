"""Threads for work that releases the GIL: reading, hashing, copying and writing."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beyond a few threads, memory and disks are the limit, and training needs the cores.
CPU_THREADS = min(4, max(2, os.cpu_count() or 1))


def ordered_map(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, with `threads` calls under way and a bounded number of results waiting."""
    if len(items) <= 1 or threads <= 1:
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
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
