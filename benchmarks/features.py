"""Times each feature through the interface that users call, beside a peer or a limit.

    python -m benchmarks.features
    python -m benchmarks.features export pooling
    KV_BENCHMARK_S3_URL=s3://bucket/scratch python -m benchmarks.features s3

Unless a row says otherwise, a step is `fit` with Adam on 4096 x 26 known ids, Zipf(1.1), at dim 16.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import peers, report

FEATURES = {
    **dict.fromkeys(("scale", "growth", "methods"), "tables"),
    **dict.fromkeys(
        ("patterns", "dims", "strings", "pooling", "rules", "options", "bounds", "tape"), "steps"
    ),
    **dict.fromkeys(("background", "keras_files", "export", "s3"), "files"),
    "start_up": "start",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(FEATURES)}")
    parser.add_argument("--output", type=Path, default=report.RESULTS, help="the folder for the results")
    args = parser.parse_args()
    if unknown := set(args.names) - set(FEATURES):
        parser.error(f"there is no {min(unknown)!r}; choose from {', '.join(FEATURES)}")

    results = {}
    for name in args.names or FEATURES:
        if name == "s3" and "KV_BENCHMARK_S3_URL" not in os.environ:
            print("s3: skipped, because KV_BENCHMARK_S3_URL names no place to write to", file=sys.stderr)
            continue
        print(name, file=sys.stderr)
        results[name] = peers.run("benchmarks.each_feature", f"{FEATURES[name]}.{name}")
    rows = [
        (
            what,
            f"{report.figure(ours)} {unit}",
            beside,
            f"{report.figure(theirs)} {unit}",
            f"{ours / theirs:.2f}",
        )
        for group in results.values()
        for what, ours, beside, theirs, unit in group
    ]
    table = report.table(("what", "ours", "beside", "theirs", "ours / theirs"), rows)
    report.publish("features", results, table, args.output)


if __name__ == "__main__":
    main()
