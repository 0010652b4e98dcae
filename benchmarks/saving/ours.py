"""Times `kv.save`, `kv.restore` and `KvCheckpoint`, and prints JSON."""

import json
import shutil
import sys
import time
from pathlib import Path

import keras
import numpy as np

import keras_kv_ckpt as kv
from benchmarks.saving import measure
from benchmarks.saving.measure import BATCH, DIM
from keras_kv_ckpt.checkpoint.increments import MAX_CHANGED_SHARE, MAX_INCREMENTS
from keras_kv_ckpt.table import rules

FIT_BATCH, FIT_STEPS, FIT_SAVES = 4096, 1500, 3


class Subject:
    """A model with one table of `size` keys, each of which Adam has updated."""

    def __init__(self, size: int) -> None:
        layer = kv.KvEmbedding(DIM, name="t")
        self.model = keras.Sequential([keras.Input((), dtype="int64"), layer, keras.layers.Dense(1)])
        self.model.compile("adam", "mse")
        self.model.train_on_batch(measure.keys_at(np.arange(8)), np.ones(8))
        self.size, self.table = size, layer.table
        self.random, self.gradients = np.random.default_rng(0), measure.random_rows()
        for keys in measure.key_batches(size):
            self.update(keys)
        time.sleep(0.5)  # the table is still touching pages for its next rows, which is no part of a save

    def update(self, keys: np.ndarray) -> None:
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            self.table.update(batch, self.gradients[: len(batch)], rules.adam(0.001))

    def change(self, share: float) -> None:
        self.update(measure.keys_at(self.random.choice(self.size, int(share * self.size), replace=False)))

    def clear(self) -> None:
        with self.table.loading():
            pass

    def restore(self, folder: Path) -> None:
        kv.restore(self.model, folder)
        assert (len(self.table), len(self.table.slots)) == (self.size, measure.SLOTS)


def full(subject: Subject, folder: Path, repeats: int) -> dict:
    table_bytes = subject.table.nbytes
    trips = measure.round_trips(
        folder,
        repeats,
        lambda: kv.save(subject.model, folder),
        subject.clear,
        lambda: subject.restore(folder),
    )
    return {**trips, "table bytes": table_bytes}


def increments(subject: Subject, folder: Path, repeats: int) -> dict:
    """A chain that is as long and as large as one can be, whose first links have 1% of the rows each."""
    kv.save(subject.model, folder)
    rest = (MAX_CHANGED_SHARE - 0.001 - 0.01 * repeats) / (MAX_INCREMENTS - repeats)
    saves, restores = [], []
    for share in [0.01] * repeats + [rest] * (MAX_INCREMENTS - repeats):
        subject.change(share)
        saves.append(measure.measure(lambda: kv.save(subject.model, folder, incremental=True))["seconds"])
    chain = kv.list_checkpoints(folder)
    assert len(chain[-1].chain) == MAX_INCREMENTS
    for _ in range(repeats):
        measure.cache(folder)
        subject.clear()
        restores.append(measure.measure(lambda: subject.restore(folder))["seconds"])
    first = sum(path.stat().st_size for path in measure.files_in(Path(chain[1].path)))
    return {"increment": saves[:repeats], "increment bytes": first, "chain restore": restores}


def shares(subject: Subject, folder: Path) -> dict:
    """The largest part of a checkpoint's bytes that any one of 8 workers reads."""
    source, parts = kv.save(subject.model, folder / "source"), {}
    for shards in (1, 3, 16):
        checkpoint, read = kv.write_checkpoint(source, folder / "resharded", shards=shards), []
        for worker in range(8):
            before = measure.process_counter("io", "rchar")
            assert sum(map(len, checkpoint.read("t", worker, 8)))
            read.append(measure.process_counter("io", "rchar") - before)
        parts[shards] = max(read) / checkpoint.nbytes
        shutil.rmtree(folder / "resharded")
    return {"share": parts}


class StepTimer(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch, logs=None):
        self.ends.append(time.perf_counter())


def pauses(subject: Subject, folder: Path) -> dict:
    """The time from one step's end to the next, around full saves in the background of `fit`."""
    steps = FIT_STEPS * (FIT_SAVES + 2)
    ids = measure.keys_at(subject.random.integers(0, subject.size, (FIT_STEPS // 10, FIT_BATCH)))
    batches = ((ids[step % len(ids)], np.ones(FIT_BATCH, np.float32)) for step in range(steps))
    timer, saver = StepTimer(), kv.KvCheckpoint(folder, save_freq=FIT_STEPS, incremental=False, max_to_keep=1)
    subject.model.fit(batches, steps_per_epoch=steps, callbacks=[saver, timer], shuffle=False, verbose=0)
    gaps = np.diff(timer.ends)
    # Saves follow the model's step count, which did not start at 0. Each period starts just before one.
    first = FIT_STEPS - (kv.open_checkpoint(folder).step - steps) % FIT_STEPS
    starts = range(first + FIT_STEPS - 4, steps - FIT_STEPS, FIT_STEPS)
    periods = [gaps[start : start + FIT_STEPS] for start in starts]
    quiet = np.concatenate([period[-FIT_STEPS // 4 :] for period in periods])
    usual = np.median(quiet)
    return {
        "step": usual,
        "pause": [period[:5].max() - usual for period in periods],  # that step, and the two after it
        "slowest step": max(period.max() for period in periods),
        "lost": [period.sum() - len(period) * quiet.mean() for period in periods],
    }


def main(size: str, folder: str, repeats: str, *parts: str) -> None:
    place = Path(folder, "ours")
    full(Subject(1000), place, repeats=1)  # loads the compiled kernels
    subject, results = Subject(int(size)), {}
    for part in parts:
        shutil.rmtree(place)
        results |= {
            "full": lambda: full(subject, place, int(repeats)),
            "increments": lambda: increments(subject, place, int(repeats)),
            "shares": lambda: shares(subject, place),
            "pauses": lambda: pauses(subject, place),
        }[part]()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
