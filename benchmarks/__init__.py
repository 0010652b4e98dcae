"""Timings beside peers and physical limits. `python -m benchmarks` runs them all."""
