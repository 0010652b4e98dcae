"""What all contenders share. It runs in TFRA's environment too, and needs Linux."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

DIM, SLOTS, BATCH = 16, 2, 100_000
PATIENCE = 6.0  # seconds, after which a measurement is not repeated again


def key_batches(size: int) -> Iterator[np.ndarray]:
    """`size` distinct keys from all over the int64 range."""
    for start in range(0, size, BATCH):
        yield keys_at(np.arange(start, min(start + BATCH, size)))


def keys_at(positions: np.ndarray) -> np.ndarray:
    return (positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def random_rows() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((BATCH, DIM), np.float32)


def process_counter(file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def measure(action: Callable[[], object]) -> dict[str, float]:
    """Seconds, and the peak of memory above what the process holds before or after."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = process_counter("status", "VmRSS"), time.perf_counter()
    action()
    seconds = time.perf_counter() - began
    peak, after = process_counter("status", "VmHWM"), process_counter("status", "VmRSS")
    return {"seconds": seconds, "over before": 1024 * (peak - before), "over after": 1024 * (peak - after)}


def repeated(repeats: int, once: Callable[[], dict[str, float]]) -> list[dict[str, float]]:
    """Up to `repeats` results, but no more than two once their `seconds` add up to `PATIENCE`."""
    results = [once() for _ in range(min(repeats, 2))]
    while len(results) < repeats and sum(result["seconds"] for result in results) < PATIENCE:
        results.append(once())
    return results


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def sync(folder: Path) -> None:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def cache(folder: Path) -> None:
    """Reads every file into the page cache."""
    buffer = bytearray(4 << 20)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def uncache(folder: Path) -> None:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def round_trips(
    folder: Path,
    repeats: int,
    save: Callable[[], object],
    clear: Callable[[], object],
    restore: Callable[[], object],
) -> dict:
    """Saves up to `repeats` times. Then restores likewise from the page cache, and once from the disk."""

    def save_anew() -> dict[str, float]:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return measure(save)

    def restore_after(prepare: Callable[[Path], None]) -> dict[str, float]:
        prepare(folder)
        clear()
        return measure(restore)

    saves = repeated(repeats, save_anew)
    restores = [*repeated(repeats, lambda: restore_after(cache)), restore_after(uncache)]
    return {
        "save": [each["seconds"] for each in saves],
        "restore": [each["seconds"] for each in restores[:-1]],
        "cold restore": restores[-1]["seconds"],
        "save memory": max(each["over before"] for each in saves),
        "restore memory": max(min(each["over before"], each["over after"]) for each in restores),
        "bytes": sum(path.stat().st_size for path in files_in(folder)),
    }
