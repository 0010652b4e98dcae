"""A training job for tests to kill. As a script: `job.py DIRECTORY SIGNAL STEPS DELAY`."""

import os
import sys
import threading

import keras
import numpy as np

import keras_kv_ckpt as kv
from tests.checkpointing.models import Steps, Subclassed, crash

EPOCHS, STEPS = 4, 50


def train(directory, *callbacks, seed=0):
    random = np.random.default_rng(0)
    ids = random.zipf(1.1, 16 * STEPS) << 20
    keras.utils.set_random_seed(seed)
    model = Subclassed()
    model.ids.table.upsert(-np.arange(1, 20_000), np.ones((19_999, 4)))  # so that saves are increments
    model.compile("adam", "mse", metrics=["mae"])
    saver = kv.KvCheckpoint(directory, save_freq=7)
    model.fit(ids, random.normal(size=len(ids)), 16, EPOCHS, verbose=0, callbacks=[saver, *callbacks])
    return model


if __name__ == "__main__":
    directory, number, steps, delay = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
    timer = threading.Timer(delay, os.kill, (os.getpid(), number))

    def send(model):
        timer.start()
        if not delay:
            timer.join()

    train(directory, Steps(steps, send if number else crash))
