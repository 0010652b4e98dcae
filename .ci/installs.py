"""Installs a wheel, and the last commit from its git URL, and uses each outside the checkout.

    python .ci/installs.py [wheel] [git]

The wheel is used from a read-only location, by a user with no home to write to.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from environments import ROOT, UV, install, run

# Without these capabilities, root obeys file permissions like anyone else.
UNPRIVILEGED = (
    ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") if os.geteuid() == 0 else ()
)
FIRST_IMPORT = """
import sys, keras_kv_ckpt as kv
assert kv.__file__.startswith(sys.prefix), kv.__file__
kv.open_checkpoint
assert not {"keras", "numba", "tensorflow"} & set(sys.modules)
"""
LAYER_IMPORT = """
import keras, sys
print("--", flush=True)
import keras_kv_ckpt as kv
[getattr(kv, name) for name in kv.__all__]
"""


def require(condition, message):
    if not condition:
        sys.exit(message)


def build_wheel(folder):
    run(*UV, "build", "--out-dir", folder, ROOT)  # builds the source archive, and the wheel from that
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    source = ROOT / "src"
    code = {path.relative_to(source).as_posix() for path in source.rglob("*.py")} | {"keras_kv_ckpt/py.typed"}
    require(packed == code, f"The wheel and the package's code differ in {sorted(packed ^ code)}")
    return wheel


@contextlib.contextmanager
def read_only(top):
    """Locks folders only, which stops new files: the old ones may be hard links into uv's cache."""
    folders = [Path(folder) for folder, _, _ in os.walk(top)]
    for folder in folders:
        folder.chmod(0o555)
    try:
        run(*UNPRIVILEGED, "touch", top / "probe", status=1)
        yield
    finally:
        for folder in folders:
            folder.chmod(0o755)


def use(programs, work):
    """Trains, is killed, resumes, and runs the command on the result. No extra is installed."""
    examples = shutil.copytree(ROOT / "examples", work / "examples")
    environment = {"PATH": os.defpath, "HOME": str(programs.parent), "TF_CPP_MIN_LOG_LEVEL": "3"}

    def call(program, *arguments, status=0):
        return run(*UNPRIVILEGED, programs / program, *arguments, status=status, cwd=work, env=environment)

    require(not (printed := call("python", "-c", FIRST_IMPORT)), f"The first import prints: {printed}")
    require((printed := call("python", "-c", LAYER_IMPORT)).endswith("--\n"), f"The layer prints: {printed}")

    job = ("python", examples / "movie_ratings.py", "--directory=ckpt", "--epochs=3")
    call(*job, "--kill-at=390", status=-9)
    printed = call(*job)
    rmse = re.search(r"Restored step .*Test RMSE: ([\d.]+)", printed, re.DOTALL)
    require(rmse and float(rmse[1]) < 1.7, f"The example did not resume and learn:\n{printed}")

    call("kv-ckpt", "verify", "ckpt")
    step = json.loads(call("kv-ckpt", "inspect", "ckpt", "--json"))["step"]
    require(step == 3 * 157, f"The last checkpoint is of step {step}")

    environment |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_EC2_METADATA_DISABLED": "true"}
    for extra, arguments in {
        "s3": ("inspect", "s3://bucket/ckpt"),
        "redis": ("publish", "ckpt", f"unix://{work}/no.sock"),
        "parquet": ("convert", "ckpt", "tables", "--to=parquet"),
    }.items():
        printed = call("kv-ckpt", *arguments, status=4)
        require(f'pip install ".[{extra}]"' in printed, f"Without the extra {extra}: {printed}")


def from_wheel(folder):
    programs = install(folder / "venv", "--compile-bytecode", build_wheel(folder / "dist"))
    with read_only(programs.parent):
        use(programs, folder / "work")


def from_git(folder):
    use(install(folder / "venv", f"keras-kv-ckpt @ git+{ROOT.as_uri()}"), folder / "work")


if __name__ == "__main__":
    routes = {"wheel": from_wheel, "git": from_git}
    for name in sys.argv[1:] or routes:
        with tempfile.TemporaryDirectory() as scratch:
            routes[name](Path(scratch))
        print(f"Installed from {name}: the example and the command work.", flush=True)
