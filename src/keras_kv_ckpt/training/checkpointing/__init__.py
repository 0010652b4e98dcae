"""Checkpoints of whole models: `save`, `restore`, `warm_start` and `KvCheckpoint`."""
