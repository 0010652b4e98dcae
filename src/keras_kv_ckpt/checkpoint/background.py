"""Saves under way in this process, so that any use of their directory, and the exit, can wait for them."""

import atexit
import os
import threading
from collections.abc import Callable

from keras_kv_ckpt.checkpoint.storage import Location, PathLike, locate
from keras_kv_ckpt.log import logger

_jobs: set["Job"] = set()  # under way, or failed without anyone having been told


class Job:
    """Runs a save in a thread of its own, and keeps its error for the thread that started it."""

    def __init__(self, directory: Location, save: Callable[[], None]) -> None:
        self.directory = directory.url
        self.done = threading.Event()
        self.error: BaseException | None = None
        _jobs.add(self)
        try:
            threading.Thread(target=self._run, args=(save,), name="kv-save", daemon=False).start()
        except RuntimeError:  # the interpreter is shutting down
            self._run(save)

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
            _jobs.discard(self)
        except BaseException as error:
            self.error = error
        finally:
            self.done.set()

    def finish(self) -> None:
        """Waits for the save, and raises its error if that has not been raised yet."""
        self.done.wait()
        _jobs.discard(self)
        error, self.error = self.error, None
        if error is not None:
            raise error


def wait_for_saves(directory: PathLike | Location | None = None) -> None:
    """Waits for this process's saves to `directory`, or for all. Their errors stay with their writers."""
    url = None if directory is None else locate(directory).url
    for job in _jobs.copy():
        if url in (None, job.directory):
            job.done.wait()


@atexit.register
def _report_at_exit() -> None:
    for job in _jobs.copy():
        try:
            job.finish()
        except Exception as error:
            logger.error("The last checkpoint was not saved to %s. %s", job.directory, error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_jobs.clear)
