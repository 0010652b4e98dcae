"""The parts of `benchmarks.training`. TFRA's interpreter imports them too."""
