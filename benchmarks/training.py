"""Times `fit`, `evaluate` and `predict` beside TFRA, stock `Embedding` and a model with no table.

    python -m benchmarks.training
    python -m benchmarks.training --cases one --optimizers adam --contenders ours

"New ids" is the first pass over the data, in which the tables grow, and "known ids" is any later one.
Some virtual machines are very slow to hand out fresh memory, and `--recycle` takes that out of the figures.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import peers, report
from benchmarks.fit.cases import CASES, CONTENDERS, OPTIMIZERS, TFRA_VARIANTS, zipf_ids

REPEATS = 3  # in each round, after one to warm up
TITLES = CONTENDERS | TFRA_VARIANTS
Timings = dict[str, dict[str, list[float]]]  # milliseconds per step in each repeat, by contender and task


def measure(name: str, contenders: list[str], optimizers: list[str], rounds: int, recycle: bool) -> Timings:
    case = CASES[name]
    batches = case.steps * (1 + REPEATS)
    ids = zipf_ids((case.tables, batches, case.batch, case.ids_per_example))
    labels = np.random.default_rng(1).random((batches, case.batch, 1), np.float32)
    timings: Timings = {contender: defaultdict(list) for contender in contenders}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "data.npz"), ids=ids, labels=labels)
        for contender in contenders * rounds:  # in turns, because a shared machine's speed drifts
            print(f"{case.title}: {TITLES[contender]}", file=sys.stderr)
            env = {"KV_BENCHMARK_RECYCLE": "1"} if recycle else {}
            if contender == "tfra-one-insert-thread":
                env["TFRA_NUM_WORKER_THREADS_FOR_LOOKUP_TABLE_INSERT"] = "1"
            measured = peers.run(
                "benchmarks.fit.contender",
                *(contender, name, data, *optimizers),
                tfra=contender.startswith("tfra"),
                env=env,
            )
            for task, times in measured.items():
                timings[contender][task] += times
    return timings


def typical(task: str, times: list[float]) -> float:
    """The median, but the mean on new ids: there the slow repeats are those in which an index grows."""
    return statistics.mean(times) if task.endswith("new") else statistics.median(times)


def speed_up(task: str, ours: list[float], theirs: list[float]) -> str:
    """The ratio, and in brackets the middle half of the ratios between any two repeats."""
    low, high = np.percentile(np.divide.outer(theirs, ours), [25, 75])
    return f"**{typical(task, theirs) / typical(task, ours):.2f}** ({low:.2f}-{high:.2f})"


def task_title(task: str) -> str:
    optimizer, _, ids = task.partition(" ")
    return f"`fit`, {OPTIMIZERS[optimizer]}, {ids} ids" if ids else f"`{task}`"


def case_table(name: str, timings: Timings) -> str:
    rivals = {"TFRA": ["tfra"], "`Embedding`": ["hashing", "lookup"]} if "ours" in timings else {}
    rivals = {title: ran for title, group in rivals.items() if (ran := [c for c in group if c in timings])}
    rows = []
    for task in next(iter(timings.values())):
        times = {contender: typical(task, timings[contender][task]) for contender in timings}
        fastest = [timings[min(group, key=times.__getitem__)][task] for group in rivals.values()]
        ratios = [speed_up(task, timings["ours"][task], theirs) for theirs in fastest]
        rows.append([task_title(task), *map(report.figure, times.values()), *ratios])
    header = [f"{CASES[name].title}; ms per step", *map(TITLES.__getitem__, timings)]
    return report.table([*header, *(f"times as fast as {title}" for title in rivals)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--contenders", nargs="+", choices=TITLES, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="1..20")
    parser.add_argument("--recycle", action="store_true", help="give new ids memory that was just in use")
    parser.add_argument("--output", type=Path, default=report.RESULTS, help="the folder for the results")
    args = parser.parse_args()
    results = {
        name: measure(name, args.contenders, args.optimizers, args.rounds, args.recycle)
        for name in args.cases
    }
    tables = "\n\n".join(case_table(name, timings) for name, timings in results.items())
    report.publish("training", results, tables, args.output)


if __name__ == "__main__":
    main()
