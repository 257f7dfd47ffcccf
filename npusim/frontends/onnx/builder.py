"""The builder that converters add their ops to."""

from collections.abc import Sequence

from npusim.frontends.builder import ImportBuilder
from npusim.frontends.onnx.tensors import TensorReader


class NodeBuilder(ImportBuilder):
    """Also knows the opset of the node at hand, and which of its outputs the model names."""

    def __init__(self, tensors: TensorReader) -> None:
        super().__init__()
        self.tensors = tensors
        self.opset = 0
        self.outputs: Sequence[str] = ()

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])
