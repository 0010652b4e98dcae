"""Sets up the peers, runs every benchmark, and draws the chart. Results go to `build/benchmarks/`."""

import argparse
import subprocess
import sys

from benchmarks import peers

BENCHMARKS = ("training", "chart", "features", "checkpoints", "formats", "publishing", "workers")

argparse.ArgumentParser(
    "python -m benchmarks",
    description=__doc__,
    epilog=f"Each also runs alone, as `python -m benchmarks.NAME`: {', '.join(BENCHMARKS)}.",
).parse_args()
peers.tfra_python()
failed = []
for name in BENCHMARKS:
    if name == "chart" and failed:  # it would draw an earlier run's results
        continue
    print(f"\n## {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=peers.ROOT).returncode:
        failed.append(name)
if failed:
    sys.exit(f"These benchmarks failed: {', '.join(failed)}")
