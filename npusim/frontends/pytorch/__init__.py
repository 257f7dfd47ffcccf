"""PyTorch programs to graphs, by way of PyTorch's own ONNX exporter. Importing this package needs torch."""

from importlib.util import find_spec

from npusim.errors import NpusimError

if not (find_spec("torch") and find_spec("onnxscript")):
    raise NpusimError('PyTorch programs need the extra of that name; in a clone, run pip install ".[torch]"')

from npusim.frontends.pytorch.importer import load_program

__all__ = ["load_program"]
