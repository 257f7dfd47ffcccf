"""The builder that converters add their ops to."""

from collections.abc import Sequence
from dataclasses import dataclass

from npusim.frontends.builder import ImportBuilder
from npusim.frontends.onnx.tensors import TensorReader
from npusim.ir import DType, TensorType, Value, require


@dataclass(eq=False, slots=True)
class TensorList(Value):
    """An ONNX sequence. It exists only at import, and its type gives only the dtype of its tensors."""

    tensors: tuple[Value, ...] = ()

    @classmethod
    def of(cls, tensors: Sequence[Value], dtype: DType) -> "TensorList":
        plain = all(x.dtype is dtype and not isinstance(x, TensorList) for x in tensors)
        require(plain, f"a sequence of {dtype} can hold only tensors of that dtype")
        return cls(TensorType((), dtype), "sequence", tensors=tuple(tensors))


class NodeBuilder(ImportBuilder):
    """Also knows the opset of the node at hand, and which of its outputs the model names."""

    def __init__(self, tensors: TensorReader) -> None:
        super().__init__()
        self.tensors = tensors
        self.opset = 0
        self.outputs: Sequence[str] = ()

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])
