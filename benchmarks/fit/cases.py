"""What is trained, on which ids, and by whom."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    title: str
    tables: int
    batch: int
    ids_per_example: int
    dim: int
    steps: int  # per repeat


CASES = {
    "one": Case("one table: batch 4096 x 26, dim 16", 1, 4096, 26, 16, steps=10),
    "many": Case("26 tables: batch 4096, dim 16", 26, 4096, 1, 16, steps=10),
    "wide": Case("wide: batch 1024 x 50, dim 128", 1, 1024, 50, 128, steps=8),
    "small": Case("small: batch 256, 2 tables, dim 32", 2, 256, 1, 32, steps=100),
}
OPTIMIZERS = {"adam": "Adam", "sgd": "SGD", "adagrad": "Adagrad"}
CONTENDERS = {
    "floor": "no table",
    "ours": "KvEmbedding",
    "tfra": "TFRA",
    "hashing": "Hashing + Embedding",
    "lookup": "IntegerLookup + Embedding",
}
# Each differs from "tfra" in one setting. They run only when named, to check that none is faster.
TFRA_VARIANTS = {
    "tfra-growing": "TFRA, no capacity set",
    "tfra-bp-v2": "TFRA, bp_v2",
    "tfra-new-optimizer": "TFRA, non-legacy optimizer",
    "tfra-two-shards": "TFRA, two shards",
    "tfra-one-insert-thread": "TFRA, one insert thread",
}


def zipf_ids(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Zipf(1.1) ranks, scattered over the int64 range."""
    ranks = np.random.default_rng(seed).zipf(1.1, shape).astype(np.uint64)
    return (ranks * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
