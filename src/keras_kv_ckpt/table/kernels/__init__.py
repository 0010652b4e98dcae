"""Compiled loops over flat arrays. They allocate nothing, check nothing and release the GIL."""
