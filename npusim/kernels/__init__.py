"""Compiled code. Nothing here imports Numba until a kernel is missing from the disk cache."""
