"""The hash table. `keys`, `rows` and `initial` need numpy alone; the rest compiles with numba."""
