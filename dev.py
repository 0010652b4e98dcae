"""Runs the example, the tests or the checks, in an environment that it sets up under `.venv`.

python3.11 dev.py example [options]    trains on real ratings; see `example --help`
python3.11 dev.py test [pytest args]   runs the tests
python3.11 dev.py check [names]        runs the named checks, or all of them
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")
# Marks the environment as ours, and says what is in it. It is empty while an install is under way.
STAMP = VENV / "dev.json"

CHECKS = {
    "lint": [PYTHON, "-m", "ruff", "check", "."],
    "format": [PYTHON, "-m", "ruff", "format", "--check", "."],
    "types": [PYTHON, "-m", "mypy"],
    "layers": [str(PROGRAMS / "lint-imports"), "--no-logo"],
    "manual": [PYTHON, "-m", "mkdocs", "build", "--strict"],
    "notebooks": [PYTHON, ".ci/notebooks.py"],
    "installs": [PYTHON, ".ci/installs.py"],
    "versions": [PYTHON, ".ci/versions.py"],
}


def set_up(extra: str) -> None:
    """Installs the project with `extra`, unless that was done since `pyproject.toml` last changed."""
    if not STAMP.exists() and any(VENV.glob("*")):
        sys.exit(f"{VENV} was not made by this script. Move it away, and run the command again.")
    try:
        state = json.loads(STAMP.read_text())
    except (FileNotFoundError, ValueError):
        state = {}
    place = [str(ROOT), sys.version]
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    is_usable = state.get("place") == place and shutil.which(PYTHON)
    if is_usable and state.get(extra) == digest:
        return

    print(f"Setting up {VENV}. The first time takes a few minutes.", file=sys.stderr)
    VENV.mkdir(exist_ok=True)
    STAMP.write_text("")
    if not is_usable:
        create_environment()
        state = {"place": place}
    if subprocess.call([PYTHON, "-m", "pip", "install", "-qq", "--editable", f".[{extra}]"], cwd=ROOT):
        sys.exit("pip could not install the project: see its message above.")
    STAMP.write_text(json.dumps(state | {extra: digest}))


def create_environment() -> None:
    for path in set(VENV.iterdir()) - {STAMP}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")


def become(*command: str) -> int:
    """Hands over to `command`, so that it gets Ctrl-C and other signals, and has time to act on them."""
    if os.name == "posix":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def example(arguments: list[str]) -> int:
    set_up("examples")
    return become(PYTHON, str(ROOT / "examples" / "movie_ratings.py"), *arguments)


def test(arguments: list[str]) -> int:
    set_up("test")
    os.chdir(ROOT)
    in_parallel = ["--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]
    return become(PYTHON, "-m", "pytest", *in_parallel, *arguments)


def check(names: list[str]) -> int:
    if unknown := [name for name in names if name not in CHECKS]:
        sys.exit(f"There is no check named {unknown[0]!r}. Choose from: {', '.join(CHECKS)}.")
    set_up("dev")
    failed = []
    for name in names or CHECKS:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        if subprocess.call(CHECKS[name], cwd=ROOT):
            failed.append(name)
        print(f"== {name}: {'FAILED' if name in failed else 'ok'} in {time.monotonic() - start:.0f} s")
    if failed:
        sys.exit(f"Failed checks: {', '.join(failed)}")
    return 0


def main(arguments: list[str]) -> int:
    commands = {"example": example, "test": test, "check": check}
    if not arguments or arguments[0] not in commands:
        print(f"{__doc__}\nChecks: {', '.join(CHECKS)}")
        return 0 if arguments in (["-h"], ["--help"]) else 2
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This needs Python 3.11 or later, not {sys.version.split()[0]}.")
    servers = ROOT / ".servers" / "bin"
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), str(servers), *os.get_exec_path()])
    try:
        return commands[arguments[0]](arguments[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
