"""Runs graphs on the kernels."""

from npusim.runtime.executable import Executable

__all__ = ["Executable"]
