"""Runs the notebooks in `examples/`, and checks that their outputs are fit to publish.

    python .ci/notebooks.py [--write] [notebook ...]

`--write` stores the new outputs in the notebooks.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from environments import ROOT
from nbclient import NotebookClient

_LOCAL_PATH = re.compile(
    "|".join(re.escape(f"{folder}/") for folder in (ROOT, Path.home(), tempfile.gettempdir()))
)


def faults(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    if any(cell.execution_count is None for cell in cells):
        yield "has a cell that was not run"
    if not any("image/png" in output.get("data", {}) for output in outputs):
        yield "has no plot"
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        if output.get("name") == "stderr":
            yield f"writes to stderr: {text}"
        elif _LOCAL_PATH.search(text):
            yield f"shows a local path: {text}"


def check(path, write):
    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    found = [] if write else [f"{path.name}, as stored, {fault}" for fault in faults(notebook)]
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent)
    print(f"{path.name} ran in {time.monotonic() - start:.0f} s", flush=True)
    if write:
        nbformat.write(notebook, path)
    return found + [f"{path.name} {fault}" for fault in faults(notebook)]


if __name__ == "__main__":
    paths = [Path(word).resolve() for word in sys.argv[1:] if word != "--write"]
    paths = paths or sorted(ROOT.glob("examples/*.ipynb")) or sys.exit("There are no notebooks.")
    sys.exit("\n".join(fault for path in paths for fault in check(path, "--write" in sys.argv)) or 0)
