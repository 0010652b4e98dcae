"""Draws the README's chart from the results of `benchmarks.training`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import peers, report
from benchmarks.fit.cases import CASES, CONTENDERS
from benchmarks.training import typical

COLOURS = {
    "ours": "#d00000",
    "tfra": "#4a6fa5",
    "hashing": "#8d99ae",
    "lookup": "#b4bcc9",
    "floor": "#dfe2e8",
}


def draw(results: dict, machine: str) -> Figure:
    figure = Figure((10, 2.1 * -(-len(results) // 2) + 0.8), layout="constrained")
    figure.suptitle("Milliseconds per step of model.fit with Adam (shorter is faster)", weight="bold")
    figure.supxlabel(f"Bars: known ids. Marks: new ids. {machine}", size=8, color="dimgrey")
    for position, (name, timings) in enumerate(results.items()):
        axes = figure.add_subplot(-(-len(results) // 2), 2, position + 1)
        shown = [contender for contender in reversed(COLOURS) if contender in timings]
        known, new = ([typical(task, timings[c][task]) for c in shown] for task in ("adam known", "adam new"))
        labels = [CONTENDERS[contender] for contender in shown]
        axes.barh(labels, known, color=[COLOURS[contender] for contender in shown])
        axes.scatter(new, labels, marker="|", color="black", s=90, linewidths=1)
        for label, *times in zip(labels, known, new, strict=True):
            text = f"{report.figure(times[0])}  (new: {report.figure(times[1])})"
            axes.annotate(text, (max(times), label), (5, 0), textcoords="offset points", va="center", size=8)
        axes.set(xlim=(0, 1.5 * max(known + new)), xticks=[])
        axes.set_title(CASES[name].title, loc="left", size=10)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=report.RESULTS / "training.json")
    parser.add_argument("--output", type=Path, default=peers.ROOT / "docs" / "speed.png")
    args = parser.parse_args()
    saved = json.loads(args.results.read_text())
    draw(saved["results"], saved["machine"]).savefig(args.output, dpi=130)
    print(f"Drew {args.output}")


if __name__ == "__main__":
    main()
