"""Times `kv-ckpt publish` beside `redis-benchmark`, then increments, lookups and `kv-ckpt inspect`.

python -m benchmarks.publishing [--keys 10000000] [--dim 16]
"""

import argparse
import csv
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import redis

import keras_kv_ckpt as kv
from benchmarks import report
from keras_kv_ckpt.checkpoint.writer import Writer
from keras_kv_ckpt.publishing.server import IN_FLIGHT
from keras_kv_ckpt.publishing.wire import block_rows
from keras_kv_ckpt.table import rules

BATCH = 4096


@contextmanager
def new_server(folder: Path) -> Iterator[int]:
    """Each contender gets an empty server, with no memory that it has touched before."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any("ready to accept" in line.lower() for line in server.stdout):
                sys.exit("redis-server did not start.")
            yield port
        finally:
            server.kill()


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def kv_ckpt(*arguments: object) -> float:
    """The time of the whole command, from the start of its process."""
    command = [sys.executable, "-m", "keras_kv_ckpt.cli", *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def redis_benchmark(folder: Path, test: str, keys: int, dim: int, pipeline: int) -> float:
    """Rows a second, on one connection. Its keys are random, from a range in which few repeat."""
    with new_server(folder) as port:
        options = {
            "-p": port,
            "-t": test,
            "-n": keys,
            "-r": 2**31 - 1,
            "-d": 4 * dim,
            "-P": pipeline,
            "-c": 1,
        }
        command = ["redis-benchmark", "--csv", "-h", "127.0.0.1"]
        command += [str(word) for option in options.items() for word in option]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(next(csv.DictReader(output.splitlines()))["rps"])


def write_checkpoints(directory: Path, keys: np.ndarray, dim: int) -> np.ndarray:
    """Saves all `keys` with Adam's slots as step 1, and a hundredth changed as step 2. Returns some rows."""
    random, table, writer = np.random.default_rng(1), kv.KvTable(dim), Writer(directory)
    for step, trained in enumerate((keys, keys[::100]), start=1):
        for batch in np.array_split(trained, 100):
            table.update(batch, random.standard_normal((len(batch), dim), np.float32), rules.adam(0.1))
        writer.save({"t": table}, [writer.propose({"t": table}, True)], step=step)
    return table.lookup(keys[:BATCH])


def measure(folder: Path, count: int, dim: int) -> dict[str, float]:
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, count)
    directory, results = folder / "ckpt", {}
    expected = write_checkpoints(directory, keys, dim)
    results["inspect, s"] = statistics.median(kv_ckpt("inspect", directory) for _ in range(5))
    with new_server(folder) as port, kv.RedisClient(url := f"redis://127.0.0.1:{port}") as client:
        results["publish, rows/s"] = count / kv_ckpt("publish", directory, url, "--step", 1)
        results["memory in Redis, bytes/row"] = redis.from_url(url).info("memory")["used_memory"] / count
        results["publish of 1% changed, s"] = kv_ckpt("publish", directory, url)
        np.testing.assert_array_equal(client.lookup("t", keys[:BATCH]), expected)
        kv_ckpt("compact", directory, folder / "elsewhere", "--step", 1)
        results["the same, found by reading Redis, s"] = kv_ckpt("publish", folder / "elsewhere", url)
        batches = np.random.default_rng(2).choice(keys, (50, BATCH))
        times = [seconds(partial(client.lookup, "t", batch)) for batch in batches]
        results[f"lookup of {BATCH:,} ids, ms"] = 1000 * statistics.median(times)
    pipeline = IN_FLIGHT * block_rows(dim)  # as many rows as `publish` has in flight
    for test in ("set", "hset"):
        label = f"redis-benchmark -t {test} -P {pipeline}, rows/s"
        results[label] = redis_benchmark(folder, test, count, dim, pipeline)
    fastest = max(rate for label, rate in results.items() if label.startswith("redis-benchmark"))
    return results | {"publish / fastest redis-benchmark": results["publish, rows/s"] / fastest}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--dim", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder), options.keys, options.dim)
    header = f"{options.keys:,} keys, dim {options.dim}", "result"
    rows = ((label, report.figure(value)) for label, value in results.items())
    report.publish("publishing", results, report.table(header, rows))


if __name__ == "__main__":
    main()
