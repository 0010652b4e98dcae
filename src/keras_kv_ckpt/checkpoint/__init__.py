"""The checkpoint format: writing, committing, reading and pruning, without TensorFlow."""
