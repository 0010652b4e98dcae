"""Times the reading, verifying and converting of other systems' files: `python -m benchmarks.formats`.

The table has Adam's two slots. Every job runs in a process of its own, with its input in the page cache.
A plain copy, which like `convert` syncs what it writes, is the yardstick. Memory needs Linux.
Times are the best of `--repeats`, or of fewer for what takes many seconds. Models are loaded once each.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.saving import measure

DIM, WORKERS = 16, 8
TFRA_VARIABLES = ["t-parameter", *(f"t-parameter_DynamicEmbedding_t-shadow_{slot}" for slot in "mv")]
EASYREC_VARIABLES = ["t", "t__DummyVarHandle__Adam", "t__DummyVarHandle__Adam_1"]
ORDERS = ("same", "another")
TARGETS = ("keras-kv-ckpt", "tfra", "easyrec", "deeprec", "parquet")
SECTIONS = ("model", "worker", "convert")

Result = dict[str, float]


def write_input(folder: Path, system: str, size: int, order: str) -> None:
    """Writes the files as `system` does, with the slots' keys in the table's order or in another."""
    random = np.random.default_rng(0)
    keys = random.integers(0, 2**63, size)
    values = random.random((size, DIM), np.float32)
    folder.mkdir()
    for variable in TFRA_VARIABLES if system == "tfra" else EASYREC_VARIABLES:
        if system == "tfra":
            keys.tofile(folder / f"{variable}_mht_1of1_rank0_size1-keys")
            values.tofile(folder / f"{variable}_mht_1of1_rank0_size1-values")
        for rank in range(WORKERS if system == "easyrec" else 0):
            own = keys % WORKERS == rank
            keys[own].tofile(folder / f"embed-{variable}__DummyVarHandle:0-part-{rank}.key")
            values[own].tofile(folder / f"embed-{variable}__DummyVarHandle:0-part-{rank}.val")
        keys = keys if order == "same" else random.permutation(keys)
    os.sync()


# Each job does its imports and set-up, and returns what is to be timed.


def copy(source: str, destination: str) -> Callable[[], object]:
    def run() -> None:
        for file in Path(shutil.copytree(source, destination)).iterdir():
            with file.open("rb+") as written:
                os.fsync(written.fileno())

    return run


def verify(source: str) -> Callable[[], object]:
    from keras_kv_ckpt import open_checkpoint

    return lambda: open_checkpoint(source, dim=DIM).verify()


def convert(source: str, destination: str, target: str) -> Callable[[], object]:
    from keras_kv_ckpt import open_checkpoint, write_checkpoint

    return lambda: write_checkpoint(open_checkpoint(source, dim=DIM), destination, target)


def read_share(source: str) -> Callable[[], object]:
    from keras_kv_ckpt import open_checkpoint

    return lambda: list(open_checkpoint(source).read("t", worker=3, num_workers=WORKERS))


def warm_start(source: str, size: str) -> Callable[[], object]:
    import keras

    import keras_kv_ckpt as kv

    def model() -> Any:
        built = keras.Sequential([keras.Input((), dtype="int64"), kv.KvEmbedding(DIM, name="t")])
        built.compile("adam", "mse")
        return built

    with tempfile.TemporaryDirectory() as folder:  # loads the compiled kernels
        write_input(Path(folder, "small"), "tfra", 100, "same")
        kv.warm_start(model(), Path(folder, "small"), dim=DIM)
    target = model()

    def run() -> None:
        kv.warm_start(target, source, dim=DIM)
        assert len(target.layers[0].table) == int(size)

    return run


def tfra_restore(source: str, size: str) -> Callable[[], object]:
    from tensorflow_recommenders_addons import dynamic_embedding

    # With its capacity set in advance, TFRA never has to grow.
    variables = [
        dynamic_embedding.Variable(name=name, dim=DIM, init_size=int(size)) for name in TFRA_VARIABLES
    ]

    def run() -> None:
        for variable in variables:
            variable.load_from_file_system(source)
            assert int(variable.size()) == int(size)

    return run


JOBS: dict[str, Callable[..., Callable[[], object]]] = {
    job.__name__: job for job in (copy, verify, convert, read_share, warm_start, tfra_restore)
}


def run_job(name: str, *arguments: str) -> Result:
    seconds = measure.measure(JOBS[name](*arguments))["seconds"]
    return {"seconds": seconds, "peak_mb": measure.process_counter("status", "VmHWM") * 1024 / 1e6}


class Runner:
    def __init__(self, scratch: Path, options: argparse.Namespace) -> None:
        self.source, self.output, self.options = scratch / "source", scratch / "output", options

    def prepare(self, system: str, order: str) -> None:
        shutil.rmtree(self.source, ignore_errors=True)
        write_input(self.source, system, self.options.keys, order)

    def once(self, job: str, *arguments: object) -> Result:
        measure.cache(self.source)
        result = peers.run(
            "benchmarks.formats", "--job", job, self.source, *arguments, tfra=job == "tfra_restore"
        )
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        return result

    def best(self, job: str, *arguments: object) -> Result:
        """The shortest and the longest time, and the highest peak of the whole process."""
        results = measure.repeated(self.options.repeats, lambda: self.once(job, *arguments))
        times = [result["seconds"] for result in results]
        peak = max(result["peak_mb"] for result in results)
        return {"seconds": min(times), "slowest": max(times), "peak_mb": peak}


def main() -> None:
    from benchmarks.report import figure, publish, table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS, help="of the slots' keys")
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=TARGETS)
    options = parser.parse_args()
    results: dict[str, Result] = {}
    lines = []

    def add(job: str, result: Result, remark: str = "") -> None:
        results[f"{job}, {order} order"] = result
        slowest = figure(result["slowest"]) if "slowest" in result else ""
        lines.append([job, order, figure(result["seconds"]), slowest, figure(result["peak_mb"]), remark])

    def speed(result: Result, yardstick: Result, name: str) -> str:
        return f"{yardstick['seconds'] / result['seconds']:.2f}x the speed of {name}"

    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(Path(scratch), options)
        for order in options.orders:
            if {"model", "convert"} & set(options.sections):
                runner.prepare("tfra", order)
            if "model" in options.sections:
                theirs, ours = (runner.once(job, options.keys) for job in ("tfra_restore", "warm_start"))
                add("TFRA restores its files", theirs)
                add("`warm_start` from them", ours, speed(ours, theirs, "TFRA"))
            if "convert" in options.sections:
                add("plain copy", plain := runner.best("copy", runner.output))
                add("`verify`", result := runner.best("verify"), speed(result, plain, "the copy"))
                for target in options.targets:
                    result = runner.best("convert", runner.output, target)
                    add(f"`convert` to {target}", result, speed(result, plain, "the copy"))
            if "worker" in options.sections:
                runner.prepare("easyrec", order)
                result, share = runner.once("read_share"), options.keys * (8 + 12 * DIM) / WORKERS / 1e6
                add(
                    f"one worker of {WORKERS}, EasyRec parts",
                    result,
                    f"its share + {result['peak_mb'] - share:.0f} MB",
                )
    header = [f"{options.keys:,} keys, dim {DIM}, Adam", "slots' order", "seconds", "at worst", "peak MB", ""]
    publish("formats", results, table(header, lines))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(run_job(*sys.argv[2:])))
    else:
        main()
