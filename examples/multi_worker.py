"""Trains the ratings model on local workers, and then goes on with another number of them.

    python examples/multi_worker.py                 # 2 epochs on 2 workers, then 2 more on 3
    python examples/multi_worker.py --workers 3 1

Each worker holds its own share of the rows. On a real cluster, start `train` on each machine instead.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile

EPOCHS_PER_STAGE = 2
BATCH_SIZE = 480  # over all workers
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}  # oneDNN prints a notice at any level


def train(directory: str, epochs: int) -> None:
    import keras
    from movie_ratings import as_examples, build_model
    from ratings import load_ratings, split_by_time

    import keras_kv_ckpt as kv

    strategy = kv.MultiWorkerStrategy()
    keras.utils.set_random_seed(0)
    ratings, test = split_by_time(load_ratings())
    with strategy.scope():
        model = build_model(float(ratings.rating.mean()))

    workers = strategy.workers
    callbacks = [kv.KvCheckpoint(directory)]
    model.fit(
        *as_examples(ratings), BATCH_SIZE, epochs, verbose=2 if workers.is_chief else 0, callbacks=callbacks
    )
    rmse = model.evaluate(*as_examples(test), batch_size=6000, verbose=0, return_dict=True)["rmse"]
    users = len(model.get_layer("user_factors").table)
    print(f"Worker {workers.index} of {workers.count} holds {users:,} users. Test RMSE: {rmse:.4f}")


def launch(count: int, directory: str, epochs: int) -> None:
    """Does what a cluster's scheduler would: starts this script `count` times, each with its `TF_CONFIG`."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]}
    for listener in listeners:
        listener.close()
    command, processes = [sys.executable, __file__, "--train", directory, str(epochs)], []
    try:
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**QUIET, **os.environ, "TF_CONFIG": config}
            processes.append(subprocess.Popen(command, env=environment))
        if any(process.wait() for process in processes):
            sys.exit("A worker has failed.")
    finally:
        for process in processes:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 3], help="how many, in each stage")
    parser.add_argument(
        "--train", nargs=2, metavar=("DIRECTORY", "EPOCHS"), help="be the worker in TF_CONFIG"
    )
    arguments = parser.parse_args()
    if min(arguments.workers) < 1:
        parser.error("each stage needs at least one worker")
    if arguments.train:
        train(arguments.train[0], int(arguments.train[1]))
        return
    with tempfile.TemporaryDirectory() as directory:
        for stage, count in enumerate(arguments.workers, 1):
            print(f"\nWorkers: {count}, until epoch {stage * EPOCHS_PER_STAGE}", flush=True)
            launch(count, directory, stage * EPOCHS_PER_STAGE)


if __name__ == "__main__":
    main()
