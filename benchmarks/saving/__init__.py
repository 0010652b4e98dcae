"""The contenders of `benchmarks.checkpoints`, each of which runs in a process of its own."""
