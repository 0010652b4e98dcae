"""What the notebooks share: a quiet TensorFlow, a style for plots and a scratch folder. Import it first."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import matplotlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or it prints a notice at any log level
logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)

matplotlib.rcParams.update(
    {
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "figure.constrained_layout.use": True,
        "grid.alpha": 0.3,
        "legend.frameon": False,
    }
)


def work_in_scratch_folder() -> None:
    """Moves to an empty folder, so that each run of a notebook starts without checkpoints."""
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    folder = tempfile.mkdtemp(prefix="notebook-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.chdir(folder)
