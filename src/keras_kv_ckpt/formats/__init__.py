"""Readers and writers of other systems' checkpoints. None of them needs TensorFlow."""
