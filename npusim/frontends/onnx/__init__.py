"""ONNX models to graphs."""

from npusim.frontends.onnx.importer import load_onnx
from npusim.frontends.onnx.registry import converts

__all__ = ["converts", "load_onnx"]
