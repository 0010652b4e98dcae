"""Runs the notebooks in `examples/`, and checks that their outputs are fit to publish.

    python .ci/notebooks.py [--write] [notebook ...]

`--write` stores the new outputs in the notebooks, with paths relative to their scratch folder.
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
_SCRATCH_FOLDER = re.compile(re.escape(tempfile.gettempdir()) + r"/notebook-\w+/")


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def faults(notebook):
    outputs = outputs_of(notebook)
    if any(cell.execution_count is None for cell in notebook.cells if cell.cell_type == "code"):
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
    for output in outputs_of(notebook):
        if output.output_type == "stream":
            output.text = _SCRATCH_FOLDER.sub("", output.text)
    if write:
        nbformat.write(notebook, path)
    return found + [f"{path.name} {fault}" for fault in faults(notebook)]


if __name__ == "__main__":
    paths = [Path(word).resolve() for word in sys.argv[1:] if word != "--write"]
    paths = paths or sorted(ROOT.glob("examples/*.ipynb")) or sys.exit("There are no notebooks.")
    sys.exit("\n".join(fault for path in paths for fault in check(path, "--write" in sys.argv)) or 0)
