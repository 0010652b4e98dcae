"""How the workers of one save tell each other how it went: by small files, with no collective."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from keras_kv_ckpt.checkpoint.manifest import DENSE, MANIFEST, OUR_FILE, SavedSection, SavedTable
from keras_kv_ckpt.checkpoint.parallel import ordered_map
from keras_kv_ckpt.checkpoint.retention import remove_checkpoint, remove_files
from keras_kv_ckpt.checkpoint.storage import Location
from keras_kv_ckpt.errors import CheckpointError

Tables = dict[str, SavedTable]


class _PeerFailedError(CheckpointError):
    pass


class Marks:
    """One worker's part in the attempt at `folder`."""

    def __init__(self, folder: Location, worker: int, num_workers: int, timeout: float) -> None:
        self.folder, self.worker, self.num_workers, self.timeout = folder, worker, num_workers, timeout
        self.given_up = threading.Event()
        self._offered = False
        self._others = {other: f"worker-{other}.done.json" for other in range(1, num_workers)}

    def gather(self, own: Tables) -> Tables:
        """On the chief: waits until all workers have written their shards, and merges their lists."""

        def read(mark: str) -> Tables:
            try:
                return msgspec.json.decode((self.folder / mark).read(), type=Tables)
            except (ValueError, msgspec.DecodeError) as error:
                raise CheckpointError(f"{self.folder / mark} is damaged: {error}") from error

        if self._others:
            self._wait(self._unfinished)
        parts = [own, *ordered_map(read, list(self._others.values()), self.folder.threads)]
        shapes = [[(name, table.dim, table.slots) for name, table in part.items()] for part in parts]
        for worker, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise CheckpointError(
                    f"Cannot commit {self.folder}: worker 0 has the tables {shapes[0]}, but worker {worker} "
                    f"has {shape}. Every worker must build the same model."
                )
        return {name: _merge(name, [part[name] for part in parts]) for name in own}

    def offer(self, own: Tables) -> None:
        """On any other worker: marks its shards as written, and waits until the chief has committed."""
        self._offered = True
        (self.folder / self._others[self.worker]).publish(msgspec.json.encode(own))
        self._wait(lambda names: [] if MANIFEST in names else self._unfinished(names) or [0])

    def clear(self) -> None:
        """On the chief, after the commit."""
        with suppress(CheckpointError):  # they do no harm, and go when the checkpoint does
            remove_files(self.folder, list(self._others.values()))

    def fail(self, error: BaseException) -> None:
        """Frees this worker's space, and tells the others, so that they need not wait."""
        with suppress(CheckpointError):
            if self.num_workers == 1:
                return remove_checkpoint(self.folder)
            names = list(filter(OUR_FILE.fullmatch, self.folder.names()))
            if not self._offered and MANIFEST not in names:  # or else the files may be part of a checkpoint
                mine = (f".worker-{self.worker}.bin", *([DENSE] if self.worker == 0 else []))
                remove_files(self.folder, [name for name in names if name.endswith(mine)])
        if self.num_workers > 1 and not isinstance(error, _PeerFailedError):
            with suppress(CheckpointError):
                (self.folder / f"worker-{self.worker}.failed.json").publish(msgspec.json.encode(str(error)))

    def _unfinished(self, names: set[str]) -> list[int]:
        return [other for other, mark in self._others.items() if mark not in names]

    def _wait(self, missing_from: Callable[[set[str]], list[int]]) -> None:
        start = time.monotonic()
        while missing := missing_from(names := set(self.folder.names())):
            for worker in range(self.num_workers):
                if (mark := f"worker-{worker}.failed.json") in names:
                    cause = msgspec.json.decode((self.folder / mark).read())
                    raise _PeerFailedError(f"Worker {worker} could not save {self.folder}. {cause}")
            waited = time.monotonic() - start
            if waited > self.timeout or self.given_up.wait(min(0.002 + waited / 10, 2.0)):
                raise CheckpointError(
                    f"{self.folder} was not committed: after {waited:.0f} s there is no word from worker "
                    f"{', '.join(map(str, missing))}. All workers must be running, and share this directory."
                )


def _merge(name: str, parts: Sequence[SavedTable]) -> SavedTable:
    sections = {}
    for section in parts[0].sections:
        saved = [part.sections[section] for part in parts]
        whole = any(each.whole for each in saved)
        total, shards = sum(each.total for each in saved), [shard for each in saved for shard in each.shards]
        if whole and total != sum(shard.rows for shard in shards):
            raise CheckpointError(
                f"Table {name!r} was cleared or loaded on some workers only, so it cannot be saved as an "
                "increment. Save again: that checkpoint will be a full one."
            )
        removed = [] if whole else [shard for each in saved for shard in each.removed]
        if total or removed:
            sections[section] = SavedSection(total, whole, tuple(shards), tuple(removed))
    return msgspec.structs.replace(parts[0], clock=max(part.clock for part in parts), sections=sections)
