"""Predicts film ratings from raw user and film ids, and survives being killed.

    python examples/movie_ratings.py --fresh --kill-at 700    # dies in the fifth epoch
    python examples/movie_ratings.py                          # goes on from the last checkpoint

Both together end with the same model, bit for bit, as one unbroken run.
"""

import argparse
import os
import shutil
import signal
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or it prints a notice at any log level

import keras
import numpy as np
from ratings import Ratings, load_ratings, split_by_time

import keras_kv_ckpt as kv

FACTORS = 16
BATCH_SIZE = 512


def build_model(mean_rating: float) -> keras.Model:
    """The mean rating, plus a bias for the user and one for the film, plus the product of their factors."""
    ids = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "movie")}
    biases, factors = [], []
    for name, column in ids.items():
        biases.append(kv.KvEmbedding(1, embeddings_initializer="zeros", name=f"{name}_bias")(column))
        penalty = keras.regularizers.L2(0.01)
        factors.append(
            kv.KvEmbedding(FACTORS, embeddings_regularizer=penalty, name=f"{name}_factors")(column)
        )
    offset = keras.layers.Add()([*biases, keras.layers.Dot(axes=1)(factors)])
    model = keras.Model(ids, offset + mean_rating)
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=[keras.metrics.RootMeanSquaredError("rmse")])
    return model


def as_examples(ratings: Ratings) -> tuple[dict[str, np.ndarray], np.ndarray]:
    return {"user": ratings.user, "movie": ratings.movie}, ratings.rating


class KillAt(keras.callbacks.Callback):
    """Ends the process as a power cut would, with no chance to save."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        if int(self.model.optimizer.iterations) == self.step:
            print(
                f"\nKilled at step {self.step}. Run the example again without --fresh to resume.", flush=True
            )
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--directory", default="checkpoints/movie_ratings", help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=10, help="in all, over restarts; default: %(default)s")
    parser.add_argument(
        "--kill-at", type=int, metavar="STEP", help="kill the process; an epoch has 157 steps"
    )
    parser.add_argument("--fresh", action="store_true", help="first delete the directory's checkpoints")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    directory = Path(arguments.directory).expanduser()
    if arguments.fresh:
        for checkpoint in kv.list_checkpoints(directory):
            shutil.rmtree(checkpoint.path)

    keras.utils.set_random_seed(0)
    train, test = split_by_time(load_ratings())
    model = build_model(float(train.rating.mean()))
    # With a `run` label, running the finished script again restores the model and trains nothing.
    callbacks = [kv.KvCheckpoint(directory, run="example", save_freq=100)]
    if arguments.kill_at is not None:
        callbacks.append(KillAt(arguments.kill_at))
    model.fit(*as_examples(train), BATCH_SIZE, arguments.epochs, verbose=2, callbacks=callbacks)

    scores = model.evaluate(*as_examples(test), batch_size=4096, verbose=0, return_dict=True)
    baseline = np.sqrt(np.mean((test.rating - train.rating.mean()) ** 2))
    print(f"\nTest RMSE: {scores['rmse']:.4f} (always guessing the mean: {baseline:.4f})")
    for layer in model.layers:
        if isinstance(layer, kv.KvEmbedding):
            print(f"{layer.name:>14}: {len(layer.table):6,} rows, {layer.table.nbytes / 1e6:.1f} MB")
    print(f"Checkpoints are in {directory}.")


if __name__ == "__main__":
    main()
