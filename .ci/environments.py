"""Throwaway environments, for the checks that install the project as a user would."""

import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")


def run(*command, status=0, **options):
    """Returns what `command` printed, or ends the check if it exits with another status than `status`."""
    command = [str(word) for word in command]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if result.returncode != status:
        sys.exit(f"{result.stdout}\nExit status {result.returncode}, not {status}: {shlex.join(command)}")
    return result.stdout


def install(folder, *arguments, python=sys.executable):
    """Makes a clean environment in `folder`, installs into it, and returns the folder of its programs."""
    run(*UV, "venv", "--python", python, folder)
    run(*UV, "pip", "install", "--python", folder, *arguments)
    return folder / "bin"
