"""TOSA 1.0 to graphs, from its flatbuffer or from MLIR text, with the arithmetic of its specification."""

from npusim.frontends.tosa.importer import load_tosa

__all__ = ["load_tosa"]
