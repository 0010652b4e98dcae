"""Making all workers succeed or fail as one."""

import time
from collections.abc import Callable
from typing import TypeVar

from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.distribute.workers import WorkerError, Workers
from keras_kv_ckpt.errors import CheckpointError, DamagedCheckpointError

T = TypeVar("T")

_POLL_SECONDS = 0.01


def together(workers: Workers, action: Callable[[], T]) -> T:
    """Runs `action`, which must use no collective. If it raises on any worker, it raises on all.

    They also agree on whether the cause is damage, so that all fall back to an older checkpoint or none does.
    """
    if workers.count == 1:
        return action()
    try:
        result = action()
    except Exception as error:
        is_damage = isinstance(error, DamagedCheckpointError)
        failure = _worst(workers.gather([is_damage, f"{type(error).__name__}: {error}"]))
        if is_damage and failure is not None and not isinstance(failure, DamagedCheckpointError):
            raise failure from error
        raise
    if (failure := _worst(workers.gather(None))) is not None:
        raise failure
    return result


def _worst(reports: list[tuple[bool, str] | None]) -> CheckpointError | None:
    failures = [(report[0], worker, report[1]) for worker, report in enumerate(reports) if report]
    if not failures:
        return None
    is_damage, worker, message = min(failures)
    return (DamagedCheckpointError if is_damage else CheckpointError)(f"Worker {worker} reports {message}")


def finish_save(workers: Workers, writer: Writer) -> None:
    """Waits for the save under way, and raises its error on all workers."""
    try:
        # A dead worker shows in a collective within seconds, but among the files only after minutes.
        while workers.count > 1 and any(workers.gather(writer.busy)):
            time.sleep(_POLL_SECONDS)
    except WorkerError:
        writer.abandon()
        raise
    together(workers, writer.wait)
