"""Sharing large jobs between threads. Kernels release the GIL, so threads are all it takes."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8  # by then the memory is the limit
_WORTH_A_THREAD = 1 << 14  # cache lines, or about 100 microseconds: what it takes to wake one


class _Busy(threading.local):
    sharing = False


_busy = _Busy()


def set_threads(count: int = 0) -> None:
    """How many threads a job may use. 0 means one for each core that this process may run on."""
    global _threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    _threads = min(count or cores, _MAX_THREADS)


def _start_pools() -> None:
    """Each starts threads only as it needs them."""
    global _helpers, _background
    _helpers = ThreadPoolExecutor(_MAX_THREADS, "keras_kv_ckpt")
    _background = ThreadPoolExecutor(1, "keras_kv_ckpt_background")


def threads() -> int:
    return _threads


def cost(rows: int, values_per_row: int) -> int:
    """Roughly the cache lines that a pass over so many rows touches."""
    return rows * (1 + values_per_row // 16)


def each(function: Callable[[Item], Result], items: Sequence[Item], total_cost: int) -> list[Result]:
    """`[function(item) for item in items]`. The caller works too, and never waits for a thread to start."""
    helpers = min(_threads, len(items), total_cost // _WORTH_A_THREAD) - 1
    if helpers < 1 or _busy.sharing:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    remaining = iter(range(len(items)))

    def work() -> None:
        _busy.sharing = True
        try:
            for i in remaining:
                results[i] = function(items[i])
        finally:
            _busy.sharing = False

    futures = [future for _ in range(helpers) if (future := _submit(_helpers, work))]
    try:
        work()
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return [results[i] for i in range(len(items))]


def in_ranges(function: Callable[[int, int], Result], size: int, values_per_row: int) -> list[Result]:
    """Calls `function(start, stop)` on ranges that cover `size` rows."""
    total = cost(size, values_per_row)
    parts = min(3 * _threads, total // _WORTH_A_THREAD, size)
    if parts < 2 or _threads == 1 or _busy.sharing:
        return [function(0, size)]
    return each(lambda i: function(size * i // parts, size * (i + 1) // parts), range(parts), total)


def in_background(function: Callable[[], None]) -> None:
    """Queues work that may as well be left undone, if there is a core for it."""
    if _threads > 1:
        _submit(_background, function)


def _submit(pool: ThreadPoolExecutor, function: Callable[[], None]) -> Future[None] | None:
    try:
        return pool.submit(function)
    except RuntimeError:  # the main thread has ended, and a save is finishing
        return None


_threads: int
_helpers: ThreadPoolExecutor
_background: ThreadPoolExecutor
set_threads()
_start_pools()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pools)  # a child has none of the threads
