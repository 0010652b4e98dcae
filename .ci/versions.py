"""Tests the lowest versions that `pyproject.toml` allows, and the newest Python with the newest versions.

python .ci/versions.py [lowest] [newest]
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from environments import ROOT, UV, install, run
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = [
    name.rpartition(" ")[2]
    for name in PROJECT["classifiers"]
    if name.startswith("Programming Language :: Python :: 3.")
]
SHOWN = ("keras==", "numba==", "numpy==", "tensorflow==")
# Each library that the package calls is used by one of these. The whole suite runs in `dev.py test`.
TESTS = [
    "tests/table",
    "tests/checkpoint/test_round_trip.py",
    "tests/checkpoint/test_stores.py",
    "tests/formats/test_parquet.py",
    "tests/formats/test_tfra.py",
    "tests/publish/test_lookups.py",
    "tests/cli",
    "tests/training/test_bridge.py",
    "tests/training/test_dispatch.py",
    "tests/training/test_archives.py",
    "tests/training/test_stock_saving.py",
    "tests/distribute/test_training.py",
    "tests/models",
]


def lowest_versions():
    """A pin for each lower bound. Tools have none, and so get their newest version."""
    extras = PROJECT["optional-dependencies"].values()
    requirements = map(Requirement, [*PROJECT["dependencies"], *(line for extra in extras for line in extra)])
    return [
        f"{requirement.name}=={bound.version}"
        for requirement in requirements
        for bound in requirement.specifier
        if bound.operator == ">="
    ]


def interpreter(version, folder):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    channel = ("--override-channels", "--channel", "conda-forge")
    run("micromamba", "create", "--yes", "--prefix", folder, *channel, f"python={version}")
    return folder / "bin" / "python"


def passes(version, pins):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pins.txt").write_text("\n".join(pins))
        python = interpreter(version, folder / "python")
        programs = install(
            folder / "venv", f"{ROOT}[test]", "--constraints", folder / "pins.txt", python=python
        )
        installed = run(*UV[:-1], "pip", "freeze", "--python", programs.parent).split()
        print(
            f"Python {version},", ", ".join(line for line in installed if line.startswith(SHOWN)), flush=True
        )
        pytest = [programs / "python", "-m", "pytest", "--quiet", "--numprocesses=2", "--dist=loadfile"]
        return subprocess.call([*pytest, *TESTS], cwd=ROOT) == 0


if __name__ == "__main__":
    ends = {"lowest": (PYTHONS[0], lowest_versions()), "newest": (PYTHONS[-1], [])}
    failed = [name for name in sys.argv[1:] or ends if not passes(*ends[name])]
    sys.exit(f"Tests failed with the {' and the '.join(failed)} versions." if failed else 0)
