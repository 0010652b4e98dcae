"""Times saving and restoring a table of dim 16 with Adam's slots, beside TFRA's savers and a plain file.

    python -m benchmarks.checkpoints
    python -m benchmarks.checkpoints --keys 60000000 --alone    # as large as fits in 23 GiB

Times are the best of `--repeats`, or of fewer for what takes many seconds. Files go under TMPDIR, which
should be on the disk that you care about.
"""

import argparse
import statistics
import tempfile

from benchmarks import peers, report
from benchmarks.report import figure

NAMES = {
    "ours": "keras-kv-ckpt",
    "plain": "a plain file",
    "tfra-files": "TFRA, `save_to_file_system`",
    "tfra-checkpoint": "TFRA, `tf.train.Checkpoint`",
}


def run(contender: str, keys: int, repeats: int, alone: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        if contender == "ours":
            parts = ["full"] if alone else ["full", "increments", "shares", "pauses"]
            return peers.run("benchmarks.saving.ours", keys, folder, repeats, *parts)
        return peers.run(
            "benchmarks.saving.others", contender, keys, folder, repeats, tfra=contender != "plain"
        )


def contenders_table(results: dict, keys: int) -> str:
    header = [
        f"{keys:,} keys",
        *("save and sync, s", "restore from the page cache, s", "restore from the disk, s"),
        *("extra MB to save", "extra MB to restore", "MB on disk"),
    ]
    rows = [
        [
            NAMES[name],
            *map(figure, (min(result["save"]), min(result["restore"]), result["cold restore"])),
            *(f"{result[size] / 1e6:,.0f}" for size in ("save memory", "restore memory", "bytes")),
        ]
        for name, result in results.items()
    ]
    return report.table(header, rows)


def summary_table(results: dict) -> str:
    ours, tfra = results["ours"], [results["tfra-files"], results["tfra-checkpoint"]]
    save, restore = min(ours["save"]), min(ours["restore"])
    tfra_save, tfra_restore = (min(min(each[action]) for each in tfra) for action in ("save", "restore"))
    pause, increment, chain = max(ours["pause"]), min(ours["increment"]), min(ours["chain restore"])
    memory = [f"{ours[name] / ours['table bytes']:.1%}" for name in ("save memory", "restore memory")]
    rows = [
        ("full save", f"{tfra_save / save:.1f}x as fast as the faster TFRA saver"),
        ("restore", f"{tfra_restore / restore:.1f}x as fast as the faster TFRA loader"),
        (
            "pause of `fit` when a background save starts",
            f"{figure(1000 * pause)} ms, 1/{tfra_save / pause:.0f} of TFRA's save",
        ),
        (
            "slowest step while it is written",
            f"{figure(1000 * ours['slowest step'])} ms; usually {figure(1000 * ours['step'])}",
        ),
        ("all the time that `fit` loses to it", f"{figure(statistics.median(ours['lost']))} s"),
        ("extra memory to save, and to restore", f"{' and '.join(memory)} of the table"),
        (
            "increment after 1% of the rows changed",
            f"{ours['increment bytes'] / ours['bytes']:.2%} of the bytes, {increment / save:.1%} of the time",
        ),
        ("restore from the longest chain", f"{figure(chain)} s, {chain / restore:.1f}x a full checkpoint's"),
        *(
            (f"one worker of 8, from {shards} shard(s)", f"reads at most {part:.1%} of the bytes")
            for shards, part in ours["share"].items()
        ),
    ]
    return report.table([NAMES["ours"], ""], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 11), metavar="1..10")
    parser.add_argument("--alone", action="store_true", help="only our full save and restore")
    options = parser.parse_args()
    contenders = ["ours"] if options.alone else NAMES
    results = {name: run(name, options.keys, options.repeats, options.alone) for name in contenders}
    tables = [contenders_table(results, options.keys), *([] if options.alone else [summary_table(results)])]
    report.publish("checkpoints-alone" if options.alone else "checkpoints", results, "\n\n".join(tables))


if __name__ == "__main__":
    main()
