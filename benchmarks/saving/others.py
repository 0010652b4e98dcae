"""Times a plain file, or one of TFRA's two savers, and prints JSON."""

import json
import mmap
import os
import sys
from pathlib import Path

from benchmarks.saving.measure import DIM, SLOTS, cache, key_batches, random_rows, round_trips, sync


def plain_file(size: int, folder: Path, repeats: int) -> dict:
    """As many bytes as the keys, rows and slots have, from and to one small buffer.

    Large writes from huge pages, past the page cache, are the disk's limit: neither several at once nor
    allocating the file first is faster.
    """
    data = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    data.madvise(mmap.MADV_HUGEPAGE)
    data.write(os.urandom(len(data)))

    def save() -> None:
        with open(os.open(folder / "plain", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
            for _ in range(max(1, round(size * (8 + 4 * DIM * (1 + SLOTS)) / len(data)))):
                assert file.write(data) == len(data)
        sync(folder)

    return round_trips(folder, repeats, save, clear=lambda: None, restore=lambda: cache(folder))


def tfra(saver: str, size: int, folder: Path, repeats: int) -> dict:
    """TFRA keeps each slot in a table of its own. With their capacity set in advance, none has to grow."""
    import tensorflow as tf
    from tensorflow_recommenders_addons import dynamic_embedding

    variables = [dynamic_embedding.Variable(name=name, dim=DIM, init_size=size) for name in ("t", "m", "v")]
    rows = random_rows()
    for keys in key_batches(size):
        for variable in variables:
            variable.upsert(keys, rows[: len(keys)])
    checkpoint = tf.train.Checkpoint(variables=variables)

    def save() -> None:
        if saver == "tfra-files":
            for variable in variables:
                variable.save_to_file_system(str(folder))
        else:
            checkpoint.write(str(folder / "checkpoint"))
        sync(folder)

    def clear() -> None:
        for variable in variables:
            variable.clear()

    def restore() -> None:
        if saver == "tfra-files":
            for variable in variables:
                variable.load_from_file_system(str(folder))
        else:
            checkpoint.read(str(folder / "checkpoint"))
        assert [int(variable.size()) for variable in variables] == [size] * len(variables)

    return round_trips(folder, repeats, save, clear, restore)


def main(contender: str, size: str, folder: str, repeats: str) -> None:
    arguments = int(size), Path(folder, contender), int(repeats)
    print(json.dumps(plain_file(*arguments) if contender == "plain" else tfra(contender, *arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
