"""Runs contenders in processes of their own, and TFRA in an environment of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TFRA_PINS = (
    "tensorflow==2.16.2",
    "tf-keras==2.16.0",
    "tensorflow-recommenders-addons==0.8.1",
    "setuptools<80",
)


def tfra_python() -> Path:
    """The interpreter that has TFRA: `KV_TFRA_PYTHON`, or one that is set up in `.peers/` on first use."""
    if chosen := os.environ.get("KV_TFRA_PYTHON"):
        return Path(chosen).expanduser().absolute()
    home = ROOT / ".peers" / "tfra"
    python, receipt = home / "bin" / "python", home / "pins.txt"
    if not receipt.exists() or tuple(receipt.read_text().split()) != TFRA_PINS:
        if sys.version_info[:2] != (3, 11):
            raise SystemExit("TFRA needs Python 3.11. Use that, or set KV_TFRA_PYTHON to one that has TFRA.")
        print(f"Installing TFRA in {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *TFRA_PINS], check=True)
        receipt.write_text("\n".join(TFRA_PINS))  # last, so that an interrupted set-up starts again
    return python


def run(module: str, *args: object, tfra: bool = False, env: Mapping[str, str] | None = None) -> Any:
    """Runs `python -m module args` in a new process, and returns the JSON on its last line of output."""
    command = [str(tfra_python() if tfra else sys.executable), "-m", module, *map(str, args)]
    settings = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_USE_LEGACY_KERAS": str(int(tfra)), **(env or {})}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(command)}` ended with code {done.returncode}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])
