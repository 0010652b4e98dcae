"""Times a step on two local workers, with 26 tables and without, and counts the bytes that it sends.

python -m benchmarks.workers
"""

import json
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import peers, report
from benchmarks.fit.cases import zipf_ids

WORKERS, TABLES, DIM, STEPS, REPEATS = 2, 26, 16, 40, 5
BATCHES = (256, 4096)  # per worker


def work() -> None:
    import keras
    import tensorflow as tf

    import keras_kv_ckpt as kv
    from benchmarks.fit.cases import Case
    from benchmarks.fit.contender import build
    from keras_kv_ckpt.table.keys import owners_of

    class Stopwatch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.began, self.sent = time.perf_counter(), workers.bytes_sent

        def on_epoch_end(self, epoch, logs=None):
            logs["ms"] = 1000 * (time.perf_counter() - self.began) / STEPS
            logs["bytes"] = (workers.bytes_sent - self.sent) / STEPS

    strategy = kv.MultiWorkerStrategy()
    workers, results = strategy.workers, {}
    for batch in BATCHES:
        ids = zipf_ids((TABLES, STEPS, batch, 1), seed=workers.index)
        batches = tf.data.Dataset.from_tensor_slices((tuple(ids), np.ones((STEPS, batch, 1), "float32")))
        data = strategy.distribute_datasets_from_function(lambda _, batches=batches: batches.repeat())
        result = results[batch] = {}
        for contender in ("floor", "ours"):
            with strategy.scope():
                model = build(contender, Case("", TABLES, batch, 1, DIM, STEPS), "adam", ids)
            options = {"steps_per_epoch": STEPS, "callbacks": [Stopwatch()], "shuffle": False, "verbose": 0}
            history = model.fit(data, epochs=1 + REPEATS, **options).history
            result[contender] = history["ms"][1:]
        distinct = [np.unique(keys) for keys in ids.reshape(-1, batch)]
        remote = sum(int((owners_of(keys, WORKERS) != workers.index).sum()) for keys in distinct) / STEPS
        result["sent"], result["minimum"] = history["bytes"][-1], remote * (8 + 2 * 4 * DIM)
        result["rows"] = sum(len(layer.table) for layer in model.layers if isinstance(layer, kv.KvEmbedding))
    print(json.dumps(results))


def main() -> None:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(WORKERS)]
    cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]}
    for listener in listeners:
        listener.close()

    def start(index: int) -> dict:
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return peers.run("benchmarks.workers", "work", env={"TF_CONFIG": config})

    with ThreadPoolExecutor(WORKERS) as pool:
        results = list(pool.map(start, range(WORKERS)))
    lines = []
    for batch in map(str, BATCHES):
        shares = [result[batch] for result in results]
        floor, ours = (statistics.median(shares[0][name]) for name in ("floor", "ours"))
        sent, minimum = (statistics.mean(share[name] for share in shares) for name in ("sent", "minimum"))
        rows = np.array([share["rows"] for share in shares])
        times = report.figure(floor), report.figure(ours), f"**{ours / floor:.2f}**"
        traffic = f"{sent:,.0f}", f"{sent / minimum - 1:+.0%}"
        lines.append([batch, *times, *traffic, f"{abs(rows / rows.mean() - 1).max():.2%}"])
    header = ["batch per worker", "no table, ms", "26 tables, ms", "ratio", "bytes sent per step"]
    report.publish("workers", results, report.table([*header, "over the minimum", "rows off 1/N"], lines))


if __name__ == "__main__":
    work() if sys.argv[1:] == ["work"] else main()
