"""TFLite models to graphs, with the arithmetic of LiteRT's reference kernels."""

from npusim.frontends.tflite.importer import load_tflite

__all__ = ["load_tflite"]
