"""Prints results as Markdown, and keeps them as JSON."""

import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import ROOT

RESULTS = ROOT / "build" / "benchmarks"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def figure(value: float) -> str:
    """Three significant digits, never with an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}" if value >= 0.001 else f"{value:.4f}"


def machine() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("tensorflow", "keras", "numba"))
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} {platform.machine()}; {versions}"


def publish(name: str, results: Any, markdown: str, folder: Path = RESULTS) -> None:
    """Prints `markdown`, and writes it and `results` to `name.md` and `name.json`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    (folder / f"{name}.md").write_text(f"{markdown}\n\n{machine()}\n")
    print(f"\n{markdown}\n\n{machine()}")
