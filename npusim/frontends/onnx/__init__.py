"""ONNX models to graphs."""

from npusim.frontends.onnx.importer import load_onnx

__all__ = ["load_onnx"]
